//! Starts programs with exactly the descriptors, session and namespaces asked for.
//!
//! The child shares the caller's memory until it executes the program. A `fork` would copy the page tables of a caller
//! that holds gigabytes, and its pinned pages too.

use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::{env, mem, ptr};

use gpunap_os::namespace::{self, Namespaces, is_rootless};
use gpunap_os::threads::without_signals;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::Pid;
use crate::error::checked;

/// What a terminal or a scheduler sends to everything in sight, or a limit to CRIU. CRIU must finish what it has begun.
const IGNORED: [c_int; 11] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

/// The namespaces that CRIU shares with a job.
pub(crate) const KINDS: [&str; 3] = ["net", "mnt", "pid"];

/// Where a program runs.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    /// In the caller's session and process group.
    CallersGroup,
    /// In a session of its own.
    OwnSession,
    /// In a session of its own, in the namespaces of this process. Without root it has every capability there.
    Beside(Pid),
    /// The same, with clocks that have these `timens_offsets`.
    BesideWithClocks(Pid, &'a str),
    /// As process 1 of a new pid namespace with a matching `/proc`, where new pids start after `last_pid`. It is in
    /// the network of the process `network`, if that is given.
    Init { last_pid: Pid, network: Option<Pid> },
}

/// Everything the child needs, prepared beforehand because it must not allocate.
struct Plan {
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    descriptors: Vec<RawFd>,
    own_session: bool,
    last_pid: Option<String>,
    errno: c_int,
}

