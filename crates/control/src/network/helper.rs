//! The process `gpunap-network`. It reads a plan, answers with the holder's pid, and stays while its input is open or
//! any other process is in the namespace.

use std::io::{self, BufRead, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use gpunap_os::descriptors::is_readable;
use gpunap_os::namespace::{self, Namespaces};
use gpunap_os::process::{self, ProcessId};
use gpunap_protocol::{Result, socket};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use rustix::thread::{CapabilitiesSecureBits, UnshareFlags};

use super::{Plan, resolver};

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
    let _ = (rustix::process::setsid(), rustix::thread::set_name(c"gpunap-network"), std::env::set_current_dir("/"));
    let mut lines = io::stdin().lock().lines().map_while(io::Result::ok);
    let plan = serde_json::from_str(&lines.next().unwrap_or_default()).map_err(io::Error::from)?;
    let kept = Kept::start(&plan);
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(kept.as_ref().map(|kept| kept.holder.id())));
    lines.for_each(drop);
    kept.map(|kept| kept.await_last_process())
}

/// The namespace. Dropping this ends the processes that keep it.
struct Kept {
    holder: Child,
    pasta: Option<ProcessId>,
    _announcement: Option<std::os::unix::net::UnixDatagram>,
}

impl Kept {
    fn start(plan: &Plan) -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "read -r _", "gpunap-holder"]).stdin(Stdio::piped()).stdout(Stdio::null());
        // pasta drops capabilities, and could not look at a holder that had root's.
        let give_up_capabilities =
            || Ok(rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT)?);
        // SAFETY: both make system calls and nothing else.
        unsafe { command.pre_exec(namespace::creator(UnshareFlags::NEWNET)).pre_exec(give_up_capabilities) };
        let mut kept = Self { holder: command.spawn()?, pasta: None, _announcement: None };
        let holder = kept.holder.id();
        let inside = Namespaces::of(holder, &["net"])?;
        inside.within(raise_loopback)?;
        kept._announcement = Some(socket::announce_network(holder)?);
        if let Some(pasta) = &plan.pasta {
            resolver::relay(&inside)?;
            kept.pasta = Some(pasta.start(holder, &plan.forward)?);
        }
        Ok(kept)
    }

    fn await_last_process(self) {
        let holder = self.holder.id();
        let Some(network) = process::namespace(holder, "net") else { return };
        let is_other =
            |pid| pid != holder && self.pasta.is_none_or(|pasta| pasta.pid != pid) && !gpunap_criu::is_init(pid as i32);
        let find =
            || process::all().into_iter().find(|&pid| is_other(pid) && process::namespace(pid, "net") == Some(network));
        // One look may miss a process that starts while its parent ends.
        while let Some(pid) = find().or_else(find) {
            let watched = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            // The limit is for a process that has left the namespace.
            watched.map(|watched| is_readable(&watched, std::time::Duration::from_secs(60)));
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
