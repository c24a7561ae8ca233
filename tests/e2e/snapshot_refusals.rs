//! Snapshots and restores that must not happen.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use gpunap_os::process;
use gpunap_simctl::{Fault, restores};
use serde_json::json;

use crate::snapshot_support::{Site, crash, flip, processes};
use crate::support::{MIB, PATIENCE, World, eventually, exit, poll, programs, signal};

cases! {
    a_missing_criu_is_reported_before_the_job_starts: sim;
    bad_options_and_folders_are_named: sim;
    only_a_job_that_can_leave_the_gpu_is_saved: criu;
    an_exclusive_gpu_is_named_and_the_job_runs_on: criu;
    a_job_whose_dump_fails_waits_for_the_keeper_s_copy: criu;
    a_failed_snapshot_and_a_switch_do_not_wait_for_each_other: criu;
    a_refusal_gives_back_the_pool_that_was_prepared: criu;
    a_writer_that_is_soon_done_is_waited_for: criu;
    a_store_has_one_writer_and_is_private: criu;
    a_restore_needs_the_same_driver_and_gpu: criu;
    a_restore_needs_room_on_the_gpu: criu;
    a_library_that_has_changed_is_not_used: criu;
}

const STRANGER: &str = "GPU-00000000-1111-2222-3333-444444444444";

fn a_missing_criu_is_reported_before_the_job_starts(world: World) {
    let site = Site::new(world.clone().with("GPUNAP_CRIU", world.path("no-criu")));
    for options in ["--to STORE --every 1h", "--snapshots"] {
        let outcome = site.gpunap(&format!("run {options} --sim -- echo started"));
        assert!(outcome.stdout.is_empty() && !site.store.exists(), "{outcome}");
        outcome.refused(exit::UNSUPPORTED, "install CRIU");
    }
}

fn bad_options_and_folders_are_named(world: World) {
    let site = Site::new(world);
    for (words, cause) in [
        ("run --every 5m -- true", "--to"),
        ("run --to STORE --every 0s -- true", "above zero"),
        ("run --to STORE --keep 0 -- true", "--keep"),
        ("run --to STORE --on-signal KILL -- true", "USR1"),
        ("restore STORE --device-map 0", "OLD=NEW"),
        ("restore STORE --device-map 0=1", "UUID"),
    ] {
        let outcome = site.gpunap(words);
        assert!(outcome.status.code() == Some(exit::USAGE) && outcome.stderr.contains(cause), "{outcome}");
    }
    for command in ["restore", "inspect", "verify"] {
        site.gpunap(&format!("{command} STORE")).refused(exit::FAILED, "no such folder");
        site.gpunap(&format!("{command} {}", site.world.devices().display()))
            .refused(exit::FAILED, "not a gpunap store");
    }
}

fn only_a_job_that_can_leave_the_gpu_is_saved(world: World) {
    let (job, other) = (world.puppet("alloc 0 2M"), world.start(&mut world.bare("cat")));
    let site = Site::new(world);
    let snapshot = |pid: u32| site.gpunap(&format!("snapshot {pid} --to STORE --timeout 300ms"));
    snapshot(other.pid).refused(exit::NO_JOB, "does not use CUDA");
    job.obey("managed 1 1M");
    snapshot(job.pid).refused(exit::UNSUPPORTED, "managed");
    job.suspend("");
    snapshot(job.pid).refused(exit::UNSUPPORTED, "managed");
    assert!(!site.store.exists());
    job.resume("");
    job.obey("free 1; block");
    snapshot(job.pid).refused(exit::TIMEOUT, "the job runs on");
    job.obey("unblock; verify");
    site.gpunap("restore STORE").refused(exit::NO_JOB, "holds no snapshot");
    snapshot(job.pid).ok();
    site.gpunap("restore STORE --snapshot 2").refused(exit::FAILED, "has no snapshot 2");
}

