//! Suspends that keep the contexts, and neighbours whose contexts the driver has restored.

use gpunap_simctl::{Fault, restores, used_bytes};

use crate::support::{Job, MIB, PATIENCE, World, eventually, exit, number, programs};

cases! {
    the_buffers_leave_and_the_driver_restores_nothing: sim_both, gpu_both;
    work_that_passes_no_gate_waits_for_the_memory: sim_both, gpu_both;
    managed_memory_keeps_the_context_by_itself: sim, gpu;
    memory_that_is_shared_with_an_outsider_stays: sim_both, gpu;
    memory_that_is_shared_within_the_job_leaves: sim, gpu;
    jobs_that_keep_their_contexts_take_turns: sim_both, gpu;
    a_suspended_job_sinks_step_by_step: sim_both, gpu;
    a_full_gpu_leaves_it_suspended: sim_both;
    a_restored_neighbour_is_idle_while_gpunap_works: sim;
    a_restored_neighbour_that_does_not_drain_is_left_alone: sim;
    a_restored_neighbour_waits_for_the_work_of_a_killed_command: sim;
    the_incoming_job_of_a_killed_switch_waits_for_the_other_s_save: sim;
}

const KEEP: &str = "--keep-context";

fn the_buffers_leave_and_the_driver_restores_nothing(world: World) {
    let job = world.puppet("alloc 0 16M; vmm 1 8M; alloc 2 1000; record 0; stack 2048; churn 2");
    assert_eq!(job.gpunap("suspend --keep-context --free-context").status.code(), Some(exit::USAGE));
    for options in [KEEP.into(), format!("{KEEP} --check"), format!("{KEEP} --to {}", world.path("disk").display())] {
        job.obey("replay 0; launch 1; launch 2");
        let report = job.suspend(&options);
        assert!(report["context_stays"] == true && report["context_reason"].is_null(), "{report}");
        assert!(number(&report, "stayed_bytes") >= 1000 && number(&report, "driver_staging_bytes") == 0, "{report}");
        assert!(job.is_on_gpu() && job.status()["context_stays"] == true);
        eventually("the buffers have left", || world.is_gpu || used_bytes(&world.devices(), 0).unwrap() < 24 * MIB);
        // The fence's last resort would take ten seconds.
        let resumed = job.resume("");
        assert!(!job.gpunap("log").ok().contains("stands still"), "{resumed}");
        job.make_progress();
        assert_eq!(job.obey("verify; stack"), "2048");
    }
    assert!(job.status()["driver_restored"] == false && (world.is_gpu || restores(job.pid).unwrap() == 0));
    job.cycle();
    assert_eq!(job.status()["driver_restored"], true);
    job.suspend(KEEP);
    job.resume("");
    job.obey("calm; verify");
}

fn work_that_passes_no_gate_waits_for_the_memory(world: World) {
    // On a GPU it gets past the gate without a private table, so nothing tells dirty tracking to distrust its proofs.
    let job = world.with("GPUNAP_DIRTY", "scan").puppet("alloc 0 8M; launch 0; learn-to-sneak");
    for _ in 0..2 {
        job.suspend(KEEP);
        assert_eq!(job.obey("sneak 0"), "0");
        job.resume("");
        job.verify();
    }
}

fn managed_memory_keeps_the_context_by_itself(world: World) {
    let job = world.puppet("alloc 0 4M; managed 1 2M");
    let report = job.suspend("");
    assert!(report["context_reason"].as_str().unwrap().contains("managed memory"), "{report}");
    assert_eq!(report["stayed"], serde_json::json!([{ "reason": "managed memory", "bytes": 2 * MIB }]));
    job.resume("");
    let said = job.gpunap("suspend").ok();
    assert!(said.contains("keeps its context on the GPU") && said.contains("2.0 MiB stayed: managed memory"), "{said}");
    job.resume("");
    job.verify();
}

fn share(exporter: &Job, importer: &Job) {
    exporter.obey("alloc 0 4M; fill 0 0 4M 3; alloc 1 6M");
    importer.obey(format!("open 0 4M {}; assume 0 0 4M 3; alloc 1 6M", exporter.obey("export 0")));
}

fn assert_shared(writer: &Job, reader: &Job, seed: u32) {
    writer.obey(format!("verify; fill 0 0 4M {seed}; verify"));
    reader.obey(format!("assume 0 0 4M {seed}; verify"));
}

fn memory_that_is_shared_with_an_outsider_stays(world: World) {
    let (exporter, importer) = (world.puppet(""), world.puppet(""));
    share(&exporter, &importer);
    for (seed, (job, outsider)) in (5..).zip([(&exporter, &importer), (&importer, &exporter)]) {
        job.gpunap("suspend").refused(exit::UNSUPPORTED, "name a process that is above both");
        let report = job.suspend(KEEP);
        assert_eq!([number(&report, "tracked_bytes"), number(&report, "stayed_bytes")], [6 * MIB, 4 * MIB], "{report}");
        outsider.obey(format!("verify; fill 0 0 4M {seed}; verify"));
        job.resume("");
        job.obey(format!("assume 0 0 4M {seed}"));
        assert_shared(job, outsider, seed + 10);
    }
}

fn memory_that_is_shared_within_the_job_leaves(world: World) {
    let (job, [exporter, importer]) = world.launcher();
    share(&exporter, &importer);
    let report = job.suspend(KEEP);
    assert_eq!([number(&report, "tracked_bytes"), number(&report, "stayed_bytes")], [16 * MIB, 0]);
    importer.gpunap("resume").refused(exit::UNSUPPORTED, "name a process that is above both");
    job.resume("");
    assert_shared(&importer, &exporter, 4);
}

