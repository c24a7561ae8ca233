//! One device, several processes.

use crate::harness::*;

#[test]
fn capacity_is_shared_and_comes_back_after_a_kill() {
    isolated(&[("MEMORY", "33554432")], || {
        let mut peer = fork(|line| {
            start();
            get!(cuMemAlloc_v2(16 * MIB));
            export(create(4 * MIB, true));
            line.send(0);
        });
        peer.line.receive();
        start();
        assert_eq!(get!(cuMemGetInfo_v2(0)), 4 * MIB);
        assert_eq!(cu!(cuMemAlloc_v2([0u64].as_mut_ptr(), 6 * MIB)), OUT_OF_MEMORY);
        assert!(users().len() == 2 && users().contains(&peer.pid));
        drop(peer);
        get!(cuMemAlloc_v2(28 * MIB));
        assert_eq!(users(), [std::process::id()]);
    });
}

#[test]
fn a_forked_child_has_no_cuda_and_keeps_nothing_alive() {
    on_gpu(&[], || {
        let handle = create(2 * MIB, true);
        close(export(handle));
        let mut child = fork(|line| line.send((cu!(cuInit(0)) * 10 + cu!(cuCtxSynchronize())) as u64));
        assert_eq!(child.line.receive(), NOT_INITIALIZED as u64 * 11);
        assert!(gpunap_simctl::state(child.pid).is_err());
        ok!(cuMemRelease(handle));
        assert_eq!(used(), CONTEXT);
    });
}

#[test]
fn an_orphan_does_not_keep_its_parent_on_the_device() {
    isolated(&[], || {
        let mut parent = fork(|line| {
            start();
            get!(cuMemAlloc_v2(8 * MIB));
            std::mem::forget(fork(|_| {
                line.send(0);
                line.receive();
                line.send(used());
            }));
        });
        parent.line.receive();
        let mut orphan = Line(parent.line.0.try_clone().unwrap());
        drop(parent);
        orphan.send(0);
        assert_eq!(orphan.receive(), 0);
    });
}

pub fn export(handle: u64) -> u64 {
    get!(cuMemExportToShareableHandle(handle, 1, 0))
}

pub fn close(descriptor: u64) {
    // SAFETY: the test owns the descriptor.
    assert_eq!(unsafe { libc::close(descriptor as i32) }, 0);
}

#[test]
fn a_descriptor_alone_keeps_memory_alive() {
    on_gpu(&[], || {
        let private = create(2 * MIB, false);
        assert_eq!(cu!(cuMemExportToShareableHandle([0].as_mut_ptr(), private, 1, 0)), INVALID_VALUE);
        ok!(cuMemRelease(private));

        let handle = create(4 * MIB, true);
        let address = map(handle, 4 * MIB);
        write(address, b"before");
        let descriptor = export(handle);
        write(address + 6, b" after");
        ok!(cuMemUnmap(address, 4 * MIB));
        ok!(cuMemRelease(handle));
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!((used(), users()), (4 * MIB, vec![]));

        start();
        let imported = get!(cuMemImportFromShareableHandle(descriptor, 1));
        close(descriptor);
        assert_eq!(cu!(cuMemExportToShareableHandle([0].as_mut_ptr(), imported, 1, 0)), INVALID_VALUE);
        map_at(address, imported, 4 * MIB);
        assert_eq!((read(address, 12), used()), (b"before after".to_vec(), CONTEXT + 4 * MIB));
        assert_eq!(cu!(cuIpcGetMemHandle([0u64; 8].as_mut_ptr(), address)), INVALID_VALUE);
        ok!(cuMemUnmap(address, 4 * MIB));
        ok!(cuMemRelease(imported));
        assert_eq!(used(), CONTEXT);
        assert_eq!(cu!(cuMemImportFromShareableHandle([0u64].as_mut_ptr(), 2, 1)), INVALID_VALUE);
    });
}

fn open_ipc(handle: [u64; 8]) -> (i32, u64) {
    type Open = extern "C" fn(*mut u64, Handle, u32) -> i32;
    #[repr(C)]
    struct Handle([u64; 8]);
    // SAFETY: this is the entry point's signature.
    let open = unsafe { std::mem::transmute::<*mut std::ffi::c_void, Open>(symbol("cuIpcOpenMemHandle_v2")) };
    let mut address = 0;
    (open(&raw mut address, Handle(handle), 1), address)
}

#[test]
fn ipc_shares_memory_and_blocks_the_importers_checkpoint() {
    isolated(&[], || {
        let mut owner = fork(|line| {
            start();
            let (address, mut handle) = (get!(cuMemAlloc_v2(1000)), [0u64; 8]);
            write(address, b"ping");
            ok!(cuIpcGetMemHandle(handle.as_mut_ptr(), address));
            assert_eq!(open_ipc(handle).0, INVALID_CONTEXT);
            handle.into_iter().for_each(|word| line.send(word));
            line.receive();
            assert_eq!(read(address, 4), b"pong");
            ok!(cuMemFree_v2(address));
            line.send(0);
        });
        start();
        let handle = [0; 8].map(|_| owner.line.receive());
        let (code, address) = open_ipc(handle);
        assert_eq!((code, read(address, 4), open_ipc(handle)), (0, b"ping".to_vec(), (0, address)));
        ok!(cuIpcCloseMemHandle(address));
        write(address, b"pong");
        let pid = std::process::id();
        ok!(cuCheckpointProcessLock(pid, 0));
        assert_eq!(cu!(cuCheckpointProcessCheckpoint(pid, 0)), NOT_SUPPORTED);
        ok!(cuCheckpointProcessUnlock(pid, 0));
        ok!(cuIpcCloseMemHandle(address));
        owner.line.send(0);
        owner.line.receive();
        assert_eq!((open_ipc(handle).0, used()), (INVALID_VALUE, 2 * CONTEXT));
    });
}

#[test]
fn exclusive_mode_admits_one_process() {
    isolated(&[("EXCLUSIVE", "1")], || {
        let mut peer = fork(|line| line.send(start()));
        peer.line.receive();
        ok!(cuInit(0));
        assert_eq!(get!(cuDeviceGetAttribute(20, 0)), 3);
        assert_eq!(cu!(cuDevicePrimaryCtxRetain([0u64].as_mut_ptr(), 0)), 46);
        drop(peer);
        start();
        get!(cuCtxCreate_v2(0, 0));
    });
}
