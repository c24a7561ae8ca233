//! `tests/programs/team.py` on a machine of its own.

use std::fs;
use std::process::Command;

use gpunap_os::process;

use crate::snapshot_support::{Site, hear};
use crate::support::{Job, World, eventually};

/// One that every user can run.
pub const PYTHON: &str = "/usr/bin/python3";

/// The program under `gpunap run` with these options. It listens at `address`.
pub fn command(site: &Site, options: &str, address: &str) -> Command {
    let (name, text) = source!("team.py");
    fs::write(site.world.path(name), text).unwrap();
    let mut command = site.world.under_with(&options.replace("STORE", site.store.to_str().unwrap()), PYTHON);
    command.args([name, address]);
    command
}

/// Starts it, and returns its port too.
pub fn start(world: World, options: &str, address: &str) -> (Site, Job, u16) {
    let site = Site::new(world);
    let job = site.start(command(&site, options, address));
    let port = hear(&job, "ready ")["ready ".len()..].parse().unwrap();
    (site, job, port)
}

/// The value of an expression in its leader.
#[track_caller]
pub fn ask(job: &Job, expression: &str) -> String {
    job.send(expression);
    hear(job, "= ").split_off(2)
}

/// The pid of its leader, at or below `pid`.
pub fn leader(pid: u32) -> u32 {
    let is_python = |pid: &u32| process::name(*pid) == "python3";
    process::tree(pid).into_iter().find(is_python).unwrap()
}

/// Kills all of its processes, and waits for the command that stands for it.
pub fn crash(job: Job) {
    process::kill_tree(leader(job.pid), |_| false);
    assert!(!job.finish().success());
}

/// Waits until nothing is left on the machine.
#[track_caller]
pub fn await_quiet(world: &World) {
    eventually("no process is left", || world.machine().processes().is_empty());
}
