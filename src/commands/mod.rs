//! One module for each subcommand.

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
pub mod snapshot;
pub mod status;
pub mod suspend;
pub mod switch;
pub mod verify;

/// Reads a pid.
fn pid(text: &str) -> Result<u32, String> {
    let pid = text.trim().parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    pid.ok_or_else(|| "that is not a process id; `gpunap status` lists the jobs".into())
}
