//! Keeps a scheduler's warning from the program, so that the supervisor can save it unharmed.
//!
//! A warning that goes to a whole process group or cgroup would end the program, or have it shut down. Ignoring the
//! signal is no cure: programs install handlers, and end their own workers with `TERM`. So for the signals of
//! `gpunap run --on-signal` a handler of ours stands before the program's, which `sigaction` and `signal` conceal. It
//! drops the signal if the supervisor has got one too, which that shows by binding a socket, and passes it on otherwise.
//!
//! Without `GPUNAP_WARNING` both functions pass through. All but [`start`] is async-signal-safe.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, sighandler_t, siginfo_t};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

/// How much later than this process the supervisor may hear a warning.
const PATIENCE: Duration = Duration::from_secs(1);
const SIGNALS: usize = 32;

/// The variable's two parts: a bit for each signal, and the supervisor's socket.
static SETTING: OnceLock<(u32, SocketAddrUnix)> = OnceLock::new();
/// The program's handlers and their flags. The default action needs no entry, so a `vfork` child may choose it.
static HANDLERS: [(AtomicUsize, AtomicI32); SIGNALS] = [const { (AtomicUsize::new(0), AtomicI32::new(0)) }; SIGNALS];
static NEXT_SIGACTION: Next = Next(c"sigaction", AtomicUsize::new(0));
static NEXT_SIGNAL: Next = Next(c"signal", AtomicUsize::new(0));

type Action = libc::sigaction;
type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A function that ours hides.
struct Next(&'static CStr, AtomicUsize);

impl Next {
    fn address(&self) -> usize {
        if self.1.load(SeqCst) == 0 {
            // SAFETY: the name is a C string.
            self.1.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) } as usize, SeqCst);
        }
        self.1.load(SeqCst)
    }
}

// SAFETY: the loader calls the functions in this section once, before the program's own code.
#[unsafe(link_section = ".init_array")]
#[used]
static START: extern "C" fn() = start;

extern "C" fn start() {
    // A signal handler may be the first to call these, and must not enter the loader.
    let _ = (NEXT_SIGACTION.address(), NEXT_SIGNAL.address());
    let parse = |text: String| {
        let (signals, name) = text.split_once(':')?;
        Some((signals.parse().ok()?, SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?))
    };
    let Some(setting) = std::env::var("GPUNAP_WARNING").ok().and_then(parse) else { return };
    let _ = SETTING.set(setting);
    for number in (1..SIGNALS as c_int).filter(|&number| is_warning(number)) {
        // SAFETY: zeros are a valid action, and the signal keeps the one that it has.
        unsafe {
            let mut present = mem::zeroed();
            if sigaction(number, ptr::null(), &mut present) == 0 {
                sigaction(number, &present, ptr::null_mut());
            }
        }
    }
}

fn is_warning(number: c_int) -> bool {
    SETTING.get().is_some_and(|(signals, _)| signals.checked_shr(number as u32).is_some_and(|bits| bits & 1 != 0))
}

/// # Safety
/// As for libc's.
unsafe fn next_sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    type Function = unsafe extern "C" fn(c_int, *const Action, *mut Action) -> c_int;
    // SAFETY: libc has the function, with this signature.
    unsafe { mem::transmute::<usize, Function>(NEXT_SIGACTION.address())(number, new, old) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    if !is_warning(number) {
        // SAFETY: the caller's own arguments.
        return unsafe { next_sigaction(number, new, old) };
    }
    let (handler, flags) = &HANDLERS[number as usize];
    let before = (handler.load(SeqCst), flags.load(SeqCst));
    let (for_default, for_handler) = (before_default as Handler as usize, before_handler as Handler as usize);
    let shielded = |action: &Action| match action.sa_sigaction {
        // These do no harm.
        SIG_IGN => *action,
        SIG_DFL if number == libc::SIGURG => *action,
        // The program has learnt of ours in some other way, and puts it back.
        ours if ours == for_default || ours == for_handler => *action,
        SIG_DFL => Action { sa_sigaction: for_default, sa_flags: SA_SIGINFO | SA_RESTART, ..*action },
        own => {
            handler.store(own, SeqCst);
            flags.store(action.sa_flags, SeqCst);
            Action { sa_sigaction: for_handler, sa_flags: action.sa_flags & !SA_RESETHAND | SA_SIGINFO, ..*action }
        }
    };
    // SAFETY: each of the caller's pointers is null or leads to an action.
    unsafe {
        let new = new.as_ref().map(shielded);
        let result = next_sigaction(number, new.as_ref().map_or(ptr::null(), ptr::from_ref), old);
        match old.as_mut().filter(|_| result == 0) {
            Some(old) if old.sa_sigaction == for_default => (old.sa_sigaction, old.sa_flags) = (SIG_DFL, 0),
            Some(old) if old.sa_sigaction == for_handler => (old.sa_sigaction, old.sa_flags) = before,
            _ => {}
        }
        result
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    type Function = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;
    // SAFETY: libc has the function, with this signature. Zeros are a valid action.
    unsafe {
        if !is_warning(number) || handler == SIG_ERR {
            return mem::transmute::<usize, Function>(NEXT_SIGNAL.address())(number, handler);
        }
        let (new, mut old) = (Action { sa_sigaction: handler, sa_flags: SA_RESTART, ..mem::zeroed() }, mem::zeroed());
        if sigaction(number, &new, &mut old) == 0 { old.sa_sigaction } else { SIG_ERR }
    }
}

unsafe extern "C" fn before_default(number: c_int, details: *mut siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes valid details, and zeros are the default action.
    unsafe {
        if !is_for_supervisor(&*details) {
            next_sigaction(number, &mem::zeroed(), ptr::null_mut());
            // It is blocked until this handler returns.
            libc::raise(number);
        }
    }
}

unsafe extern "C" fn before_handler(number: c_int, details: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid details. The program's handler was stored before this one was installed, and on
    // x86-64 one that takes a single argument may be given three.
    unsafe {
        let Some((handler, flags)) = HANDLERS.get(number as usize).filter(|_| !is_for_supervisor(&*details)) else {
            return;
        };
        if flags.load(SeqCst) & SA_RESETHAND != 0 {
            signal(number, SIG_DFL);
        }
        mem::transmute::<usize, Handler>(handler.load(SeqCst))(number, details, context);
    }
}

/// Whether a signal may have gone to many processes, and the supervisor has got one too.
fn is_for_supervisor(details: &siginfo_t) -> bool {
    let may_be_for_all = match details.si_code {
        // SAFETY: these codes come with a sender, which is 0 outside this pid namespace. The calls take nothing.
        libc::SI_USER | libc::SI_QUEUE => unsafe {
            details.si_pid() == 0 || ![libc::getpid(), libc::getppid()].contains(&details.si_pid())
        },
        // A terminal's.
        libc::SI_KERNEL => [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT].contains(&details.si_signo),
        _ => false,
    };
    let deadline = Instant::now() + PATIENCE;
    while may_be_for_all && Instant::now() < deadline {
        if is_supervisor_warned() {
            return true;
        }
        // Through rustix, which leaves `errno` alone.
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 5_000_000 });
    }
    may_be_for_all && is_supervisor_warned()
}

/// The socket is never connected, so a snapshot may catch it open.
fn is_supervisor_warned() -> bool {
    let Some((_, address)) = SETTING.get() else { return false };
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let sent = socket.and_then(|socket| net::sendto(socket, &[], SendFlags::DONTWAIT, address));
    matches!(sent, Ok(_) | Err(Errno::AGAIN))
}
