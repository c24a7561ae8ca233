//! Lock, checkpoint, restore and unlock.

use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;

use crate::harness::*;
use crate::kernels::{function, launch};
use crate::sharing::{close, export};

fn state(pid: u32) -> u32 {
    let mut state = 9;
    ok!(cuCheckpointProcessGetState(pid, &raw mut state));
    state
}

fn suspend(pid: u32) {
    ok!(cuCheckpointProcessLock(pid, 0));
    ok!(cuCheckpointProcessCheckpoint(pid, 0));
}

fn resume(pid: u32) {
    ok!(cuCheckpointProcessRestore(pid, 0));
    ok!(cuCheckpointProcessUnlock(pid, 0));
}

#[test]
fn a_cycle_drains_blocks_calls_frees_the_device_and_keeps_the_data() {
    on_gpu(&[], || {
        let (pid, (word, host), handle) = (std::process::id(), pinned_word(), create(2 * MIB, true));
        let (plain, mapped) = (get!(cuMemAlloc_v2(4 * MIB)), map(handle, 2 * MIB));
        let reserved = get!(cuMemAddressReserve(2 * MIB, 0, 0, 0));
        close(export(handle));
        write(plain, b"plain");
        write(mapped, b"mapped");
        ok!(cuMemsetD32Async(host, 1, 1, 0));
        for name in ["Checkpoint", "Restore", "Unlock"] {
            assert_eq!(call(&format!("cuCheckpointProcess{name}"), &[pid.into()]), ILLEGAL_STATE);
        }
        ok!(cuCheckpointProcessLock(pid, 0));
        assert_eq!((state(pid), word.load(SeqCst), cu!(cuCheckpointProcessLock(pid, 0))), (1, 1, ILLEGAL_STATE));
        let caller = std::thread::spawn(|| get!(cuDeviceGetCount()));
        ok!(cuCheckpointProcessCheckpoint(pid, 0));
        assert_eq!((state(pid), used(), users()), (2, 0, vec![]));
        assert_eq!(cu!(cuCheckpointProcessUnlock(pid, 0)), ILLEGAL_STATE);
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| std::fs::read_link(fd.unwrap().path()));
        assert_eq!(open.filter(|path| path.starts_with(dir())).count(), 0);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains(dir().to_str().unwrap()));
        ok!(cuCheckpointProcessRestore(pid, 0));
        std::thread::sleep(MOMENT);
        assert_eq!((state(pid), used(), caller.is_finished()), (1, CONTEXT + 6 * MIB, false));
        ok!(cuCheckpointProcessUnlock(pid, 0));
        assert_eq!((state(pid), caller.join().unwrap()), (0, 1));
        assert_eq!([read(plain, 5), read(mapped, 6)].concat(), b"plainmapped");
        map_at(reserved, get!(cuMemImportFromShareableHandle(export(handle), 1)), 2 * MIB);
        assert_eq!(read(reserved, 6), b"mapped");
    });
}

#[test]
fn lock_gives_up_on_work_that_does_not_end() {
    on_gpu(&[], || {
        let (pid, (word, flag), spin) = (std::process::id(), pinned_word(), function(c"spin"));
        let timeout = [20u64, 0, 0, 0, 0, 0, 0, 0];
        for kernel in [false, true] {
            word.store(0, SeqCst);
            assert_eq!(if kernel { launch(spin, 0, flag, 0) } else { cu!(cuStreamWaitValue32_v2(0, flag, 1, 1)) }, 0);
            assert_eq!((cu!(cuCheckpointProcessLock(pid, timeout.as_ptr())), state(pid)), (NOT_READY, 0));
            get!(cuMemAlloc_v2(1));
            word.store(1, SeqCst);
            suspend(pid);
            resume(pid);
        }
    });
}

#[test]
fn managed_and_imported_memory_block_a_checkpoint() {
    on_gpu(&[], || {
        let pid = std::process::id();
        let refused = || {
            ok!(cuCheckpointProcessLock(pid, 0));
            assert_eq!((cu!(cuCheckpointProcessCheckpoint(pid, 0)), state(pid)), (NOT_SUPPORTED, 1));
            ok!(cuCheckpointProcessUnlock(pid, 0));
        };
        let managed = get!(cuMemAllocManaged(100, 1));
        refused();
        ok!(cuMemFree_v2(managed));
        let imported = get!(cuMemImportFromShareableHandle(export(create(2 * MIB, true)), 1));
        refused();
        ok!(cuMemRelease(imported));
        suspend(pid);
    });
}

