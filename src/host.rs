//! The command as the control library's host.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpunap_control::names::Names;
use gpunap_control::{Host, Job, Measure, Result};

use crate::libraries::{PRELOAD, home, simulated_driver};
use crate::output;
use crate::progress::Bar;

struct Command;

impl Host for Command {
    fn command(&self) -> Result<PathBuf> {
        // An upgrade may have replaced the file of a keeper or supervisor that has run for long.
        let path = std::env::current_exe()?;
        Ok(if path.exists() { path } else { "/proc/self/exe".into() })
    }

    fn preload(&self) -> Result<PathBuf> {
        PRELOAD.path()
    }

    fn simulator(&self) -> Result<PathBuf> {
        simulated_driver()
    }

    fn note(&self, text: &dyn Display) {
        output::note(text);
    }

    fn started(&self) {
        crate::start_report::started();
    }

    fn progress(&self, doing: &'static str, measure: Measure) -> Box<dyn Send> {
        // The job writes to the same terminal, and a short step should not get in its way.
        Box::new(Bar::start(doing, Duration::from_secs(1), measure))
    }
}

/// See the module.
pub fn host() -> Arc<dyn Host> {
    Arc::new(Command)
}

/// A job, as the command line gives it.
#[derive(Clone)]
pub enum Target {
    Pid(u32),
    Name(String),
}

impl Target {
    /// The pid of its root.
    pub fn pid(&self) -> Result<u32> {
        match self {
            Self::Pid(pid) => Ok(*pid),
            Self::Name(name) => names()?.find(name),
        }
    }
}

/// The job itself.
pub fn job(target: &Target) -> Result<Job> {
    Job::new(&host(), target.pid()?)
}

/// The names of this user's jobs.
pub fn names() -> Result<Names> {
    Ok(Names::below(&home()?))
}

/// Has a limit on file size give an error, where it would kill this process. Its children are not affected.
pub fn survive_file_size_limit() -> Result<()> {
    Ok(signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default()).map(drop)?)
}
