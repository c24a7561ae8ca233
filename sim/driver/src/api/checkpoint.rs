//! `cuCheckpointProcess*`, on this process or another simulated one.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;

use gpunap_simctl::page::Remote;

use crate::abi::{In, Out, entry_points};
use crate::checkpoint::{CHECKPOINT, LOCK, RESTORE, RESTORE_THREAD, UNLOCK, act};
use crate::devices::Moves;
use crate::error::{NOT_INITIALIZED, NOT_SUPPORTED, Result, ensure, from_code, valid};
use crate::process;
use crate::settings::settings;

/// Each call's arguments are 64 bytes, of which those without a use must be zero.
type Arguments = In<[u32; 16]>;

fn arguments(arguments: &Arguments, used_words: usize) -> Result<[u32; 16]> {
    let words = arguments.get().unwrap_or_default();
    valid(words[used_words..].iter().all(|&word| word == 0)).map(|()| words)
}

fn check_driver() -> Result {
    ensure(settings()?.version >= 12080, NOT_SUPPORTED)
}

fn open(pid: i32) -> Result<Remote> {
    check_driver()?;
    valid(pid > 0)?;
    let page = Remote::open(pid as u32).map_err(|_| NOT_INITIALIZED)?;
    ensure(page.serving.load(SeqCst), NOT_INITIALIZED).map(|()| page)
}

/// Found by name, because CRIU may have restored the process into another pid namespace.
fn restore_thread(pid: i32) -> Result<i32> {
    open(pid)?;
    let named = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim_end() == RESTORE_THREAD)
    };
    let task = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().find(named);
    task.and_then(|task| task.file_name().to_str()?.parse().ok()).ok_or(NOT_INITIALIZED)
}

fn request(pid: i32, action: u32, argument: u64) -> Result {
    check_driver()?;
    if pid as u32 == std::process::id() {
        return act(process::page()?, action, argument);
    }
    from_code(open(pid)?.request(action, argument).map_err(|_| NOT_INITIALIZED)?)
}

entry_points! {
    EXPORTS: Control;

    fn cuCheckpointProcessGetState @ 12080: (pid: i32, out: Out<u32>) {
        check_driver()?;
        let state = if pid as u32 == std::process::id() { process::page()?.state() } else { open(pid)?.state() };
        out.set(state as u32)
    }

    fn cuCheckpointProcessGetRestoreThreadId @ 12080: (pid: i32, out: Out<i32>) {
        out.set(restore_thread(pid)?)
    }

    fn cuCheckpointProcessLock @ 12080: (pid: i32, given: Arguments) {
        request(pid, LOCK, arguments(&given, 1)?[0].into())
    }

    fn cuCheckpointProcessCheckpoint @ 12080: (pid: i32, given: Arguments) {
        arguments(&given, 0)?;
        request(pid, CHECKPOINT, 0)
    }

    fn cuCheckpointProcessRestore @ 12080: (pid: i32, given: Arguments) {
        let pair = |index| given.cast::<In<[[u8; 16]; 2]>>().get()?.at(index);
        let pairs = (0..arguments(&given, 3)?[2] as usize).map(pair).collect::<Result<Vec<_>>>()?;
        request(pid, RESTORE, Moves::new(&pairs)?.0)
    }

    fn cuCheckpointProcessUnlock @ 12080: (pid: i32, given: Arguments) {
        arguments(&given, 0)?;
        request(pid, UNLOCK, 0)
    }
}
