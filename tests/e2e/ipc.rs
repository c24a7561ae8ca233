//! Memory that processes share by CUDA IPC, and other ties to the outside.

use gpunap_simctl::Fault;

use crate::support::{Job, MIB, World, eventually, exit, number, signal};

cases! {
    shared_memory_is_saved_once_and_shared_again: sim_both, gpu;
    shared_memory_stays_shared_when_only_its_lender_left: sim_both;
    shared_memory_outlives_its_lender: sim_both;
    shared_memory_that_the_driver_owns_is_refused: sim;
    a_lender_does_not_come_back_alone: sim;
    a_buffer_that_is_freed_early_waits_for_its_borrower: sim_both;
    memory_that_went_with_its_lender_is_zeros_only_by_force: sim;
    a_stopped_lender_does_not_hold_its_borrower_up: sim;
    a_handle_may_be_closed_and_opened_during_a_capture: sim;
    shared_buffers_leave_the_low_descriptors_free: sim;
    a_dma_buf_is_refused: sim;
    an_export_from_a_pool_is_refused: sim, gpu;
}

fn share(lender: &Job, borrower: &Job, buffer: u32, size: u64) {
    let handle = lender.obey(format!("alloc {buffer} {size}; fill {buffer} 0 {size} 1; export {buffer}"));
    borrower.obey(format!("open {buffer} {size} {handle}; assume {buffer} 0 {size} 1; verify"));
}

fn shared_memory_is_saved_once_and_shared_again(world: World) {
    let (launcher, [lender, borrower]) = world.launcher();
    share(&lender, &borrower, 0, 6 * MIB - 1);
    for one in [&lender, &borrower] {
        one.gpunap("suspend").refused(exit::UNSUPPORTED, "shares GPU memory");
    }
    for (writer, reader, seed) in [(&borrower, &lender, 2), (&lender, &borrower, 3)] {
        assert_eq!(number(&launcher.suspend(""), "tracked_bytes"), 6 * MIB);
        assert!(!lender.is_on_gpu() && !borrower.is_on_gpu());
        launcher.resume("");
        writer.obey(format!("verify; fill 0 1M 2M {seed}"));
        reader.obey(format!("assume 0 1M 2M {seed}; verify"));
    }
    share(&lender, &borrower, 1, 2 * MIB);
    borrower.obey("free 0; free 1");
    lender.cycle();
    lender.verify();
}

fn shared_memory_stays_shared_when_only_its_lender_left(world: World) {
    let (launcher, [lender, borrower]) = world.launcher();
    share(&lender, &borrower, 0, 4 * MIB);
    let fault = Fault::fail(999).call("cuMemUnmap").arm(borrower.pid).unwrap();
    launcher.gpunap("suspend").refused(exit::FAILED, "the job runs on");
    drop(fault);
    lender.obey("verify; fill 0 1M 2M 2");
    borrower.obey("assume 0 1M 2M 2; verify");
}

fn shared_memory_outlives_its_lender(world: World) {
    let (lender, borrower) = (world.puppet(""), world.puppet(""));
    share(&lender, &borrower, 0, 4 * MIB);
    assert!(lender.finish().success());
    borrower.cycle();
    borrower.obey("verify; free 0");
}

fn shared_memory_that_the_driver_owns_is_refused(world: World) {
    let (launcher, ranks) = world.launcher::<2>();
    share(&ranks[0], &ranks[1], 0, 4096);
    launcher.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "CUDA IPC");
    assert_eq!(launcher.cycle()["context_stays"], true);
    // They must still share it.
    ranks[0].obey("verify; fill 0 0 4096 2");
    ranks[1].obey("assume 0 0 4096 2; verify");
}

fn a_lender_does_not_come_back_alone(world: World) {
    let (launcher, [lender, borrower]) = world.launcher();
    share(&lender, &borrower, 0, 4 * MIB);
    launcher.suspend("");
    lender.gpunap("resume").refused(exit::UNSUPPORTED, "name a process that is above both");
    launcher.resume("");
    borrower.verify();
}

