//! Ends a half-restored job if the command that restores it dies.
//!
//! Such a job waits for GPU memory that nobody will bring, and meanwhile holds its pids, ports and locks. So a second
//! process reads a pipe from the command, and clears up if that closes before the job is whole.

use std::fs;
use std::io::{BufRead, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpunap_criu::{RESTORE_LOG, RESTORE_PID_FILE};
use gpunap_os::process::{self, ProcessId};
use gpunap_os::threads::without_signals;
use gpunap_protocol::{Failure, Result};
use serde::{Deserialize, Serialize};

use super::take::kill_tree;
use crate::host::Host;

/// How long an orphaned CRIU may go on. One that is killed leaves its temporary files.
const GRACE: Duration = Duration::from_secs(3);

/// A line on the pipe.
#[derive(Serialize, Deserialize)]
enum News {
    /// CRIU is about to work in this folder.
    Working(PathBuf),
    /// It has finished, and brought these processes back.
    Restored(Vec<ProcessId>),
    Dismissed,
}

/// The second process. Dropping this dismisses it.
pub struct RestoreWatchdog(Child);

impl RestoreWatchdog {
    /// Starts it in a group of its own, with signals blocked: a scheduler sends them to every process.
    pub fn start(host: &dyn Host) -> Result<Self> {
        let mut command = Command::new(host.command()?);
        command.arg0("gpunap").arg("watch-restore").env_remove("LD_PRELOAD").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let child = without_signals(|| command.spawn());
        child.map(Self).map_err(|error| Failure::from(error).during("cannot start a helper process"))
    }

    /// Tells it the folder of a CRIU that is about to start.
    pub fn watch(&self, work: &Path) {
        self.tell(&News::Working(work.into()));
    }

    /// Tells it what that CRIU has brought back.
    pub fn hold(&self, processes: impl Iterator<Item = u32>) {
        self.tell(&News::Restored(processes.filter_map(ProcessId::of).collect()));
    }

    fn tell(&self, news: &News) {
        if let (Some(mut pipe), Ok(line)) = (self.0.stdin.as_ref(), serde_json::to_string(news)) {
            let _ = pipe.write_all((line + "\n").as_bytes());
        }
    }
}

impl Drop for RestoreWatchdog {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.tell(&News::Dismissed);
        }
        let _ = self.0.wait();
    }
}

/// The second process's whole work.
pub fn serve() -> Result<()> {
    let (mut last, mut folder) = (News::Dismissed, None);
    for line in std::io::stdin().lock().lines().map_while(std::result::Result::ok) {
        last = serde_json::from_str(&line).unwrap_or(last);
        if let News::Working(work) = &last {
            folder = Some(work.clone());
        }
    }
    match last {
        News::Working(work) => clear_after_criu(&work),
        News::Restored(all) => all.into_iter().filter(|it| it.is_alive()).for_each(|it| kill_tree(it.pid)),
        News::Dismissed => {}
    }
    let _ = folder.map(fs::remove_dir_all);
    Ok(())
}

/// CRIU and the processes that it has not finished have its log open. Before it finishes any, it writes the pid file.
fn clear_after_criu(work: &Path) {
    let (log, deadline) = (work.join(RESTORE_LOG), Instant::now() + GRACE);
    loop {
        let unfinished = holders(&log);
        if unfinished.is_empty() {
            break;
        }
        if Instant::now() > deadline {
            unfinished.into_iter().for_each(kill_tree);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    named_in(&work.join(RESTORE_PID_FILE)).into_iter().for_each(kill_tree);
}

/// The processes that have a file open for writing.
fn holders(file: &Path) -> Vec<u32> {
    let Ok(file) = file.canonicalize() else { return Vec::new() };
    let writes = |(link, target): (PathBuf, PathBuf)| {
        target == file && link.symlink_metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0)
    };
    process::all().into_iter().filter(|&pid| process::descriptors(pid).into_iter().any(writes)).collect()
}

/// The process in a pid file, unless it is younger than the file: another restore may have taken the pid since.
fn named_in(file: &Path) -> Option<u32> {
    /// Both times are in clock ticks.
    const ROUNDING: Duration = Duration::from_millis(20);
    let named = ProcessId::of(fs::read_to_string(file).ok()?.trim().parse().ok()?)?;
    let written = fs::metadata(file).ok()?.modified().ok()?.elapsed().unwrap_or_default();
    (named.age()? + ROUNDING >= written).then_some(named.pid)
}
