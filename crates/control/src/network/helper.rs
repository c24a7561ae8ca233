//! The process `gpunap-network`. It reads a plan, answers with the holder's pid, and stays while its input is open or
//! any other process is in the namespace.

use std::io::{self, BufRead, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use gpunap_os::descriptors::is_readable;
use gpunap_os::namespace::{self, Namespaces};
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Result, socket};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open};
use rustix::thread::{CapabilitiesSecureBits, UnshareFlags};

use super::{Forward, Plan, delivery, resolver};

const NAME: &std::ffi::CStr = c"gpunap-network";

/// Whether it is one of the processes that keep a network.
pub(crate) fn keeps_network(pid: u32) -> bool {
    std::iter::once(pid).chain(process::ancestors(pid)).any(|pid| process::name(pid).as_bytes() == NAME.to_bytes())
}

/// Its whole work. The caller's process returns at once, and must have one thread and no descriptors of its own.
pub fn serve() -> Result<()> {
    // SAFETY: nothing owns what is inherited, which may be a pipe whose reader waits for the job's end. This is the
    // only thread, so the child may go on as usual. Zeros are an empty set of signals.
    match unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        // All other signals stay blocked. pasta inherits that, and collects its children on this one.
        let mut children = std::mem::zeroed();
        libc::sigaddset(&mut children, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_UNBLOCK, &children, std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::fork()
    } {
        0 => {}
        -1 => return Err(io::Error::last_os_error().into()),
        _ => return Ok(()),
    }
    let _ = (rustix::process::setsid(), rustix::thread::set_name(NAME), std::env::set_current_dir("/"));
    // pasta stays its child when it goes into the background.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).map_err(io::Error::from)?;
    let line = io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
    let kept = Kept::start(serde_json::from_str(&line).map_err(io::Error::from)?);
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(kept.as_ref().map(|kept| kept.holder.id())));
    let mut kept = kept?;
    while !kept.watch(&io::stdin()) {}
    kept.await_last_process();
    kept.await_delivery();
    Ok(())
}

/// The namespace. Dropping this ends the processes that keep it.
struct Kept {
    plan: Plan,
    holder: Child,
    pasta: Option<ProcessId>,
    _announcement: Option<std::os::unix::net::UnixDatagram>,
}

impl Kept {
    fn start(plan: Plan) -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "read -r _", "gpunap-holder"]).stdin(Stdio::piped()).stdout(Stdio::null());
        // pasta drops capabilities, and could not look at a holder that had root's.
        let give_up_capabilities =
            || Ok(rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT)?);
        // SAFETY: both make system calls and nothing else.
        unsafe { command.pre_exec(namespace::creator(UnshareFlags::NEWNET)).pre_exec(give_up_capabilities) };
        let mut kept = Self { plan, holder: command.spawn()?, pasta: None, _announcement: None };
        let holder = kept.holder.id();
        let inside = Namespaces::of(holder, &["net"])?;
        inside.within(raise_loopback)?;
        kept._announcement = Some(socket::announce_network(holder)?);
        if let Some(pasta) = &kept.plan.pasta {
            resolver::relay(&inside)?;
            kept.pasta = Some(pasta.start(holder, &kept.plan.forward)?);
        }
        Ok(kept)
    }

    /// Waits a second for `event` to be readable, and says whether it is. A pasta that has died is replaced.
    fn watch(&mut self, event: &impl AsFd) -> bool {
        if is_readable(event, Duration::from_secs(1)) {
            return true;
        }
        if let Some(pasta) = self.plan.pasta.as_ref().filter(|_| self.pasta.is_none_or(ProcessId::has_ended)) {
            let dead = self.pasta.and_then(|dead| Pid::from_raw(dead.pid as i32));
            dead.map(|dead| rustix::process::waitpid(Some(dead), WaitOptions::empty()));
            self.pasta = pasta.start(self.holder.id(), &self.plan.forward).ok();
        }
        false
    }

    fn await_delivery(&self) {
        let outer = match &self.plan.forward {
            Forward::All => Vec::new(),
            Forward::Only { ports, .. } => ports.iter().map(|port| port.outer).collect(),
        };
        if self.pasta.is_some_and(ProcessId::is_alive) {
            delivery::wait(self.holder.id(), &outer);
        }
    }

    fn await_last_process(&mut self) {
        let holder = self.holder.id();
        let Some(network) = process::namespace(holder, "net") else { return };
        let is_other = |pid| process::parent(pid) != Some(std::process::id()) && !gpunap_criu::is_init(pid as i32);
        let find =
            || process::all().into_iter().find(|&pid| process::namespace(pid, "net") == Some(network) && is_other(pid));
        // One look may miss a process that starts while its parent ends.
        while let Some(pid) = find().or_else(find) {
            let watched = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            // The limit is for a process that has left the namespace.
            watched.map(|watched| (0..60).any(|_| self.watch(&watched)));
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.pasta.map(|pasta| pasta.signal(Signal::KILL));
        let _ = self.holder.kill().and_then(|()| self.holder.wait());
    }
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zeros are a valid request, which outlives the call. rustix does not have it.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        let failed = libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) != 0;
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
