//! Jobs of several ranks that use the driver as NCCL does. See `tests/programs/ranks.c`.

use crate::fidelity::stayed;
use crate::snapshot_support::Site;
use crate::support::{Job, MIB, PATIENCE, World, exit, poll, programs};

cases! {
    eight_ranks_with_multicast_and_rdma_are_suspended: sim_both;
    eight_ranks_started_for_snapshots_are_restored_onto_other_devices: criu;
    ranks_that_share_a_device_never_meet_the_drivers_restore: sim_both;
    a_snapshot_of_ranks_that_share_a_device_is_refused: criu;
    the_drivers_restore_alone_kills_ranks_that_share_a_device: sim;
}

fn program() -> std::path::PathBuf {
    programs::linked(source!("ranks.c"), &[programs::card(&[]).to_str().unwrap()])
}

fn start(world: &World, options: &str, ranks: usize) -> Job {
    world.start(world.under_with(options, program()).arg(ranks.to_string())).ready("")
}

/// How often the driver has restored each rank.
fn restores(job: &Job) -> Vec<u32> {
    job.obey("pids").split(' ').map(|pid| gpunap_simctl::restores(pid.parse().unwrap()).unwrap()).collect()
}

fn eight_ranks_with_multicast_and_rdma_are_suspended(world: World) {
    let world = world.with("GPUNAP_SIM_DEVICES", "8");
    let job = start(&world, "", 8);
    assert_eq!(job.obey("uses"), "multicast rdma");
    for _ in 0..2 {
        let report = job.suspend("");
        assert_eq!(report["context_stays"], true);
        // One rank has also registered its neighbour's inbox.
        let by_reason = ["multicast", "dma-buf", "registered for RDMA", ""].map(|words| stayed(&report, words) / MIB);
        assert_eq!(by_reason, [16, 8, 10, 34], "{report}");
        assert_eq!(report["tracked_bytes"], (8 * 4 + 7 * 2) * MIB);
        job.resume("");
        job.make_progress();
    }
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "multicast");
    job.make_progress();
    assert_eq!(restores(&job), [0; 8]);
}

fn eight_ranks_started_for_snapshots_are_restored_onto_other_devices(world: World) {
    let site = Site::new(world.with("GPUNAP_SIM_DEVICES", "12"));
    let job = start(&site.world, "--snapshots", 8);
    assert_eq!((job.obey("uses"), job.obey("gpus")), (String::new(), "01234567".into()));
    site.snapshot(&job, "");
    job.make_progress();
    assert_eq!(restores(&job), [1; 8]);
    assert!(job.finish().success());
    let uuid = |number: u8| format!("GPU-6770756e-6170-2d73-696d-2d6770752d{:x}", b'0' + number);
    let moved: Vec<_> = (0..8).map(|number| format!("{}={}", uuid(number), uuid(number + 2))).collect();
    for (options, gpus) in [(String::new(), "01234567"), (format!("--device-map {}", moved.join(",")), "23456789")] {
        let (restored, _) = site.restore(&options);
        restored.make_progress();
        assert_eq!(restored.obey("gpus"), gpus);
        assert!(restored.finish().success());
    }
}

/// Has one rank's kernel wait long for the other's.
fn survive_a_wait(job: &Job) {
    job.obey("late");
    job.make_progress();
    job.make_progress();
}

fn ranks_that_share_a_device_never_meet_the_drivers_restore(world: World) {
    let job = start(&world, "", 2);
    for _ in 0..3 {
        let report = job.cycle();
        assert!(report["context_stays"] == true && report["tracked_bytes"] == 8 * MIB, "{report}");
        job.make_progress();
    }
    job.gpunap("suspend --free-context").refused(exit::UNSUPPORTED, "share");
    survive_a_wait(&job);
    assert_eq!(restores(&job), [0; 2]);
}

fn a_snapshot_of_ranks_that_share_a_device_is_refused(world: World) {
    let site = Site::new(world);
    let job = start(&site.world, "--snapshots", 2);
    site.gpunap(&format!("snapshot {} --to STORE", job.pid)).refused(exit::UNSUPPORTED, "share");
    survive_a_wait(&job);
    assert_eq!(restores(&job), [0; 2]);
}

fn the_drivers_restore_alone_kills_ranks_that_share_a_device(world: World) {
    let job = world.start(world.plain(program()).arg("2")).ready("");
    survive_a_wait(&job);
    job.obey("restore");
    let failure = poll(PATIENCE, || Some(job.ask("late")).filter(|answer| answer != "ok"));
    assert_eq!(failure.as_deref(), Some("a kernel has failed with 719"));
}
