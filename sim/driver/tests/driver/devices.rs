//! Several devices: which are visible, moving between them, and multicast.

use crate::harness::*;

fn uuid(number: u8) -> [u8; 16] {
    let mut uuid = *b"gpunap-sim-gpu-0";
    uuid[15] += number;
    uuid
}

fn visible() -> Vec<u8> {
    let number = |ordinal| {
        let mut uuid = [0u8; 16];
        ok!(cuDeviceGetUuid_v2(uuid.as_mut_ptr(), ordinal));
        uuid[15] - b'0'
    };
    (0..get!(cuDeviceGetCount())).map(number).collect()
}

fn show(list: &str) {
    // SAFETY: no other thread of this process reads the environment.
    unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", list) };
}

#[test]
fn a_process_sees_the_devices_that_it_names_and_a_restore_moves_them() {
    isolated(&[("DEVICES", "4")], || {
        show("");
        assert_eq!(cu!(cuInit(0)), 100);
        show("1,1");
        assert_eq!(cu!(cuInit(0)), 101);
        show("2,GPU-6770756e-6170-2d73-696d-2d6770752d30,9,1");
        start();
        let (pid, address) = (std::process::id(), get!(cuMemAlloc_v2(2 * MIB)));
        let used = || (0..4).map(|device| gpunap_simctl::used_bytes(&dir(), device).unwrap()).collect::<Vec<_>>();
        write(address, b"moves");
        assert_eq!((visible(), used()), (vec![2, 0], vec![0, 0, CONTEXT + 2 * MIB, 0]));
        ok!(cuCheckpointProcessLock(pid, 0));
        ok!(cuCheckpointProcessCheckpoint(pid, 0));
        let restore = |pairs: &[(u8, u8)]| {
            let pairs: Vec<_> = pairs.iter().map(|&(old, new)| [uuid(old), uuid(new)]).collect();
            cu!(cuCheckpointProcessRestore(pid, [pairs.as_ptr() as usize, pairs.len(), 0, 0, 0, 0, 0, 0].as_ptr()))
        };
        assert_eq!(restore(&[(2, 3), (0, 0)]), INVALID_VALUE);
        assert_eq!(restore(&[(2, 3), (0, 0), (1, 1), (3, 3)]), INVALID_VALUE);
        assert_eq!(restore(&[(2, 3), (0, 0), (1, 1), (3, 2)]), 0);
        ok!(cuCheckpointProcessUnlock(pid, 0));
        assert_eq!((visible(), used()), (vec![3, 0], vec![0, 0, 0, CONTEXT + 2 * MIB]));
        assert_eq!((read(address, 5), gpunap_simctl::restores(pid).unwrap()), (b"moves".to_vec(), 1));
    });
}

#[test]
fn a_multicast_write_arrives_in_the_memory_that_was_bound() {
    on_gpu(&[("DEVICES", "2")], || {
        let (pid, size) = (std::process::id(), 2 * MIB);
        let object = get!(cuMulticastCreate([2, size, 1, 0].as_ptr()));
        (0..2).for_each(|device| ok!(cuMulticastAddDevice(object, device)));
        let addresses = [0u32, 1].map(|device| {
            let memory = get!(cuMemCreate(2 * size, [1, 1, 1, device, 0, 0, 0, 0].as_ptr(), 0));
            ok!(cuMulticastBindMem(object, 0, memory, size, size, 0));
            map(memory, 2 * size) + size
        });
        let all = map(object, size);
        write(all + 8, b"both");
        assert_eq!(addresses.map(|address| read(address + 8, 4)), [b"both"; 2]);
        ok!(cuCheckpointProcessLock(pid, 0));
        assert_eq!(cu!(cuCheckpointProcessCheckpoint(pid, 0)), NOT_SUPPORTED);
        ok!(cuCheckpointProcessUnlock(pid, 0));
        ok!(cuMulticastUnbind(object, 1, 0, size));
        assert_eq!(cu!(cuMemcpyDtoH_v2([0u8; 4].as_mut_ptr(), all, 4)), INVALID_VALUE);
        assert_eq!(cu!(cuMemsetD8_v2(all + 8, 0, 4)), ILLEGAL_ADDRESS);
    });
}

#[test]
fn the_granule_can_be_chosen() {
    on_gpu(&[("GRANULE", "65536")], || {
        let address = map(create(1 << 16, false), 1 << 16);
        write(address, b"small");
        assert_eq!((read(address, 5), used()), (b"small".to_vec(), CONTEXT + (1 << 16)));
    });
}