fn jobs_that_keep_their_contexts_take_turns(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (80 * MIB).to_string());
    let buffers = "alloc 0 12M; alloc 1 12M; alloc 2 12M";
    let mut incoming = world.puppet(buffers);
    incoming.suspend(KEEP);
    let mut out = world.puppet(buffers);
    for seed in 1..=3 {
        out.obey(format!("fill 1 0 12M {seed}"));
        let report = world.gpunap(&format!("switch {KEEP} --json {} {}", out.pid, incoming.pid)).json();
        assert_eq!(report["out"]["context_stays"], true);
        std::mem::swap(&mut out, &mut incoming);
        out.verify();
    }
    assert_eq!([&out, &incoming].map(|job| job.status()["driver_restored"].take()), [false, false]);
}

fn a_suspended_job_sinks_step_by_step(world: World) {
    let job = world.puppet("alloc 0 6M; fill 0 0 2M 0; vmm 1 2M; alloc 2 1000; launch 0; stack 2048");
    job.suspend(KEEP);
    for options in ["", KEEP] {
        job.gpunap(&format!("suspend {options}")).refused(exit::WRONG_STATE, "suspended already");
    }
    assert!(job.suspend("--free-context")["context_stays"] == false && !job.is_on_gpu());
    job.gpunap("suspend --free-context").refused(exit::WRONG_STATE, "suspended already");
    job.gpunap("suspend --to /proc").refused(exit::FAILED, "cannot create a file");
    job.suspend(&format!("--to {}", world.path("disk").display()));
    eventually("its host memory is free", || job.status()["host_bytes"] == 0);
    assert_eq!(number(&job.resume(""), "checked_bytes"), 8 * MIB);
    assert_eq!(job.obey("verify; stack; managed 3 1M; stack"), "2048");

    job.suspend("");
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "managed memory");
    assert_eq!(job.suspend(&format!("--to {}", world.path("disk").display()))["context_stays"], true);
    job.resume("");
    job.verify();
}

fn a_full_gpu_leaves_it_suspended(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let job = world.puppet("alloc 0 16M");
    job.suspend(KEEP);
    let squatter = world.start(&mut world.plain(programs::puppet())).ready("alloc 0 10M; hog; free 0");
    job.gpunap("resume").refused(exit::NO_GPU_MEMORY, "stays suspended");
    squatter.obey("unhog");
    job.resume("");
    job.verify();
}

fn a_restored_neighbour_is_idle_while_gpunap_works(world: World) {
    let [job, restored, untouched] = ["", "; churn 1", "; churn 1"].map(|it| world.puppet(&format!("alloc 0 4M{it}")));
    restored.cycle();
    for (verb, call) in [("suspend", "cuCheckpointProcessCheckpoint"), ("resume", "cuCheckpointProcessRestore")] {
        let stuck = Fault::hang().call(call).arm(job.pid).unwrap();
        let command = world.begin(&mut world.command(&format!("{verb} {}", job.pid)));
        assert!(stuck.wait(PATIENCE).is_some());
        let before = restored.rounds();
        (0..3).for_each(|_| untouched.make_progress());
        assert!(restored.rounds() <= before + 1);
        // It stays open to other commands, and idle after them.
        restored.cycle();
        (0..3).for_each(|_| untouched.make_progress());
        assert!(restored.rounds() <= before + 1);
        drop(stuck);
        command.finish().ok();
        restored.make_progress();
    }
    job.verify();
}

fn a_restored_neighbour_that_does_not_drain_is_left_alone(world: World) {
    let (job, neighbour) = (world.puppet("alloc 0 4M"), world.puppet("alloc 0 4M"));
    neighbour.cycle();
    neighbour.obey("block");
    job.gpunap("suspend --timeout 300ms").refused(exit::TIMEOUT, &format!("process {} shares the GPU", neighbour.pid));
    job.verify();
    neighbour.obey("launch 0; unblock");
    job.cycle();
    [job, neighbour].iter().for_each(Job::verify);
}

fn a_restored_neighbour_waits_for_the_work_of_a_killed_command(world: World) {
    let [job, restored] = ["", "; churn 1"].map(|it| world.puppet(&format!("alloc 0 4M{it}")));
    restored.cycle();
    for (verb, end) in [("suspend", "suspended"), ("resume", "running")] {
        let copying = Fault::hang().call("cuMemMap").arm(job.keeper()).unwrap();
        let command = world.begin(&mut world.command(&format!("{verb} {}", job.pid)));
        assert!(copying.wait(PATIENCE).is_some());
        restored.stays_idle_without(command.pid());
        drop(copying);
        restored.make_progress();
        eventually("the step has ended", || job.state() == end);
    }
    job.verify();
}

fn the_incoming_job_of_a_killed_switch_waits_for_the_other_s_save(world: World) {
    let [out, incoming] = [(); 2].map(|()| world.puppet("alloc 0 4M"));
    incoming.suspend("");
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(out.pid).unwrap();
    let command = world.begin(&mut world.command(&format!("switch {} {}", out.pid, incoming.pid)));
    eventually("one is back before the other has left", || leaving.hit().is_some() && incoming.state() == "paused");
    incoming.stays_paused_without(command.pid());
    drop(leaving);
    eventually("the switch has ended", || [incoming.state(), out.state()] == ["running", "suspended"]);
    out.resume("");
    [out, incoming].iter().for_each(Job::verify);
}
