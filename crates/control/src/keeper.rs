//! Finding or starting the keeper for a job, and what a keeper does for a job whose snapshot was killed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use gpunap_os::namespace::Namespaces;
use gpunap_os::process::ProcessId;
use gpunap_protocol::job::{self, Attach, Driver, State};
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Kind, Result, socket};
use rustix::net::SocketType;

use crate::detached;
use crate::host::{self, Host};
use crate::notice::{self, Notice};
use crate::room::Gpus;

/// Makes sure that a keeper runs for as long as this process, and returns its name.
///
/// Jobs share one if they have the same user, build, visible GPUs, pid namespace and cgroup. The last keeps each
/// scheduler's job within its own memory limit, and out of reach of another's end.
pub fn attach(host: &dyn Host, driver: &Driver, budget: Option<u64>) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    let place = (std::fs::read("/proc/self/cgroup").ok(), std::fs::read_link("/proc/self/ns/pid").ok());
    // The library's folder is named by its content.
    let build = host.preload()?.parent().and_then(|folder| Some(folder.file_name()?.to_owned()));
    (build, driver.simulated, &driver.environment, place).hash(&mut hasher);
    let name = format!("gpunap/keeper/{}/{:016x}", socket::user(), hasher.finish());
    let join = || {
        let channel = keeper::connect(&name)?;
        channel.set_timeout(Some(Duration::from_secs(5)))?;
        channel.ask::<()>(&Request::Attach)
    };
    let mut outcome = join();
    // An idle keeper may be just leaving, or another command just starting one.
    for pause in [0, 10, 100, 500] {
        if outcome.as_ref().is_err_and(|failure| failure.kind != Kind::Timeout) {
            std::thread::sleep(Duration::from_millis(pause));
            outcome = start(host, &name, driver, budget).and_then(|()| join());
        }
    }
    outcome.map(|()| name).map_err(|failure| failure.during("cannot start a keeper"))
}

/// Has a keeper serve the network namespace of a process too, if that is another, for as long as the process lives.
fn extend(name: &str, pid: u32) -> Result<()> {
    let network = Namespaces::of(pid, &["net"])?;
    if !network.is_apart() {
        return Ok(());
    }
    let socket = match socket::bind_in(&network, name, SocketType::STREAM) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => return Ok(()),
        bound => bound?,
    };
    let channel = keeper::connect(name)?;
    channel.set_timeout(Some(Duration::from_secs(5)))?;
    channel.send_with(&Request::Listen { pid }, &[socket.as_fd()])?;
    channel.receive::<Result<()>>()?
}

/// [`attach`] for a job that may be in the network namespace of the process `beside`.
pub fn attach_beside(host: &dyn Host, driver: &Driver, budget: Option<u64>, beside: Option<u32>) -> Result<String> {
    let name = attach(host, driver, budget)?;
    beside.map_or(Ok(()), |pid| extend(&name, pid)).map(|()| name)
}

/// Returns once the keeper listens, or has found that another does.
fn start(host: &dyn Host, name: &str, driver: &Driver, budget: Option<u64>) -> Result<()> {
    tracing::debug!(name, "starting a keeper");
    let mut command = host::command_for(host, driver)?;
    command.args(["keeper", "serve", name]).args(driver.simulated.then_some("--sim"));
    command.args(budget.map(|budget| format!("--budget={budget}")));
    // Waiting fails where SIGCHLD is ignored, but only once the child is gone.
    let _ = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait();
    Ok(())
}

/// A keeper's copy of the descriptors of a process's buffers, for the length of a snapshot.
pub struct Guard {
    process: ProcessId,
    wake_pipe: i32,
    generation: u64,
    descriptors: Vec<OwnedFd>,
    _notice: Notice,
}

impl Guard {
    /// Holds the descriptors of [`Request::Guard`].
    pub fn new(process: ProcessId, wake_pipe: i32, generation: u64, descriptors: Vec<OwnedFd>) -> Result<Self> {
        Ok(Self { process, wake_pipe, generation, descriptors, _notice: notice::hold_memory_of(Some(process.pid))? })
    }

    /// Sees to it that the process has its buffers and runs, because the snapshot's taker has died or given up. After
    /// its driver restore, it stays paused until `await_job` returns.
    pub fn roll_back(self, host: &Arc<dyn Host>, await_job: impl Fn()) -> Result<()> {
        tracing::warn!(pid = self.process.pid, "giving a process its buffers back");
        loop {
            let member = detached::wake(self.process, self.wake_pipe, Duration::MAX)?;
            match member.status.state {
                State::Snapshotting => {
                    let gpus = Gpus { host: host.clone(), driver: member.status.driver.clone() };
                    let needs = detached::driver_needs(&member.status.needs);
                    let (claim, room_checked) = (gpus.claim(&needs), detached::has_room(&gpus, &needs));
                    let request = Attach { generation: self.generation, room_checked, ..Attach::default() };
                    let attached = detached::attach(&member, request, &self.descriptors);
                    drop(claim);
                    match attached {
                        Ok(_) => await_job(),
                        Err(failure) if failure.kind == Kind::WrongState => return Ok(()),
                        Err(_) => {}
                    }
                }
                // It may yet detach, on a request that is still on its way.
                State::Paused => _ = member.ask::<()>(&job::Request::Unpause),
                // So may this one, until another connection can have it.
                State::Suspended if member.ask::<()>(&job::Request::RollBackContext).is_err() => {}
                State::Suspended if member.status_now().is_none_or(|it| it.state != State::Suspended) => {}
                _ => return Ok(()),
            }
            drop(member);
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
