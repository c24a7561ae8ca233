//! Snapshots of running jobs, and what their restores find.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use serde_json::json;

use crate::snapshot_support::{Site, crash, hear, is_alive, processes};
use crate::support::{CHUNK, MIB, World, eventually, number, programs, signal};

cases! {
    a_busy_job_runs_on_and_comes_back_after_a_kill: criu;
    later_snapshots_write_only_what_changed: criu;
    a_first_snapshot_has_its_pool_made_before_the_stall: criu;
    stop_ends_the_whole_job: criu;
    a_copy_runs_beside_the_original_and_can_be_saved_again: criu;
    a_restored_job_is_saved_and_restored_again: criu;
    a_restore_goes_to_a_gpu_that_its_caller_sees: criu;
    a_job_needs_only_the_preload: criu;
    a_job_need_not_have_begun_to_use_cuda: criu;
    workers_and_shared_gpu_memory_come_back: criu;
    a_log_ends_as_an_undisturbed_run_leaves_it: criu;
    restore_has_the_job_s_status_and_passes_signals_on: criu;
}

fn a_busy_job_runs_on_and_comes_back_after_a_kill(world: World) {
    let job = world.puppet("alloc 0 6M; vmm 1 2M; alloc 2 4096; pool 3 1M; record 0; launch 0; churn 3");
    let site = Site::new(world);
    for id in 1..=2 {
        job.make_progress();
        assert_eq!(number(&site.snapshot(&job, ""), "snapshot"), id);
    }
    job.make_progress();
    job.obey("verify; fill 0 0 6M 9");
    crash(job);
    let (job, id) = site.restore("");
    assert_eq!((id, number(&job.status(), "restores")), (2, 1));
    job.make_progress();
    job.obey("verify; replay 0; handle 1; verify");
    job.cycle();
    job.verify();
    assert!(job.finish().success());
}

fn a_first_snapshot_has_its_pool_made_before_the_stall(world: World) {
    let world = world.without_keeper();
    let job = world.puppet("alloc 0 40M; fill 0 2M 38M 0");
    let site = Site::new(world);
    let report = site.snapshot(&job, "");
    assert!(number(&report, "moved_bytes") == 2 * MIB && number(&report, "host_bytes") >= 40 * MIB, "{report}");
    job.verify();
}

fn later_snapshots_write_only_what_changed(world: World) {
    let job = world.puppet("alloc 0 8M; fill 0 0 2M 0");
    let site = Site::new(world);
    let written_and_reused = || {
        let report = site.snapshot(&job, "");
        [number(&report, "written_bytes") - number(&report, "cpu_bytes"), number(&report, "reused_bytes")]
    };
    assert_eq!(written_and_reused(), [6 * MIB, 0]);
    job.obey("stack 2048");
    assert_eq!(written_and_reused(), [0, 6 * MIB]);
    // A suspend in between brings the keeper's copy up to date, but not the store.
    job.obey("stack 4096; flip 0 3M 1; fill 0 0 65536 9");
    job.cycle();
    assert_eq!(written_and_reused(), [2 * CHUNK, 6 * MIB - CHUNK]);

    let contents = site.gpunap("inspect STORE --json").json();
    let newest = &contents["snapshots"][2];
    let sizes = ["id", "processes", "gpu_bytes", "written_bytes", "zero_bytes"].map(|key| number(newest, key));
    assert_eq!(sizes, [3, 1, 8 * MIB, 2 * CHUNK, 2 * MIB - CHUNK]);
    assert_eq!((&contents["command"], &newest["problems"]), (&json!([programs::puppet()]), &json!([])));
    assert_eq!(site.gpunap("verify STORE --json").json(), json!({ "ok": true, "whole": [1, 2, 3], "damage": [] }));

    let (second, id) = site.restore("--snapshot 2");
    assert_eq!((id, second.obey("verify; stack")), (2, "2048".into()));
    assert!(second.finish().success());
    site.snapshot(&job, "--keep 1");
    assert_eq!(site.ids(), [4]);
    assert_eq!(site.restore("").0.obey("verify; stack"), "4096");
}

fn stop_ends_the_whole_job(world: World) {
    let site = Site::new(world);
    let job = site.start(site.trainer("--snapshots", "worker partner"));
    let (step, all) = (site.spin(&job), processes(&job));
    assert_eq!(site.snapshot(&job, "--stop")["stopped"], true);
    assert!(all.len() == 3 && !all.into_iter().any(is_alive));
    assert_eq!(job.finish().signal(), Some(libc::SIGKILL));
    eventually("the GPU is free", || gpunap_simctl::used_bytes(&site.world.devices(), 0).unwrap() == 0);
    assert!(site.spin(&site.restore("").0) > step);
}

fn a_copy_runs_beside_the_original_and_can_be_saved_again(world: World) {
    let original = world.puppet("alloc 0 4M; churn 1");
    let site = Site::new(world);
    site.snapshot(&original, "");
    let (copy, _) = site.restore("");
    for (job, seed) in [(&original, 1), (&copy, 2)] {
        job.obey(format!("verify; fill 0 1M 1M {seed}"));
    }
    // The two have the same pid, key and buffers, and take turns in one store.
    for job in [&copy, &original, &copy] {
        job.cycle();
        site.snapshot(job, "");
        job.verify();
    }
    crash(copy);
    for id in [3, 4] {
        let (again, _) = site.restore(&format!("--snapshot {id}"));
        again.make_progress();
        again.verify();
    }
    original.verify();
}

