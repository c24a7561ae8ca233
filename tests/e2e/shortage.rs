//! Too little GPU memory, host memory or time.

use std::time::Duration;

use crate::support::{Cgroup, MIB, World, exit, programs};

cases! {
    resume_on_a_filled_gpu_fails_cleanly_or_waits: sim_both, alone_both;
    the_room_counts_what_is_left_to_the_driver: sim_both;
    a_cgroup_limit_is_a_refusal: cgroup;
    a_cgroup_limit_is_a_refusal_without_a_keeper: cgroup;
    work_that_does_not_end_meets_the_timeout: sim_both, gpu;
    a_capture_that_does_not_end_meets_the_timeout: sim;
}

fn resume_on_a_filled_gpu_fails_cleanly_or_waits(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let squatter = world.start(&mut world.plain(programs::puppet()));
    let job = world.puppet("alloc 0 16M");
    job.suspend("");
    // What it frees again is too little for the buffer.
    let squatter = squatter.ready("alloc 0 10M; hog; free 0");
    for words in ["resume", "resume --wait=300ms"] {
        job.gpunap(words).refused(exit::NO_GPU_MEMORY, "stays suspended");
        assert_eq!((job.state(), job.is_on_gpu()), ("suspended".into(), false));
    }
    world.gpunap(&format!("resume {} --wait 0.1s", job.pid)).refused(exit::NO_GPU_MEMORY, "wait longer");
    let mut waiting = world.begin(&mut world.command(&format!("resume --wait {}", job.pid)));
    std::thread::sleep(Duration::from_millis(300));
    assert!(!waiting.has_ended(), "{}", waiting.finish());
    squatter.obey("unhog");
    waiting.finish().ok();
    job.verify();
}

fn the_room_counts_what_is_left_to_the_driver(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string()).with("GPUNAP_SIM_DEVICES", "2");
    let squatter = world.start(&mut world.plain(programs::puppet()));
    let job = world.puppet("alloc 0 2M; pool 1 60M; device 1; alloc 2 2M");
    job.suspend("");
    // This leaves room for an even share of the driver's state, but nearly all of that is on the first GPU.
    let squatter = squatter.ready("alloc 0 50M; hog; free 0");
    job.gpunap("resume").refused(exit::NO_GPU_MEMORY, "stays suspended");
    squatter.obey("unhog");
    job.resume("");
    job.verify();

    job.suspend("");
    squatter.obey("alloc 0 50M; hog; free 0");
    job.gpunap("resume --force").refused(exit::FAILED, "has lost the process's GPU state");
}

fn a_cgroup_limit_is_a_refusal(world: World) {
    let cgroup = Cgroup::new(if world.has_keeper { "keeper" } else { "alone" });
    // The simulated device's memory and the puppet's mirror count too, so a third copy does not fit.
    cgroup.limit(250 * MIB);
    let job = cgroup.puppet(&world, "");
    (0..6).for_each(|buffer| _ = job.obey(format!("alloc {buffer} 16M")));
    job.gpunap("suspend").refused(exit::NO_HOST_MEMORY, "--to DIR");
    job.verify();
    cgroup.limit(4096 * MIB);
    job.cycle();
    job.verify();
}

fn a_cgroup_limit_is_a_refusal_without_a_keeper(world: World) {
    a_cgroup_limit_is_a_refusal(world.without_keeper());
}

fn work_that_does_not_end_meets_the_timeout(world: World) {
    time_out(&world, "block", "work on the GPU has not ended", "unblock");
}

fn a_capture_that_does_not_end_meets_the_timeout(world: World) {
    time_out(&world, "capture", "capture has not ended", "end-capture");
}

fn time_out(world: &World, begin: &str, cause: &str, end: &str) {
    let job = world.puppet(&format!("alloc 0 4M; launch 0; verify; {begin}"));
    for _ in 0..2 {
        job.gpunap("suspend --timeout 200ms").refused(exit::TIMEOUT, cause);
        job.obey("launch 0");
    }
    job.obey(end);
    job.cycle();
    job.verify();
}
