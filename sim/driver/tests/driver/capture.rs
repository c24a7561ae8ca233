//! Stream capture and graphs.

use std::sync::atomic::Ordering::SeqCst;

use crate::harness::*;
use crate::kernels::{function, launch};

const UNSUPPORTED: i32 = 900;
const INVALIDATED: i32 = 901;

fn end(stream: u64) -> i32 {
    cu!(cuStreamEndCapture(stream, [0u64].as_mut_ptr()))
}

#[test]
fn a_graph_replays_also_on_memory_that_was_mapped_again() {
    on_gpu(&[], || {
        let ((word, host), add, device) = (pinned_word(), function(c"add"), map(create(2 * MIB, false), 2 * MIB));
        let (stream, branch, event) = (get!(cuStreamCreate(1)), get!(cuStreamCreate(1)), get!(cuEventCreate(2)));
        ok!(cuStreamBeginCapture_v2(stream, 0));
        ok!(cuMemsetD32Async(device, 5, 1, stream));
        ok!(cuEventRecord(event, stream));
        ok!(cuStreamWaitEvent(branch, event, 0));
        assert_eq!(launch(add, 1, device, branch), 0);
        ok!(cuEventRecord(event, branch));
        ok!(cuStreamWaitEvent(stream, event, 0));
        ok!(cuMemcpyDtoHAsync_v2(host, device, 4, stream));
        let mut graph = 0u64;
        ok!(cuStreamEndCapture(stream, &raw mut graph));
        let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
        ok!(cuGraphDestroy(graph));
        ok!(cuCtxSynchronize());
        assert_eq!(word.load(SeqCst), 0);
        for _ in 0..2 {
            ok!(cuMemUnmap(device, 2 * MIB));
            map_at(device, create(2 * MIB, false), 2 * MIB);
            ok!(cuGraphLaunch(executable, branch));
            ok!(cuStreamSynchronize(branch));
            assert_eq!(word.swap(0, SeqCst), 106);
        }
    });
}

#[test]
fn the_modes_decide_whether_allocation_spoils_a_capture() {
    on_gpu(&[], || {
        let stream = get!(cuStreamCreate(1));
        for (capture_mode, thread_mode, same_thread, allowed) in [
            (0, 0, true, false),
            (0, 0, false, false),
            (0, 1, false, true),
            (0, 2, true, true),
            (1, 0, true, false),
            (1, 0, false, true),
            (2, 0, true, true),
        ] {
            let allocate = move || {
                let mut mode: u32 = thread_mode;
                start();
                ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
                let code = cu!(cuMemAlloc_v2([0u64].as_mut_ptr(), 1));
                ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
                code
            };
            ok!(cuStreamBeginCapture_v2(stream, capture_mode));
            let code = if same_thread { allocate() } else { std::thread::spawn(allocate).join().unwrap() };
            let expected = if allowed { (0, 0) } else { (UNSUPPORTED, INVALIDATED) };
            assert_eq!((code, end(stream)), expected, "{capture_mode} {thread_mode} {same_thread}");
        }
    });
}

#[test]
fn waiting_for_a_capture_spoils_it_in_any_mode() {
    on_gpu(&[], || {
        let (stream, device) = (get!(cuStreamCreate(0)), get!(cuMemAlloc_v2(4)));
        for (name, arguments, code) in [
            ("cuCtxSynchronize", vec![], UNSUPPORTED),
            ("cuStreamSynchronize", vec![stream], UNSUPPORTED),
            ("cuMemsetD8_v2", vec![device, 0, 4], 906),
        ] {
            ok!(cuStreamBeginCapture_v2(stream, 2));
            assert_eq!(call(name, &arguments), code);
            assert_eq!((cu!(cuMemsetD8Async(device, 0, 4, stream)), end(stream)), (INVALIDATED, INVALIDATED));
        }
        ok!(cuCtxSynchronize());
    });
}
