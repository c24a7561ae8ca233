//! Starting a program under gpunap.
//!
//! ```no_run
//! use gpunap_control::launch::Launch;
//! use gpunap_control::{Installed, Job};
//!
//! # fn main() -> gpunap_control::Result<()> {
//! let host = Installed::at("gpunap");
//! let child = Launch::new(["python", "serve.py"]).prepare(&*host)?.command.spawn()?;
//! let job = Job::new(&host, child.id())?;
//! # Ok(()) }
//! ```

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use gpunap_os::namespace::{self, is_rootless};
use gpunap_protocol::job::{Driver, SPILL_VARIABLE};
use gpunap_protocol::{Kind, Result, dirty, keeper};
use rustix::thread::UnshareFlags;

use crate::host::Host;
use crate::network::Network;
use crate::saveable::Changes;
use crate::spill;

/// A program, and how to start it.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Use the simulated driver instead of a GPU.
    pub simulated: bool,
    /// Have a keeper copy for the job. Without one, its own processes do.
    pub keeper: bool,
    /// The most host memory that a new keeper prepares ahead of need.
    pub keeper_budget: Option<u64>,
    /// Where the data of the suspended job may move when host memory runs short.
    pub spill: Option<PathBuf>,
    /// How to find changed memory.
    pub dirty: dirty::Mode,
    /// Keep the job away from what a snapshot cannot hold: io_uring, multicast, RDMA and this machine's addresses.
    /// Without root, it also gets user, mount and network namespaces.
    pub saveable: bool,
    /// Start it with `SIGPIPE` ignored, where [`Command`] gives it the default action.
    pub ignore_sigpipe: bool,
}

/// A program that is ready to start.
pub struct Prepared {
    /// Set its streams if you like, and spawn or execute it.
    pub command: Command,
    /// A line for the user on what was done to make it saveable.
    pub note: Option<String>,
}

impl Launch {
    /// A program and its arguments, with the defaults of `gpunap run`.
    pub fn new(command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            simulated: false,
            keeper: true,
            keeper_budget: None,
            spill: None,
            dirty: dirty::Mode::default(),
            saveable: false,
            ignore_sigpipe: false,
        }
    }

    /// Builds its environment from this process's, and has a keeper run for at least as long as this process.
    pub fn prepare(&self, host: &dyn Host) -> Result<Prepared> {
        self.prepare_in(host, if self.saveable { Network::for_snapshots(host)? } else { None })
    }

    /// The same, for a job that is to have this network.
    pub fn prepare_in(&self, host: &dyn Host, network: Option<Arc<Network>>) -> Result<Prepared> {
        let (program, arguments) =
            self.command.split_first().ok_or_else(|| Kind::Failed.because("no program to run"))?;
        let mut command = Command::new(program);
        command.args(arguments);
        // Last, so that the calls of other preloads pass through ours on their way to the driver.
        command.env("LD_PRELOAD", joined([std::env::var_os("LD_PRELOAD"), Some(host.preload()?.into())]));
        if self.simulated {
            let folder = host.simulator()?.parent().map(OsString::from);
            command.env("LD_LIBRARY_PATH", joined([folder, std::env::var_os("LD_LIBRARY_PATH")]));
        }
        command.env(dirty::VARIABLE, self.dirty.to_string()).env_remove(keeper::VARIABLE);
        if let Some(folder) = &self.spill {
            command.env(SPILL_VARIABLE, spill::check_folder(folder)?);
        }
        if self.keeper {
            let driver =
                Driver { simulated: self.simulated, environment: Driver::own_environment(), ..Driver::default() };
            match crate::keeper::attach_beside(
                host,
                &driver,
                self.keeper_budget,
                network.as_deref().map(Network::holder),
            ) {
                Ok(name) => _ = command.env(keeper::VARIABLE, name),
                Err(failure) => host.note(&failure.and("the job will copy for itself")),
            }
        }
        let changes = self.saveable.then(|| Changes::for_command(&self.command));
        command.envs(changes.iter().flat_map(Changes::variables).cloned());
        let Self { saveable, ignore_sigpipe, .. } = *self;
        // The command keeps the network until the job is in it.
        let inside = network.map(|network| network.namespaces().map(|way| (way, network))).transpose()?;
        command.envs((saveable && is_rootless()).then_some(("GPUNAP_NO_IO_URING", "1")));
        // SAFETY: all calls are async-signal-safe, and ignoring a signal is always sound.
        unsafe {
            command.pre_exec(move || {
                if ignore_sigpipe {
                    libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                }
                if let Some((way, _)) = &inside {
                    way.enter().and_then(|()| namespace::unshare(UnshareFlags::NEWNS))?;
                }
                if saveable && !is_rootless() { gpunap_criu::forbid_io_uring() } else { Ok(()) }
            })
        };
        // Its arguments may hold secrets.
        tracing::debug!(?program, saveable, "ready to start");
        Ok(Prepared { command, note: changes.filter(Changes::is_news).map(|changes| changes.to_string()) })
    }
}

fn joined(parts: [Option<OsString>; 2]) -> OsString {
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(OsStr::new(":"))
}
