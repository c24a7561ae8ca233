//! Fault injection.

use gpunap_simctl::Fault;

use crate::harness::*;

fn allocate() -> i32 {
    cu!(cuMemAlloc_v2([0u64].as_mut_ptr(), 512))
}

#[test]
fn the_nth_call_fails_once_or_from_then_on() {
    on_gpu(&[], || {
        let pid = std::process::id();
        let armed = Fault::fail(2).call("cuMemAlloc").nth(2).arm(pid).unwrap();
        assert_eq!((allocate(), cu!(cuCtxSynchronize()), armed.hit()), (0, 0, None));
        assert_eq!((allocate(), allocate(), used()), (2, 0, CONTEXT + 1024));
        assert_eq!((armed.hit().as_deref(), armed.calls()), (Some("cuMemAlloc_v2"), 3));

        let armed = Fault::fail(999).nth(2).from_then_on().arm(pid).unwrap();
        assert_eq!((allocate(), cu!(cuCtxSynchronize()), allocate()), (0, 999, 999));
        ok!(cuGetErrorString(999, [0u64].as_mut_ptr()));
        assert_eq!(armed.hit().as_deref(), Some("cuCtxSynchronize"));
        drop(armed);
        assert_eq!(allocate(), 0);
    });
}

#[test]
fn calls_of_another_process_hang_until_released() {
    isolated(&[], || {
        let mut job = fork(|line| {
            line.send(start());
            line.receive();
            line.send(allocate() as u64);
        });
        job.line.receive();
        let armed = Fault::hang().call("cuMemAlloc_v2").arm(job.pid).unwrap();
        job.line.send(0);
        assert_eq!(armed.wait(MOMENT * 600).as_deref(), Some("cuMemAlloc_v2"));
        std::thread::sleep(MOMENT);
        assert_eq!(used(), CONTEXT);
        drop(armed);
        assert_eq!((job.line.receive(), used()), (0, CONTEXT + 512));
    });
}

#[test]
fn arming_refuses_what_could_never_fire() {
    isolated(&[], || {
        let pid = std::process::id();
        assert!(Fault::fail(2).arm(pid).is_err());
        start();
        assert!(
            [Fault::fail(0), Fault::fail(2).nth(0), Fault::hang().call("malloc")].iter().all(|it| it.arm(pid).is_err())
        );
        let armed: Vec<_> = (0..9).map_while(|_| Fault::fail(2).arm(pid).ok()).collect();
        assert_eq!(armed.len(), 8);
    });
}
