//! Snapshots of a job that is suspended.

use crate::snapshot_support::{Site, crash};
use crate::support::{Job, MIB, World, eventually, number, programs, signal};

cases! {
    it_needs_no_room_on_the_gpu_wherever_its_data_is: criu;
    contexts_that_were_kept_leave_first: criu;
    the_death_of_the_command_leaves_it_suspended_and_whole: criu;
}

const DATA: &str = "alloc 0 6M; fill 0 1M 1M 0; vmm 1 2M; alloc 2 4096; record 0";

fn check_restored(site: &Site) {
    let (job, _) = site.restore("");
    job.obey("verify; replay 0; verify");
    job.cycle();
    job.verify();
    assert!(job.finish().success());
}

fn it_needs_no_room_on_the_gpu_wherever_its_data_is(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let (squatter, to) = (world.start(&mut world.plain(programs::puppet())).ready(""), world.path("folder"));
    let to = format!("--to {}", to.display());
    for (world, how) in [(world.clone(), ""), (world.clone(), &to), (world.clone().without_keeper(), "--full")] {
        let job = world.puppet(DATA);
        let site = Site::new(world);
        job.suspend(how);
        squatter.obey("hog");
        for _ in 0..2 {
            let report = site.snapshot(&job, "");
            assert!(report["suspended"] == true && number(&report, "cpu_bytes") > 0, "{report}");
            assert_eq!((job.state(), job.is_on_gpu()), ("suspended".into(), false));
        }
        squatter.obey("unhog");
        job.resume("--check");
        job.obey("verify; fill 0 0 6M 3");
        job.cycle();
        job.verify();
        crash(job);
        check_restored(&site);
        std::fs::remove_dir_all(&site.store).unwrap();
    }
}

fn contexts_that_were_kept_leave_first(world: World) {
    let (job, site) = (world.puppet(DATA), Site::new(world));
    job.suspend("--keep-context");
    assert_eq!(site.snapshot(&job, "--stop")["stopped"], true);
    assert!(!job.finish().success());
    check_restored(&site);
}

fn the_death_of_the_command_leaves_it_suspended_and_whole(world: World) {
    let (job, site) = (world.puppet(DATA), Site::new(world));
    // Here the command and the keeper's guard come to have the only descriptors.
    job.suspend(&format!("--to {}", site.world.path("folder").display()));
    let is_lent = |job: &Job| job.state() == "snapshotting";
    let was_caught = (0..20).any(|_| {
        let mut command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
        while !command.has_ended() {
            if is_lent(&job) {
                signal(command.pid(), libc::SIGKILL);
                break;
            }
        }
        !command.finish().status.success()
    });
    assert!(was_caught);
    eventually("it can be resumed", || job.gpunap("resume").status.success());
    job.verify();
}
