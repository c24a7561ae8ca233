//! Loads the library, calls it, and isolates tests from each other.

use std::ffi::{CString, c_void};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub const MIB: u64 = 1 << 20;
/// What a context takes of its device.
pub const CONTEXT: u64 = 4 * MIB;
/// How long a thread is given to show that it does not block.
pub const MOMENT: Duration = Duration::from_millis(100);

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
pub const INVALID_CONTEXT: i32 = 201;
pub const INVALID_HANDLE: i32 = 400;
pub const ILLEGAL_STATE: i32 = 401;
pub const NOT_FOUND: i32 = 500;
pub const NOT_READY: i32 = 600;
pub const ILLEGAL_ADDRESS: i32 = 700;
pub const NOT_SUPPORTED: i32 = 801;

/// Calls an entry point and returns its code.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        $crate::harness::call(stringify!($name), &[$($argument as u64),*])
    };
}

/// Calls an entry point that must succeed.
macro_rules! ok {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(cu!($name($($argument),*)), 0, stringify!($name))
    };
}

/// Calls an entry point that must succeed, and returns what it wrote through its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut out = 0u64;
        ok!($name(&raw mut out $(, $argument)*));
        out
    }};
}

pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcuda_sim.so")
}

pub fn symbol(name: &str) -> *mut c_void {
    let (path, name) = (CString::new(library().to_str().unwrap()).unwrap(), CString::new(name).unwrap());
    // SAFETY: both arguments are C strings.
    let address = unsafe { libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!address.is_null(), "{name:?} is not in {path:?}");
    address
}

pub fn call(name: &str, arguments: &[u64]) -> i32 {
    type Entry = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> i32;
    // SAFETY: on x86-64 each integer or pointer argument takes one slot, and the callee ignores spare ones.
    let entry = unsafe { std::mem::transmute::<*mut c_void, Entry>(symbol(name)) };
    let a = |index: usize| arguments.get(index).copied().unwrap_or(0);
    entry(a(0), a(1), a(2), a(3), a(4), a(5), a(6), a(7), a(8), a(9), a(10))
}

/// Runs the calling test again in a new process with these `GPUNAP_SIM_*` settings, and there runs `test`.
pub fn isolated(settings: &[(&str, &str)], test: impl FnOnce()) {
    if std::env::var_os("SIM_TEST_INSIDE").is_some() {
        // SAFETY: `alarm` has no preconditions. It ends a test that hangs.
        unsafe { libc::alarm(120) };
        return test();
    }
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
    command.env("SIM_TEST_INSIDE", "1").env("GPUNAP_SIM_DIR", dir.path());
    let output =
        command.envs(settings.iter().map(|(name, value)| (format!("GPUNAP_SIM_{name}"), value))).output().unwrap();
    let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// Like [`isolated`], with the primary context of device 0 current.
pub fn on_gpu(settings: &[(&str, &str)], test: impl FnOnce()) {
    isolated(settings, || {
        start();
        test();
    });
}

pub fn start() -> u64 {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(0));
    ok!(cuCtxSetCurrent(context));
    context
}

pub fn dir() -> PathBuf {
    std::env::var_os("GPUNAP_SIM_DIR").unwrap().into()
}

pub fn used() -> u64 {
    gpunap_simctl::used_bytes(&dir(), 0).unwrap()
}

pub fn users() -> Vec<u32> {
    gpunap_simctl::users(&dir()).unwrap().iter().map(|user| user.pid).collect()
}

pub fn read(address: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    ok!(cuMemcpyDtoH_v2(bytes.as_mut_ptr(), address, len));
    bytes
}

pub fn write(address: u64, bytes: &[u8]) {
    ok!(cuMemcpyHtoD_v2(address, bytes.as_ptr(), bytes.len()));
}

/// A zeroed word of pinned host memory, and its address.
pub fn pinned_word() -> (&'static AtomicU32, u64) {
    let address = get!(cuMemHostAlloc(4, 2));
    // SAFETY: the memory is never freed, and is aligned to a page.
    (unsafe { AtomicU32::from_ptr(address as _) }, address)
}

pub fn create(len: u64, exportable: bool) -> u64 {
    get!(cuMemCreate(len, [1, u32::from(exportable), 1, 0, 0, 0, 0, 0].as_ptr(), 0))
}

pub fn set_access(address: u64, len: u64, flags: u32) {
    ok!(cuMemSetAccess(address, len, [1, 0, flags].as_ptr(), 1));
}

pub fn map_at(address: u64, handle: u64, len: u64) {
    ok!(cuMemMap(address, len, 0, handle, 0));
    set_access(address, len, 3);
}

pub fn map(handle: u64, len: u64) -> u64 {
    let address = get!(cuMemAddressReserve(len, 0, 0, 0));
    map_at(address, handle, len);
    address
}

/// One end of a line to another process.
pub struct Line(pub UnixStream);

impl Line {
    pub fn send(&mut self, value: u64) {
        self.0.write_all(&value.to_le_bytes()).unwrap();
    }

    pub fn receive(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes).expect("the other process failed");
        u64::from_le_bytes(bytes)
    }
}

/// A forked process. It lives on after its body, until dropping this kills it.
pub struct Peer {
    pub pid: u32,
    pub line: Line,
}

pub fn fork(body: impl FnOnce(&mut Line)) -> Peer {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the only other threads are idle, and the child never returns from here.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        drop(ours);
        let mut line = Line(theirs);
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&mut line))).is_ok() {
            let _ = line.0.read(&mut [0]);
        }
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) };
    }
    assert!(pid > 0);
    Peer { pid: pid as u32, line: Line(ours) }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: the pid is that of our child, which nobody has waited for.
        unsafe {
            libc::kill(self.pid as i32, libc::SIGKILL);
            libc::waitpid(self.pid as i32, std::ptr::null_mut(), 0);
        }
    }
}
