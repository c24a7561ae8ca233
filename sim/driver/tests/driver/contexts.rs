//! Work of whole contexts: fences and green contexts. And events that processes share.

use std::sync::atomic::Ordering::SeqCst;

use crate::harness::*;

fn green_context() -> u64 {
    let mut resource = [0u64; 18];
    ok!(cuDeviceGetDevResource(0, resource.as_mut_ptr(), 1));
    get!(cuGreenCtxCreate(get!(cuDevResourceGenerateDesc(resource.as_ptr(), 1)), 0, 1))
}

#[test]
fn a_fence_holds_back_one_context_and_its_work_finds_the_memory_that_is_there_later() {
    isolated(&[], || {
        let primary = start();
        let (stream, address) = (get!(cuStreamCreate(1)), map(create(2 * MIB, false), 2 * MIB));
        get!(cuCtxCreate_v2(0, 0));
        let ((flag, word), waiter, event) = (pinned_word(), get!(cuStreamCreate(1)), get!(cuEventCreate(2)));
        ok!(cuStreamWaitValue32_v2(waiter, word, 1, 0));
        ok!(cuEventRecord(event, waiter));
        ok!(cuCtxWaitEvent(primary, event));
        ok!(cuMemsetD8Async(address, 7, 4, stream));
        assert_eq!(cu!(cuStreamQuery(stream)), NOT_READY);
        write(address, &[1; 4]);
        ok!(cuMemUnmap(address, 2 * MIB));
        map_at(address, create(2 * MIB, false), 2 * MIB);
        flag.store(1, SeqCst);
        ok!(cuStreamSynchronize(stream));
        assert_eq!(read(address, 4), [7; 4]);
    });
}

#[test]
fn a_green_context_has_only_streams_of_its_own() {
    isolated(&[], || {
        let (primary, green) = (start(), green_context());
        let ((flag, word), blocked, event) = (pinned_word(), get!(cuStreamCreate(1)), get!(cuEventCreate(2)));
        ok!(cuStreamWaitValue32_v2(blocked, word, 1, 0));
        ok!(cuCtxSetCurrent(get!(cuCtxFromGreenCtx(green))));
        let address = get!(cuMemAlloc_v2(2 * MIB));
        assert_eq!(get!(cuPointerGetAttribute(1, address)), primary);
        ok!(cuCtxSynchronize());
        ok!(cuCtxRecordEvent(primary, event));
        assert_eq!(cu!(cuEventQuery(event)), NOT_READY);
        flag.store(1, SeqCst);
        ok!(cuStreamWriteValue32_v2(get!(cuGreenCtxStreamCreate(green, 1, 0)), word, 2, 0));
        ok!(cuEventSynchronize(event));
        ok!(cuCtxSetCurrent(primary));
        ok!(cuCtxSynchronize());
        assert_eq!(flag.load(SeqCst), 2);
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!(used(), CONTEXT + 2 * MIB);
        ok!(cuGreenCtxDestroy(green));
        assert_eq!(used(), 0);
    });
}

#[test]
fn an_ipc_event_is_reached_when_its_recorder_gets_there() {
    isolated(&[], || {
        let mut peer = fork(|line| {
            start();
            let (mut event, handle) = (0u64, [(); 8].map(|()| line.receive()));
            let open = symbol("cuIpcOpenEventHandle");
            #[repr(C)]
            struct Handle([u64; 8]);
            // SAFETY: that is the entry point's signature.
            let open =
                unsafe { std::mem::transmute::<*mut std::ffi::c_void, extern "C" fn(&mut u64, Handle) -> i32>(open) };
            assert_eq!(open(&mut event, Handle(handle)), 0);
            for _ in 0..2 {
                line.send(cu!(cuEventQuery(event)) as u64);
                line.receive();
            }
        });
        start();
        let (event, mut handle) = (get!(cuEventCreate(6)), [0u64; 8]);
        assert_eq!(cu!(cuIpcGetEventHandle(handle.as_mut_ptr(), get!(cuEventCreate(2)))), INVALID_VALUE);
        ok!(cuEventRecord(event, 0));
        ok!(cuIpcGetEventHandle(handle.as_mut_ptr(), event));
        handle.into_iter().for_each(|word| peer.line.send(word));
        assert_eq!(peer.line.receive(), NOT_READY as u64);
        ok!(cuCtxSynchronize());
        peer.line.send(0);
        assert_eq!(peer.line.receive(), 0);
    });
}
