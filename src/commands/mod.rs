//! One module for each subcommand.

pub mod cluster;
pub mod completions;
pub mod doctor;
pub mod explain;
mod folder;
pub mod inspect;
pub mod keeper;
pub mod lib_path;
pub mod log;
mod prometheus;
pub mod restore;
pub mod resume;
pub mod run;
pub mod serve;
pub mod snapshot;
pub mod status;
pub mod suspend;
pub mod switch;
pub mod upload;
pub mod verify;

use crate::host::Target;

/// Reads a pid or a job's name.
fn target(text: &str) -> Result<Target, String> {
    let pid = text.trim().parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    let target = pid.map(Target::Pid).or_else(|| name(text).ok().map(Target::Name));
    target.ok_or_else(|| "that is not a process id or a job's name; `gpunap status` lists the jobs".into())
}

/// Reads a job's name.
fn name(text: &str) -> Result<String, String> {
    gpunap_control::names::check(text.trim()).map(|()| text.trim().into())
}