/// Starts `program` as a child of the calling thread, with `descriptors` as its 0, 1, 2 and so on and no others.
pub(crate) fn spawn(
    program: &Path,
    arguments: &[OsString],
    descriptors: &[BorrowedFd],
    place: Place,
) -> io::Result<Pid> {
    let arguments = [program.as_os_str()].into_iter().chain(arguments.iter().map(OsString::as_os_str));
    let arguments: Vec<CString> =
        arguments.map(|argument| CString::new(argument.as_bytes())).collect::<Result<_, _>>()?;
    let environment: Vec<CString> = env::vars_os()
        .filter(|(name, _)| name != "LD_PRELOAD" && !name.as_bytes().starts_with(b"CRIU_"))
        .map(|(name, value)| CString::new([&*name, &*value].join(OsStr::new("=")).as_bytes()))
        .collect::<Result<_, _>>()?;
    let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
    let mut plan = Plan {
        arguments: pointers(&arguments),
        environment: pointers(&environment),
        descriptors: descriptors.iter().map(AsRawFd::as_raw_fd).collect(),
        own_session: !matches!(place, Place::CallersGroup),
        last_pid: None,
        errno: 0,
    };
    let (host, kinds, mut flags): (_, &[&str], _) = match place {
        Place::CallersGroup | Place::OwnSession => (None, &[], libc::CLONE_VM),
        Place::Beside(pid) => (Some(pid), &KINDS, libc::CLONE_VM),
        // A child gets new clocks only with memory of its own.
        Place::BesideWithClocks(pid, _) => (Some(pid), &KINDS, 0),
        Place::Init { last_pid, network } => {
            plan.last_pid = Some(last_pid.to_string());
            (network, &["net"], libc::CLONE_VM | libc::CLONE_NEWPID | libc::CLONE_NEWNS)
        }
    };
    let inside = host.map(|pid| Namespaces::of(pid as u32, kinds)).transpose()?.unwrap_or_default();
    let processes = File::open("/proc")?;
    let pid = inside.within(|| {
        if inside.is_apart() {
            flags |= libc::CLONE_PARENT;
            is_rootless().then(keep_capabilities).transpose()?;
            if let Place::BesideWithClocks(_, offsets) = place {
                namespace::unshare(UnshareFlags::NEWTIME)?;
                let file = rustix::fs::openat(
                    &processes,
                    "self/timens_offsets",
                    OFlags::WRONLY | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                rustix::io::write(file, offsets.as_bytes())?;
            }
        }
        start(&mut plan, flags)
    })?;
    if plan.errno != 0 {
        wait(pid)?;
        return Err(io::Error::from_raw_os_error(plan.errno));
    }
    Ok(pid)
}

/// Has the programs that the caller executes keep its capabilities, which only root's do by themselves.
///
/// With `CAP_SETUID`, CRIU would try to become user 0, whom the namespace does not have.
fn keep_capabilities() -> io::Result<()> {
    let held = rustix::thread::capabilities(None)?;
    let kept = held.permitted - CapabilitySet::SETUID;
    rustix::thread::set_capabilities(None, CapabilitySets { inheritable: kept, ..held })?;
    let mut each = (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|it| kept.contains(*it));
    Ok(each.try_for_each(|capability| rustix::thread::configure_capability_in_ambient_set(capability, true))?)
}

fn start(plan: &mut Plan, flags: c_int) -> io::Result<Pid> {
    let mut stack = vec![0u128; 16 << 10];
    let (top, flags) = (stack.as_mut_ptr_range().end, flags | libc::CLONE_VFORK | libc::SIGCHLD);
    // SAFETY: CLONE_VFORK suspends this thread until the child has executed or exited, so the stack and the plan
    // outlive its use of them. Signals stay blocked until it has dropped the handlers, which must not run in it.
    without_signals(|| checked(unsafe { libc::clone(child, top.cast(), flags, (&raw mut *plan).cast()) }))
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `start` passes its plan and is suspended while this runs.
    let plan = unsafe { &mut *plan.cast::<Plan>() };
    plan.errno = execute(plan).err().and_then(|error| error.raw_os_error()).unwrap_or(libc::EINVAL);
    127
}

/// Runs in the child, and returns only on failure.
fn execute(plan: &mut Plan) -> io::Result<()> {
    // SAFETY: plain system calls on the child's own descriptors, signals and namespaces. Every pointer is to a
    // constant, a local or the plan, whose strings and lists are terminated.
    unsafe {
        if plan.own_session {
            checked(libc::setsid())?;
        }
        if let Some(last_pid) = &plan.last_pid {
            // As a slave, the namespace receives later mounts and passes its own /proc to nobody.
            checked(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), libc::MS_REC | libc::MS_SLAVE, ptr::null()))?;
            let flags = libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
            checked(libc::mount(c"proc".as_ptr(), c"/proc".as_ptr(), c"proc".as_ptr(), flags, ptr::null()))?;
            checked(libc::chdir(c"/".as_ptr()))?;
            // This fails only for a number above the limit, and then the low numbers are likely to be free.
            let setting = libc::open(c"/proc/sys/kernel/ns_last_pid".as_ptr(), libc::O_WRONLY);
            libc::write(setting, last_pid.as_ptr().cast(), last_pid.len());
        }
        let count = plan.descriptors.len() as c_int;
        for descriptor in &mut plan.descriptors {
            *descriptor = checked(libc::fcntl(*descriptor, libc::F_DUPFD, count))?;
        }
        for (target, &source) in (0..).zip(&plan.descriptors) {
            checked(libc::dup2(source, target))?;
        }
        if libc::syscall(libc::SYS_close_range, count, u32::MAX, 0) != 0 {
            for descriptor in count..libc::getdtablesize() {
                libc::close(descriptor);
            }
        }
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, if IGNORED.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
        checked(libc::execve(plan.arguments[0], plan.arguments.as_ptr(), plan.environment.as_ptr())).map(drop)
    }
}

/// Waits for a child to end.
pub(crate) fn wait(pid: Pid) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = reap(pid, 0)? {
            return Ok(status);
        }
    }
}

/// One `waitpid`; `None` if the child has not ended or a signal interrupted the call.
pub(crate) fn reap(pid: Pid, flags: c_int) -> io::Result<Option<ExitStatus>> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    match checked(unsafe { libc::waitpid(pid, &mut status, flags | libc::__WALL) }) {
        Ok(found) => Ok((found != 0).then(|| ExitStatus::from_raw(status))),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(None),
        Err(error) => Err(error),
    }
}

/// Sends a signal to a process, or with a negative number to a process group.
pub(crate) fn kill(target: Pid, signal: c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    checked(unsafe { libc::kill(target, signal) }).map(drop)
}

/// The caller's session, which is 0 if it began outside the pid namespace. rustix's type for pids cannot hold that.
pub(crate) fn session() -> Pid {
    crate::proc::stat(std::process::id() as Pid).map_or(0, |stat| stat.session)
}

/// The caller's process group, which can be 0 too.
pub(crate) fn group() -> Pid {
    crate::proc::stat(std::process::id() as Pid).map_or(0, |stat| stat.pgrp)
}