fn a_buffer_that_is_freed_early_waits_for_its_borrower(world: World) {
    let (launcher, [lender, borrower]) = world.launcher();
    share(&lender, &borrower, 0, 4 * MIB);
    launcher.suspend("");
    lender.resume("--force");
    lender.obey("free 0");
    launcher.resume("");
    borrower.verify();
    assert_eq!(number(&lender.status(), "tracked_bytes"), 0);
}

fn memory_that_went_with_its_lender_is_zeros_only_by_force(world: World) {
    let (launcher, [lender, borrower]) = world.launcher();
    share(&lender, &borrower, 0, 4 * MIB);
    borrower.obey("alloc 1 2M");
    launcher.suspend("");
    signal(lender.pid, libc::SIGKILL);
    eventually("the lender is gone", || borrower.status()["sharing"]["peers"] == serde_json::json!([]));
    borrower.gpunap("resume").refused(exit::DAMAGED, "resume --force");
    borrower.suspend("");
    borrower.resume("--force");
    borrower.obey("assume 0 0 4M 0; verify; fill 0 1M 2M 5");
    borrower.cycle();
    borrower.obey("verify; free 0");
}

fn a_stopped_lender_does_not_hold_its_borrower_up(world: World) {
    let (lender, borrower) = (world.puppet(""), world.puppet(""));
    share(&lender, &borrower, 0, 4 * MIB);
    signal(lender.pid, libc::SIGSTOP);
    borrower.gpunap("suspend").refused(exit::UNSUPPORTED, "shares GPU memory");
    borrower.verify();
    signal(lender.pid, libc::SIGCONT);
}

fn a_handle_may_be_closed_and_opened_during_a_capture(world: World) {
    let (lender, borrower) = (world.puppet(""), world.puppet(""));
    let handle = lender.obey("alloc 0 4M; fill 0 0 4M 1; export 0");
    let open = format!("open 0 4M {handle}; assume 0 0 4M 1");
    borrower.obey(format!("{open}; capture; free 0; {open}; end-capture; verify"));
    lender.gpunap("suspend").refused(exit::UNSUPPORTED, "shares GPU memory");
    borrower.obey("capture; free 0; end-capture");
    lender.cycle();
    lender.verify();
}

fn shared_buffers_leave_the_low_descriptors_free(world: World) {
    let (inner, mut shell) = (world.under(crate::support::programs::puppet()), world.bare("sh"));
    shell.args(["-c", r#"ulimit -Sn 1024 && exec "$@""#, "sh"]).arg(inner.get_program()).args(inner.get_args());
    let (lender, borrower) = (world.puppet(""), world.start(&mut shell).ready(""));
    (0..3).for_each(|buffer| share(&lender, &borrower, buffer, 2 * MIB));
    let open = std::fs::read_dir(format!("/proc/{}/fd", borrower.pid)).unwrap().flatten();
    let numbers = open.map(|entry| entry.file_name().to_str().unwrap().parse::<u32>().unwrap());
    assert_eq!(numbers.filter(|&number| number >= 1024).count(), 3);
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", borrower.pid)).unwrap();
    assert!(limits.lines().any(|line| line.starts_with("Max open files") && line.contains(" 1024 ")), "{limits}");
}

fn a_dma_buf_is_refused(world: World) {
    let job = world.puppet("");
    for size in [4096, 4 * MIB] {
        job.obey(format!("alloc 0 {size}; dma-buf 0"));
        job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "dma-buf");
        job.obey("verify; free 0");
        job.cycle();
    }
}

fn an_export_from_a_pool_is_refused(world: World) {
    let job = world.puppet("shareable-pool; pool 0 4M; pool 1 4M; export 0");
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "stream-ordered pool");
    job.obey("verify; free 0");
    job.gpunap("doctor").ok();
}
