//! The driver refuses its lock to a process that CUPTI has traced. The GPU's cases are among the frameworks'.

use gpunap_simctl::{Armed, Fault, used_bytes};

use crate::dropin;
use crate::support::{Job, MIB, World, eventually, exit, programs};

cases! {
    a_profiled_job_gives_up_its_buffers: sim_both;
    a_profiler_that_nobody_knew_of_is_found_by_the_suspend: sim;
    a_refusal_without_a_profiler_leaves_the_job_running: sim;
}

const BUFFERS: &str = "alloc 0 16M; vmm 1 8M; alloc 2 1000";

fn refuse_lock(job: &Job) -> Armed {
    const NOT_SUPPORTED: i32 = 801;
    Fault::fail(NOT_SUPPORTED).call("cuCheckpointProcessLock").from_then_on().arm(job.pid).unwrap()
}

fn profiled(world: &World) -> Job {
    let cupti = world.path("libcupti.so.13");
    let _ = std::fs::remove_file(&cupti);
    std::fs::copy(programs::c(("empty.c", "int nothing;"), &["-shared"]), &cupti).unwrap();
    world.start(world.under(programs::puppet()).env("LD_PRELOAD", cupti)).ready(BUFFERS)
}

fn a_profiled_job_gives_up_its_buffers(world: World) {
    let job = profiled(&world);
    assert_eq!(job.suspend("")["context_stays"], false);
    job.resume("");

    let _refusing = refuse_lock(&job);
    assert_eq!(job.gpunap("doctor --json").json()["keeps_context"], true);
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "profiled");
    let used = || used_bytes(&world.devices(), 0).unwrap();
    for _ in 0..2 {
        job.obey("launch 0; launch 2");
        let before = used();
        assert_eq!(job.suspend("")["context_stays"], true);
        eventually("the buffers have left", || used() <= before - 24 * MIB);
        assert!(job.is_on_gpu() && job.status()["context_stays"] == true);
        job.send("verify");
        job.resume("--check");
        assert_eq!((job.line().as_str(), &job.status()["context_stays"]), ("ok", &false.into()));
    }
    assert!(job.gpunap("suspend").ok().contains("keeps its context on the GPU"));
    assert!(job.gpunap("status").ok().contains("keeps its context on the GPU"));
    dropin::call(&world, "--toggle", job.pid).ok();
    job.verify();
}

fn a_profiler_that_nobody_knew_of_is_found_by_the_suspend(world: World) {
    let [insisting, plain] = [(); 2].map(|()| profiled(&world));
    plain.obey("learn-to-sneak");
    let _refusing = [&insisting, &plain].map(refuse_lock);
    insisting.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "the job runs on");
    assert!(plain.suspend("")["context_reason"].as_str().unwrap().contains("profiling"));
    assert_eq!(plain.obey("sneak 0"), "0");
    plain.resume("");
    [insisting, plain].iter().for_each(Job::verify);
}

fn a_refusal_without_a_profiler_leaves_the_job_running(world: World) {
    let job = world.puppet(BUFFERS);
    let _refusing = refuse_lock(&job);
    job.gpunap("suspend").refused(exit::UNSUPPORTED, "the job runs on");
    job.verify();
}