#[test]
fn another_process_is_cycled_and_a_restore_without_room_is_final() {
    isolated(&[("MEMORY", "33554432")], || {
        let mut bystander = fork(|line| line.send(0));
        let mut job = fork(|line| {
            start();
            let address = get!(cuMemAlloc_v2(16 * MIB));
            write(address, b"kept");
            line.send(0);
            line.receive();
            line.send((read(address, 4) == b"kept").into());
        });
        assert_eq!(job.line.receive() + bystander.line.receive(), 0);
        ok!(cuInit(0));
        assert_eq!(cu!(cuCheckpointProcessLock(bystander.pid, 0)), NOT_INITIALIZED);
        let mut thread = 0u32;
        ok!(cuCheckpointProcessGetRestoreThreadId(job.pid, &raw mut thread));
        suspend(job.pid);
        assert_eq!((thread == job.pid, state(thread), used()), (false, 2, 0));
        job.line.send(0);
        resume(job.pid);
        assert_eq!((job.line.receive(), users()), (1, vec![job.pid]));

        suspend(job.pid);
        let filler = create(16 * MIB, false);
        assert_eq!((cu!(cuCheckpointProcessRestore(job.pid, 0)), state(job.pid), used()), (OUT_OF_MEMORY, 3, 16 * MIB));
        ok!(cuMemRelease(filler));
        assert_eq!(cu!(cuCheckpointProcessRestore(job.pid, 0)), ILLEGAL_STATE);
    });
}

#[test]
fn threads_keep_working_across_many_cycles() {
    on_gpu(&[], || {
        let work = |seed: u8| {
            start();
            for round in 0..200u8 {
                let address = get!(cuMemAlloc_v2(5000));
                ok!(cuMemsetD8Async_ptsz(address, seed ^ round, 5000, 0));
                assert_eq!(read(address, 5000), [seed ^ round; 5000]);
                ok!(cuMemFree_v2(address));
            }
        };
        let workers = [1, 2, 3].map(|seed| std::thread::spawn(move || work(seed)));
        while !workers.iter().all(|worker| worker.is_finished()) {
            suspend(std::process::id());
            assert_eq!(used(), 0);
            resume(std::process::id());
            std::thread::sleep(MOMENT / 500);
        }
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        assert_eq!(used(), CONTEXT);
    });
}

#[test]
#[ignore = "needs criu on PATH, and root"]
fn criu_dumps_and_restores_a_checkpointed_process() {
    isolated(&[], || {
        let (ready, go, result) = (dir().join("ready"), dir().join("go"), dir().join("result"));
        let await_file = |path: &std::path::Path| {
            while !path.exists() {
                std::thread::sleep(MOMENT / 10);
            }
        };
        let job = fork(|_| {
            // SAFETY: this child uses none of the descriptors again, which lead out of what CRIU dumps.
            unsafe {
                libc::setsid();
                libc::alarm(100);
                libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
            }
            start();
            let handle = create(2 * MIB, true);
            let address = map(handle, 2 * MIB);
            close(export(handle));
            write(address, b"from the image");
            std::fs::create_dir(&ready).unwrap();
            await_file(&go);
            std::fs::write(ready.join("data"), read(address, 14)).unwrap();
            std::fs::rename(ready.join("data"), &result).unwrap();
            loop {
                std::thread::park();
            }
        });
        await_file(&ready);
        ok!(cuInit(0));
        suspend(job.pid);
        let criu = |arguments: &[&str]| {
            let mut command = Command::new("criu");
            let status = command.args(arguments).args(["-o", "log", "-D"]).arg(dir()).stdin(Stdio::null()).status();
            assert!(status.unwrap().success(), "{}", std::fs::read_to_string(dir().join("log")).unwrap());
        };
        criu(&["dump", "-t", &job.pid.to_string()]);
        // SAFETY: this reaps our child, which CRIU has killed; the restored process becomes our child in its place.
        unsafe { libc::waitpid(job.pid as i32, std::ptr::null_mut(), 0) };
        criu(&["restore", "--restore-detached", "--restore-sibling"]);
        resume(job.pid);
        std::fs::create_dir(&go).unwrap();
        await_file(&result);
        assert_eq!((std::fs::read(&result).unwrap(), users()), (b"from the image".to_vec(), vec![job.pid]));
    });
}
