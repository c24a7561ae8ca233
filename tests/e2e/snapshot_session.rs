//! Snapshots where the session id is 0, as it is in a new pid namespace.

use std::process::Command;

use crate::snapshot_support::{Site, hear, processes, restored};
use crate::support::{World, eventually, exit, signal};

cases! {
    a_supervised_job_is_saved_and_restored: criu;
    a_supervised_job_gets_the_terminal_s_signals: criu;
    any_other_job_is_refused_before_it_starts: criu;
}

const UNSHARE: &str = "unshare --pid --fork --mount-proc --kill-child";

fn without_session(site: &Site, command: Command) -> Command {
    site.in_shell(&format!("exec {UNSHARE} \"$@\""), command)
}

fn a_supervised_job_is_saved_and_restored(world: World) {
    let site = Site::new(world);
    let job = site.start(without_session(&site, site.trainer("--every 200ms --to STORE --restart 1", "worker")));
    let step = site.spin(&job);
    // The first may have begun before that step.
    (0..2).for_each(|_| _ = hear(&job, "gpunap: snapshot "));
    signal(processes(&job)[0], libc::SIGKILL);
    let id = restored(&job);
    assert!(site.spin(&job) > step);
    hear(&job, &format!("gpunap: snapshot {} ", id + 2));
    site.order("exit 0");
    assert!(job.finish().success());
}

fn a_supervised_job_gets_the_terminal_s_signals(world: World) {
    let site = Site::new(world);
    // A shell cannot trap a signal that the test runner ignores.
    let line =
        format!("exec {UNSHARE} env --default-signal=INT \"$COMMAND\" run --to \"$FOLDER\" --sim -- sh -c \"$JOB\"");
    let mut terminal = site.world.bare("script");
    terminal.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
    terminal.env("SHELL", "/bin/sh").env("COMMAND", World::binary()).env("FOLDER", &site.store);
    terminal.env("JOB", "trap 'exit 9' INT; read -r word; echo \"heard $word\"; sleep 60 & wait");
    let job = site.world.start(&mut terminal);
    job.send("this");
    hear(&job, "heard this");
    // The supervisor records the job once it passes signals on.
    eventually("the job is on record", || site.store.join("job").exists());
    job.send('\x03');
    assert_eq!(job.finish().code(), Some(9));
}

fn any_other_job_is_refused_before_it_starts(world: World) {
    let site = Site::new(world);
    let line = || site.command("run --snapshots --sim -- echo started");
    let outcome = site.world.run(&mut without_session(&site, line()));
    assert!(outcome.stdout.is_empty(), "{outcome}");
    outcome.refused(exit::UNSUPPORTED, "setsid --wait");
    let advised = site.in_shell("setsid --wait \"$@\"", line());
    assert_eq!(site.world.run(&mut without_session(&site, advised)).ok(), "started\n");
    let report = site.world.run(&mut without_session(&site, site.command("doctor")));
    assert!(report.stdout.contains("session id is 0"), "{report}");
}
