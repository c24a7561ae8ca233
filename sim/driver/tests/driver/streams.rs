//! When queued work runs, and in which order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

use crate::harness::*;

#[test]
fn work_runs_only_when_something_waits_for_it() {
    on_gpu(&[], || {
        let (word, host) = pinned_word();
        let (stream, other, device) = (get!(cuStreamCreate(1)), get!(cuStreamCreate(1)), get!(cuMemAlloc_v2(4)));
        ok!(cuMemsetD32Async(device, 7, 1, stream));
        ok!(cuMemcpyDtoHAsync_v2(host, device, 4, stream));
        ok!(cuStreamSynchronize(other));
        ok!(cuStreamSynchronize(0));
        assert_eq!(word.load(SeqCst), 0);
        ok!(cuStreamQuery(stream));
        assert_eq!(word.load(SeqCst), 7);

        ok!(cuMemcpyHtoDAsync_v2(device, host, 4, stream));
        ok!(cuMemcpyDtoHAsync_v2(host, device, 4, stream));
        ok!(cuStreamWriteValue32_v2(stream, host, 9, 0));
        ok!(cuStreamDestroy_v2(stream));
        ok!(cuMemFree_v2(device));
        assert_eq!(word.load(SeqCst), 9);
    });
}

#[test]
fn a_pageable_source_may_change_after_the_call() {
    on_gpu(&[], || {
        for len in [16, 2 * MIB] {
            let (mut source, device) = (vec![1u8; len as usize], get!(cuMemAlloc_v2(len)));
            ok!(cuMemcpyHtoDAsync_v2(device, source.as_mut_ptr(), len, 0));
            std::hint::black_box(&mut source).fill(2);
            assert!(read(device, len).iter().all(|&byte| byte == 1));
        }
    });
}

#[test]
fn events_and_the_legacy_stream_order_work() {
    on_gpu(&[], || {
        let (word, host) = pinned_word();
        let (first, second, event) = (get!(cuStreamCreate(1)), get!(cuStreamCreate(1)), get!(cuEventCreate(0)));
        ok!(cuMemsetD32Async(host, 1, 1, first));
        ok!(cuEventRecord(event, first));
        ok!(cuMemsetD32Async(host, 2, 1, first));
        ok!(cuStreamWaitEvent(second, event, 0));
        assert_eq!(cu!(cuEventElapsedTime([0f32].as_mut_ptr(), event, event)), NOT_READY);
        ok!(cuStreamSynchronize(second));
        assert_eq!(word.load(SeqCst), 1);

        ok!(cuMemsetD32Async(host, 3, 1, get!(cuStreamCreate(0))));
        ok!(cuStreamSynchronize_ptsz(0));
        assert_eq!(word.load(SeqCst), 1);
        ok!(cuStreamSynchronize(0));
        assert_eq!(word.load(SeqCst), 3);
    });
}

#[test]
fn a_blocked_synchronisation_holds_up_no_other_thread() {
    on_gpu(&[], || {
        let ((_, flag), stream) = (pinned_word(), get!(cuStreamCreate(1)));
        ok!(cuStreamWaitValue32_v2(stream, flag, 5, 0));
        assert_eq!(cu!(cuStreamQuery(stream)), NOT_READY);
        let waiter = std::thread::spawn(move || cu!(cuStreamSynchronize(stream)));
        std::thread::sleep(MOMENT);
        let device = get!(cuMemAlloc_v2(4));
        write(device, b"busy");
        assert!(read(device, 4) == b"busy" && !waiter.is_finished());
        ok!(cuStreamWriteValue32_v2(get!(cuStreamCreate(1)), flag, 6, 0));
        assert_eq!(waiter.join().unwrap(), 0);
    });
}

#[test]
fn host_functions_run_in_order_and_may_not_call_the_driver() {
    static CODE: AtomicI32 = AtomicI32::new(0);
    extern "C" fn double(word: &AtomicU32) {
        word.fetch_add(word.load(SeqCst), SeqCst);
        CODE.store(cu!(cuCtxSynchronize()), SeqCst);
    }
    on_gpu(&[], || {
        let (word, host) = pinned_word();
        ok!(cuMemsetD32Async(host, 21, 1, 0));
        ok!(cuLaunchHostFunc(0, double as *const (), host));
        ok!(cuCtxSynchronize());
        assert_eq!((word.load(SeqCst), CODE.load(SeqCst)), (42, 800));
    });
}

#[test]
fn a_full_queue_makes_the_caller_wait() {
    on_gpu(&[], || {
        let (word, host) = pinned_word();
        (1..=2000).for_each(|value| ok!(cuStreamWriteValue32_v2(0, host, value, 0)));
        assert!((2000 - 1024..2000).contains(&word.load(SeqCst)));
    });
}