fn a_job_whose_dump_fails_waits_for_the_keeper_s_copy(world: World) {
    let job = world.puppet("alloc 0 4M");
    let site = Site::new(world);
    site.snapshot(&job, "");
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(job.pid).unwrap();
    let copying = Fault::hang().call("cuMemMap").arm(job.keeper()).unwrap();
    let mut command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
    assert!(leaving.wait(PATIENCE).is_some() && copying.hit().is_none());
    process::tree(command.pid()).into_iter().skip(1).for_each(|criu| signal(criu, libc::SIGKILL));
    drop(leaving);
    eventually("the job is back on the GPU", || copying.hit().is_some() && restores(job.pid).unwrap() == 2);
    assert!(poll(Duration::from_millis(500), || command.has_ended().then_some(())).is_none());
    assert_eq!(job.state(), "paused");
    drop(copying);
    command.finish().refused(exit::FAILED, "the job runs on");
    job.verify();
    assert_eq!(site.snapshot(&job, "")["snapshot"], 2);
}

fn a_failed_snapshot_and_a_switch_do_not_wait_for_each_other(world: World) {
    let [job, out, incoming] = [(); 3].map(|()| world.puppet("alloc 0 4M"));
    let site = Site::new(world);
    incoming.suspend("");
    let locking = Fault::hang().call("cuCheckpointProcessLock").arm(job.pid).unwrap();
    let _failing = Fault::fail(999).call("cuCheckpointProcessCheckpoint").arm(job.pid).unwrap();
    let snapshot = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE --timeout 1h", job.pid)));
    assert!(locking.wait(PATIENCE).is_some());
    let switch = site.world.begin(&mut site.command(&format!("switch {} {}", out.pid, incoming.pid)));
    eventually("the switch needs its room", || out.state() == "suspended");
    drop(locking);
    switch.finish().ok();
    snapshot.finish().refused(exit::FAILED, "the job runs on");
    [job, incoming].iter().for_each(|job| job.verify());
}

