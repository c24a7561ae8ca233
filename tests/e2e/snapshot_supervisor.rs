//! `gpunap run --to`.

use std::fs;

use crate::snapshot_support::{Site, flip, hear, is_alive, processes, restored, until};
use crate::support::{World, eventually, exit, programs, signal};

cases! {
    snapshots_are_periodic_and_the_same_line_continues: criu;
    a_crashed_job_is_restored_with_its_children: criu;
    a_job_without_snapshots_restarts_from_the_beginning: criu;
    a_warning_saves_and_stops_the_job: criu;
    a_stop_by_hand_is_no_crash: criu;
    a_store_takes_no_other_job: criu;
    a_job_that_outlives_its_supervisor_is_not_started_twice: criu;
}

fn snapshots_are_periodic_and_the_same_line_continues(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--every 200ms --to STORE --keep 2 --restart 5", "");
    let job = site.start(line());
    let step = site.spin(&job);
    (0..4).for_each(|_| _ = hear(&job, "gpunap: snapshot "));
    site.world.run(&mut line()).refused(exit::BUSY, "another `gpunap run`");
    // A request to end is no crash.
    signal(job.pid, libc::SIGTERM);
    assert_eq!(job.finish().code(), Some(128 + libc::SIGTERM));
    let ids = site.ids();
    assert!(ids.len() == 2 && ids[0] >= 3, "{ids:?}");

    site.world.run(&mut site.trainer("--to STORE", "worker")).refused(exit::WRONG_STATE, "another command");
    let job = site.start(line());
    hear(&job, "gpunap: continuing from ");
    assert_eq!(restored(&job), ids[1]);
    assert!(site.spin(&job) > step);
    hear(&job, &format!("gpunap: snapshot {} ", ids[1] + 1));
    site.order("exit 0");
    assert!(job.finish().success());

    site.world.run(&mut line()).refused(exit::WRONG_STATE, "has finished");
    assert_eq!(site.gpunap("inspect STORE --json").json()["finished"], true);
    assert!(site.gpunap("restore STORE").stderr.contains("has finished"));
    flip(&site.store.join("job"), 50, 0);
    site.world.run(&mut line()).refused(exit::DAMAGED, "if the job has not finished");
    fs::remove_file(site.store.join("job")).unwrap();
    assert!(site.world.run(&mut line()).stderr.contains("continuing from"));
}

fn a_crashed_job_is_restored_with_its_children(world: World) {
    let site = Site::new(world);
    let job = site.start(site.trainer("--to STORE --restart 3", "worker partner"));
    for restart in 1..=3 {
        site.run_to(&job, 10 * restart);
        site.snapshot(&job, "");
        let lost = site.run_to(&job, 10 * restart + 5);
        site.order("run 0");
        // The worker outlives its parent.
        signal(processes(&job)[0], libc::SIGKILL);
        hear(&job, &format!("restart {restart} of 3"));
        assert_eq!(restored(&job), u64::from(restart));
        assert_eq!(processes(&job).len(), 3);
        assert_eq!(site.run_to(&job, 10 * restart + 5), lost);
    }
    site.order("exit 3");
    assert_eq!(job.finish().code(), Some(3));
}

fn a_job_without_snapshots_restarts_from_the_beginning(world: World) {
    let site = Site::new(world);
    let run = |script| site.world.run(site.command("run --to STORE --restart 2 --sim -- sh -c").arg(script));
    let outcome = run("echo started; exit 4");
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(4), "started\nstarted\nstarted\n"));
    assert_eq!(run("echo mended").ok(), "mended\n");
    ["verify STORE", "restore STORE"].map(|words| site.gpunap(words)).into_iter().for_each(|outcome| {
        outcome.refused(exit::NO_JOB, "holds no snapshot");
    });
    site.gpunap("run --to STORE --sim -- no-such-program").refused(127, "cannot run");
}

fn a_warning_saves_and_stops_the_job(world: World) {
    let site = Site::new(world);
    for round in 0..3 {
        let job = site.start(site.trainer("--to STORE --on-signal USR1 --restart 1", "worker"));
        if round > 0 {
            assert_eq!(restored(&job), u64::from(round));
        }
        let steps = site.run_to(&job, 5 * round + 5);
        assert_eq!(steps.len(), 5, "{steps:?}");
        // A scheduler may warn every process.
        let all = processes(&job);
        all.iter().chain([&job.pid]).for_each(|&pid| signal(pid, libc::SIGUSR1));
        assert_eq!(until(&job, "the job is stopped").len(), 1);
        assert_eq!(job.finish().code(), Some(75));
        assert!(all.len() == 2 && !all.into_iter().any(is_alive));
    }
}

fn a_stop_by_hand_is_no_crash(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--to STORE --restart 1", "");
    let job = site.start(line());
    site.spin(&job);
    site.snapshot(&job, "--stop");
    assert_eq!(job.finish().code(), Some(75));
    let job = site.start(line());
    site.spin(&job);
    signal(processes(&job)[0], libc::SIGKILL);
    hear(&job, "restart 1 of 1");
    site.spin(&job);
}

fn a_store_takes_no_other_job(world: World) {
    let site = Site::new(world);
    let owner = site.start(site.trainer("--to STORE", ""));
    site.spin(&owner);
    let other = site.world.start(&mut site.world.under_with("--snapshots", programs::puppet())).ready("alloc 0 2M");
    let intrude = || site.gpunap(&format!("snapshot {} --to STORE --keep 1", other.pid));
    intrude().refused(exit::WRONG_STATE, "another command");
    site.snapshot(&owner, "--stop");
    fs::remove_file(site.store.join("job")).unwrap();
    intrude().refused(exit::WRONG_STATE, "another command");
    assert_eq!(site.ids(), [1]);
    other.verify();
}

fn a_job_that_outlives_its_supervisor_is_not_started_twice(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--every 200ms --to STORE", "");
    let first = site.start(line());
    let (step, root) = (site.spin(&first), processes(&first)[0]);
    (0..2).for_each(|_| _ = hear(&first, "gpunap: snapshot "));
    signal(first.pid, libc::SIGKILL);
    eventually("the supervisor has ended", || !is_alive(first.pid));
    site.spin(&first);
    site.world.run(&mut line()).refused(exit::WRONG_STATE, &format!("still runs as process {root}"));
    site.gpunap("restore STORE").refused(exit::WRONG_STATE, "still runs");
    signal(root, libc::SIGKILL);
    eventually("the job has ended", || !is_alive(root));
    let second = site.start(line());
    restored(&second);
    assert!(site.spin(&second) > step);
}