fn a_restored_job_is_saved_and_restored_again(world: World) {
    let mut job = world.puppet("alloc 0 4M");
    let site = Site::new(world);
    site.snapshot(&job, "");
    for round in 1..=3 {
        crash(job);
        job = site.restore("").0;
        job.obey("verify; launch 0");
        assert_eq!(number(&job.status(), "restores"), round);
        assert_eq!(number(&site.snapshot(&job, ""), "reused_bytes"), 4 * MIB - CHUNK);
    }
}

fn a_restore_goes_to_a_gpu_that_its_caller_sees(world: World) {
    let site = Site::new(world.with("GPUNAP_SIM_DEVICES", "2"));
    let job = site.world.clone().with("CUDA_VISIBLE_DEVICES", "0").puppet("alloc 0 4M");
    site.snapshot(&job, "--stop");
    // The simulator knows a restored process by the pid that it has in its own namespace.
    let own_pid = job.pid;
    for device in [1, 0] {
        let site = Site::new(site.world.clone().with("CUDA_VISIBLE_DEVICES", device.to_string()));
        let (job, _) = site.restore("");
        job.cycle();
        site.snapshot(&job, "");
        job.verify();
        let users = gpunap_simctl::users(&site.world.devices()).unwrap();
        let devices: Vec<_> = users.iter().filter(|user| user.pid == own_pid).collect();
        assert!(matches!(devices[..], [only] if only.device == device), "{users:?}");
        assert!(job.finish().success());
    }
}

fn a_job_needs_only_the_preload(world: World) {
    let bare = world.start(world.plain(programs::puppet()).env("LD_PRELOAD", World::preload())).ready("");
    let site = Site::new(world.clone());
    for job in [bare, world.without_keeper().puppet("")] {
        job.obey("alloc 0 4M; churn 1");
        job.cycle();
        site.snapshot(&job, "");
        job.obey("verify; flip 0 1M 1");
        assert!(number(&site.snapshot(&job, ""), "reused_bytes") >= 4 * MIB - CHUNK);
        crash(job);
        let (job, _) = site.restore("");
        job.verify();
        assert_eq!(job.cycle()["keeper"], false);
        job.verify();
    }
}

fn a_job_need_not_have_begun_to_use_cuda(world: World) {
    let job = world.start(world.under("sh").args(["-c", "echo waiting; read _; exec \"$0\""]).arg(programs::puppet()));
    let site = Site::new(world);
    hear(&job, "waiting");
    site.snapshot(&job, "--stop");
    drop(job);
    let (job, _) = site.restore("");
    assert!(job.ask("").starts_with("ready"));
    job.obey("alloc 0 2M");
    site.snapshot(&job, "--stop");
    site.restore("").0.verify();
}

fn workers_and_shared_gpu_memory_come_back(world: World) {
    let site = Site::new(world);
    let original = site.start(site.trainer("--snapshots", "worker partner"));
    site.run_to(&original, 20);
    site.snapshot(&original, "");
    let (copy, _) = site.restore("");
    assert_eq!(processes(&copy).len(), 3);
    let undisturbed = site.run_to(&original, 40);
    assert_eq!(site.run_to(&copy, 40), undisturbed);
    site.snapshot(&copy, "--stop");
    let (again, _) = site.restore("");
    assert_eq!(site.run_to(&again, 50), site.run_to(&original, 50));
    site.order("exit 0");
    assert!(again.finish().success());
}

fn a_log_ends_as_an_undisturbed_run_leaves_it(world: World) {
    let (log, site) = (world.path("log"), Site::new(world));
    let run_to = |step| {
        site.order(&format!("run {step}"));
        eventually("it is logged", || fs::read_to_string(&log).unwrap_or_default().lines().count() == step);
        fs::read_to_string(&log).unwrap()
    };
    let job = site.world.start(&mut site.in_shell(&format!("exec \"$@\" >{}", log.display()), site.trainer("", "")));
    let before = run_to(5);
    site.snapshot(&job, "");
    let undisturbed = run_to(12);
    crash(job);
    site.order("run 5");
    let _job = site.restore("");
    assert_eq!(fs::read_to_string(&log).unwrap(), before);
    assert!(fs::read_to_string(site.world.path("log.after-snapshot")).unwrap().ends_with(&undisturbed[before.len()..]));
    assert_eq!(run_to(12), undisturbed);
}

fn restore_has_the_job_s_status_and_passes_signals_on(world: World) {
    let site = Site::new(world);
    let mut original = Some(site.start(site.trainer("", "")));
    site.spin(original.as_ref().unwrap());
    site.snapshot(original.as_ref().unwrap(), "");
    // With its pids taken, and then with them free.
    for _ in 0..2 {
        for number in [libc::SIGTERM, libc::SIGUSR1] {
            let (job, _) = site.restore("");
            site.spin(&job);
            signal(job.pid, number);
            assert_eq!(job.finish().code(), Some(128 + number));
        }
        original.take().into_iter().for_each(crash);
    }
    let (job, _) = site.restore("");
    site.order("exit 42");
    assert_eq!(job.finish().code(), Some(42));
}