fn a_refusal_gives_back_the_pool_that_was_prepared(world: World) {
    let site = Site::new(world.without_keeper());
    let job = site.world.puppet("alloc 0 40M; block");
    site.gpunap(&format!("snapshot {} --to STORE --timeout 300ms", job.pid)).refused(exit::TIMEOUT, "the job runs on");
    let keeper = site.world.gpu_users().into_iter().find(|&pid| pid != job.pid).expect("no keeper has prepared");
    let pool_kib = || {
        let status = fs::read_to_string(format!("/proc/{keeper}/status")).unwrap();
        status.split_once("RssShmem:")?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    eventually("the pool has gone", || pool_kib().unwrap() << 10 < 8 * MIB);
    job.obey("unblock; verify");
}

fn an_exclusive_gpu_is_named_and_the_job_runs_on(world: World) {
    let world = world.with("GPUNAP_SIM_EXCLUSIVE", "1");
    let job = world.puppet("alloc 0 4M");
    let site = Site::new(world);
    for _ in 0..2 {
        site.gpunap(&format!("snapshot {} --to STORE", job.pid)).refused(exit::UNSUPPORTED, "compute mode");
        job.verify();
        job.cycle();
    }
    job.verify();
}

fn a_writer_that_is_soon_done_is_waited_for(world: World) {
    let job = world.puppet("alloc 0 2M");
    let site = Site::new(world);
    let writer = gpunap_store::Store::open_for_writing(&site.store).unwrap();
    let waiting = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
    std::thread::sleep(Duration::from_millis(500));
    drop(writer);
    waiting.finish().ok();
    site.restore("").0.verify();
}

fn a_store_has_one_writer_and_is_private(world: World) {
    let job = world.puppet("alloc 0 2M");
    let site = Site::new(world);
    let snapshot = || site.gpunap(&format!("snapshot {} --to STORE", job.pid));
    snapshot().ok();
    let writer = gpunap_store::Store::open_for_writing(&site.store).unwrap();
    snapshot().refused(exit::BUSY, "one writer at a time");
    site.restore("").0.verify();
    drop(writer);

    let leftover = site.store.join("snapshots/2.pending");
    fs::create_dir(&leftover).unwrap();
    for name in ["", "packs/1-0.pack", "snapshots/1/files", ".."] {
        let path = site.store.join(name);
        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert!(mode & 0o077 == 0 || name == "..", "{name} has mode {mode:o}");
        fs::set_permissions(&path, Permissions::from_mode(mode | 0o020)).unwrap();
        for outcome in [snapshot(), site.gpunap("restore STORE"), site.gpunap("run --to STORE --sim -- true")] {
            outcome.refused(exit::UNSUPPORTED, "others could have written");
        }
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    }
    job.verify();
    assert!(site.ids() == [1] && leftover.exists());
}

fn a_restore_needs_the_same_driver_and_gpu(world: World) {
    let job = world.puppet("alloc 0 2M");
    let site = Site::new(world);
    site.snapshot(&job, "--stop");
    let (manifest, mut gpu) = (site.store.join("snapshots/1/manifest"), String::new());
    site.edit_metadata(1, |metadata| gpu = metadata["processes"][0]["needs"][0]["gpu"].as_str().unwrap().into());
    let whole = fs::read(&manifest).unwrap();
    for (field, value, cause) in [
        ("/driver/version", json!(12080), "for CUDA 12080"),
        ("/driver/path", json!("/usr/lib/libcuda.so.1.2.3"), "libcuda.so.1.2.3"),
        ("/processes/0/needs/0/model", json!("NVIDIA A100"), "NVIDIA A100"),
    ] {
        site.edit_metadata(1, |metadata| *metadata.pointer_mut(field).unwrap() = value);
        site.gpunap("restore STORE").refused(exit::UNSUPPORTED, cause);
        fs::write(&manifest, &whole).unwrap();
    }
    for (map, cause) in [
        (format!("{gpu}={STRANGER}"), "is not visible"),
        (format!("{STRANGER}={gpu}"), "none of the GPUs that the job ran on"),
        (format!("{gpu}={gpu},{gpu}={STRANGER}"), "twice"),
    ] {
        site.gpunap(&format!("restore STORE --device-map {map}")).refused(exit::UNSUPPORTED, cause);
    }
    site.restore(&format!("--device-map {gpu}={gpu}")).0.verify();
}

fn a_restore_needs_room_on_the_gpu(world: World) {
    let site = Site::new(world.with("GPUNAP_SIM_MEMORY", (64 << 20).to_string()));
    let job = site.world.puppet("alloc 0 16M");
    site.snapshot(&job, "");
    crash(job);
    let neighbour = site.world.start(&mut site.world.plain(programs::puppet())).ready("alloc 0 46M");
    site.gpunap("restore STORE").refused(exit::NO_GPU_MEMORY, "free and the job needs");
    assert!(neighbour.finish().success());
    site.restore("").0.verify();
}

fn a_library_that_has_changed_is_not_used(world: World) {
    let library = world.path("libgpunap.so");
    fs::copy(World::preload(), &library).unwrap();
    let job = world.start(world.plain(programs::puppet()).env("LD_PRELOAD", &library)).ready("alloc 0 2M");
    let site = Site::new(world);
    site.snapshot(&job, "--stop");
    flip(&library, 5000, 0);
    std::os::unix::fs::chown(&library, Some(4243), None).unwrap();
    site.gpunap("restore STORE").refused(exit::FAILED, "now belongs to user 4243");
    std::os::unix::fs::chown(&library, Some(0), None).unwrap();
    let (job, _) = site.restore("");
    let used = gpunap_os::process::maps(processes(&job)[0]).unwrap();
    let used = used.lines().find_map(|line| line.ends_with("/libgpunap.so").then(|| &line[line.find('/').unwrap()..]));
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(used.unwrap()).unwrap()) & 0o7777, 0o500);
    job.verify();
    site.snapshot(&job, "--keep 1");
    assert!(job.finish().success() && fs::read(&library).unwrap() != fs::read(World::preload()).unwrap());
}
