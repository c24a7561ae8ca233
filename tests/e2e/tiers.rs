//! How much host memory a job's data takes, and its way to disk when that runs short.

use std::path::Path;

use crate::support::{Cgroup, Job, MIB, World, eventually, exit, number};

cases! {
    a_pool_that_was_not_prepared_follows_the_data: sim, gpu;
    status_shows_what_is_on_disk: sim_both;
    a_folder_that_is_no_use_for_spilling_is_refused_at_the_start: sim;
    a_cgroup_limit_spills_the_job_that_was_suspended_first: cgroup;
    a_cgroup_limit_spills_another_job_for_a_suspend: cgroup;
}

fn on_disk(job: &Job) -> u64 {
    number(&job.status(), "disk_bytes")
}

/// A folder that is not in memory, as the case's own may be.
fn spill_folder() -> tempfile::TempDir {
    tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap()
}

fn a_pool_that_was_not_prepared_follows_the_data(world: World) {
    let world = world.with("GPUNAP_KEEPER_BUDGET", "0").with("GPUNAP_SIM_MEMORY", (512 * MIB).to_string());
    let job = world.puppet("alloc 0 160M; fill 0 10M 150M 0");
    for step in ["flip 0 1M 1", "fill 0 20M 4M 5", "verify"] {
        let report = job.cycle();
        assert!(report["keeper"] == true && number(&report, "host_bytes") <= 20 * MIB, "{report}");
        job.obey(format!("verify; {step}"));
    }
}

fn status_shows_what_is_on_disk(world: World) {
    let job = world.puppet("alloc 0 8M; fill 0 0 2M 0");
    job.suspend("");
    assert!(on_disk(&job) == 0 && job.status()["suspended_seconds"].is_f64());
    job.suspend(&format!("--to {}", world.path("folder").display()));
    assert_eq!(on_disk(&job), 6 * MIB);
    assert!(job.gpunap("status").ok().contains("has 6.0 MiB on disk"));
    job.resume("");
    assert!(on_disk(&job) == 0 && job.status()["suspended_seconds"].is_null());
}

fn a_folder_that_is_no_use_for_spilling_is_refused_at_the_start(world: World) {
    let refusals = [("/dev/shm", "lies in memory"), ("/dev/null/x", "Not a directory")];
    for (folder, cause) in refusals {
        world.run(&mut world.under_with(&format!("--spill {folder}"), "true")).refused(exit::FAILED, cause);
    }
}

fn a_cgroup_limit_spills_the_job_that_was_suspended_first(world: World) {
    let (cgroup, folder) = (Cgroup::new("spill"), spill_folder());
    let world = world.with("GPUNAP_SIM_MEMORY", (512 * MIB).to_string());
    let spill = format!("--spill {}", folder.path().display());
    let jobs = [("", 1), (&spill, 2), (&spill, 3)].map(|(options, seed)| {
        let job = cgroup.puppet(&world, options);
        job.obey(format!("alloc 0 64M; fill 0 0 64M {seed}"));
        job
    });
    [0, 2, 1].into_iter().for_each(|number| _ = jobs[number].suspend(""));
    jobs[0].keeper();
    cgroup.leave(jobs[0].pid, 2048 * MIB - 32 * MIB);
    eventually("one has spilled", || on_disk(&jobs[2]) == 64 * MIB && jobs[2].status()["host_bytes"] == 0);
    cgroup.limit(4096 * MIB);
    assert_eq!([&jobs[0], &jobs[1]].map(on_disk), [0, 0]);
    for job in jobs {
        job.resume("");
        job.verify();
    }
}

fn a_cgroup_limit_spills_another_job_for_a_suspend(world: World) {
    let (cgroup, folder, world) = (Cgroup::new("room"), spill_folder(), world.without_keeper());
    let parked = cgroup.puppet(&world, &format!("--spill {}", folder.path().display()));
    let job = cgroup.puppet(&world, "");
    parked.obey("alloc 0 96M");
    job.obey("alloc 0 48M");
    parked.suspend("");
    cgroup.leave(job.pid, 48 * MIB);
    job.suspend("");
    assert_eq!([&parked, &job].map(on_disk), [96 * MIB, 0]);
    cgroup.limit(4096 * MIB);
    for job in [parked, job] {
        job.resume("");
        job.verify();
    }
}
