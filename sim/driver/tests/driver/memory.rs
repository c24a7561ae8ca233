//! Allocation, address checks and virtual memory management.

use crate::harness::*;

#[test]
fn the_host_cannot_read_device_addresses() {
    on_gpu(&[], || {
        let (_reader, writer) = std::io::pipe().unwrap();
        for address in [get!(cuMemAlloc_v2(64)), map(create(2 * MIB, false), 2 * MIB)] {
            // SAFETY: the kernel checks the address.
            assert_eq!(unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address as _, 1) }, -1);
        }
    });
}

#[test]
fn fresh_memory_holds_garbage() {
    on_gpu(&[], || assert!(!read(get!(cuMemAlloc_v2(3 * MIB + 1)), 3 * MIB + 1).contains(&0)));
}

#[test]
fn fresh_memory_can_be_zero() {
    on_gpu(&[("FRESH", "zero")], || assert_eq!(read(get!(cuMemAlloc_v2(1000)), 1000), [0; 1000]));
}

#[test]
fn bad_sizes_frees_and_ranges_are_refused() {
    on_gpu(&[("MEMORY", "16777216")], || {
        let (mut start, mut len) = (0u64, 0u64);
        for (size, code) in [(0, INVALID_VALUE), (13 * MIB, OUT_OF_MEMORY), (u64::MAX, OUT_OF_MEMORY)] {
            assert_eq!(cu!(cuMemAlloc_v2(&raw mut start, size)), code);
        }
        let address = get!(cuMemAlloc_v2(2 * MIB + 5));
        assert_eq!(get!(cuMemGetInfo_v2(0)), 8 * MIB);
        ok!(cuMemGetAddressRange_v2(&raw mut start, &raw mut len, address + 77));
        assert_eq!((start, len), (address, 2 * MIB + 5));
        assert_eq!((get!(cuPointerGetAttribute(2, address)), get!(cuPointerGetAttribute(12, address))), (2, len));
        assert_eq!(cu!(cuMemsetD8_v2(address, 0, len + 1)), INVALID_VALUE);
        assert_eq!(cu!(cuMemsetD32_v2(address + 2, 0, 1)), INVALID_VALUE);
        assert_eq!(cu!(cuMemFree_v2(address + 1)), INVALID_VALUE);
        ok!(cuMemFree_v2(address));
        assert_eq!(cu!(cuMemFree_v2(address)), INVALID_VALUE);
        assert_eq!(cu!(cuMemcpy(&raw mut start, address, 8)), INVALID_VALUE);
        assert_eq!(cu!(cuMemGetAddressRange_v2(0, 0, address)), NOT_FOUND);
        get!(cuMemAlloc_v2(12 * MIB));
    });
}

#[test]
fn pitched_copies_and_fills_leave_the_padding_alone() {
    on_gpu(&[("FRESH", "zero")], || {
        let mut pitch = 0u64;
        let address = get!(cuMemAllocPitch_v2(&raw mut pitch, 6, 4, 4));
        ok!(cuMemsetD2D16_v2(address, pitch, 0x0102, 2, 4));
        let source = *b"abcdef";
        let (from, to) = ([1, 0, 1, source.as_ptr() as u64, 0, 0, 3], [2, 1, 2, 0, address, 0, pitch]);
        ok!(cuMemcpy2D_v2([&from[..], &to, &[2, 2]].concat().as_ptr()));
        let rows: Vec<_> = (0..4).map(|row| read(address + row * pitch, 5)).collect();
        assert_eq!(rows, [b"\x02\x01\x02\x01\0", b"\x02\x01bc\0", b"\x02\x01ef\0", b"\x02\x01\x02\x01\0"]);

        let mut slices = [0u8; 4];
        let from = [2, 0, 0, 0, 2, 0, address, 0, 0, pitch, 2];
        let to = [0, 0, 0, 0, 1, slices.as_mut_ptr() as u64, 0, 0, 0, 1, 2];
        ok!(cuMemcpy3D_v2([&from[..], &to, &[1, 2, 2]].concat().as_ptr()));
        assert_eq!(&slices, b"\x02be\x02");
    });
}

#[test]
fn a_copy_may_not_span_two_registrations() {
    on_gpu(&[], || {
        let (mut buffer, device) = (vec![0u8; 8192], get!(cuMemAlloc_v2(8192)));
        let host = buffer.as_mut_ptr() as u64;
        ok!(cuMemHostRegister_v2(host, 4096, 0));
        assert_eq!(cu!(cuMemHostRegister_v2(host + 4095, 4096, 0)), 712);
        ok!(cuMemHostRegister_v2(host + 4096, 4096, 0));
        assert_eq!(cu!(cuMemcpyDtoHAsync_v2(host, device, 8192, 0)), INVALID_VALUE);
        ok!(cuMemHostUnregister(host));
        ok!(cuMemHostUnregister(host + 4096));
        assert_eq!(cu!(cuMemHostUnregister(host)), 713);
        ok!(cuMemcpyDtoHAsync_v2(host, device, 8192, 0));
        assert!(!buffer.contains(&0));
    });
}

#[test]
fn mappings_need_access_and_keep_their_memory_alive() {
    on_gpu(&[], || {
        let (address, handles) = (get!(cuMemAddressReserve(6 * MIB, 0, 0, 0)), [0; 2].map(|_| create(2 * MIB, false)));
        assert_eq!(cu!(cuMemMap(address + 4096, 2 * MIB, 0, handles[0], 0)), INVALID_VALUE);
        ok!(cuMemMap(address, 2 * MIB, 0, handles[0], 0));
        assert_eq!(cu!(cuMemMap(address, 2 * MIB, 0, handles[1], 0)), INVALID_VALUE);
        ok!(cuMemMap(address + 2 * MIB, 2 * MIB, 0, handles[1], 0));
        assert_eq!(cu!(cuMemsetD8_v2(address, 1, 1)), INVALID_VALUE);
        set_access(address, 4 * MIB, 1);
        assert_eq!(cu!(cuMemsetD8_v2(address, 1, 1)), INVALID_VALUE);
        set_access(address, 4 * MIB, 3);
        for handle in handles {
            ok!(cuMemRelease(handle));
            assert_eq!(cu!(cuMemRelease(handle)), INVALID_VALUE);
        }
        write(address + 2 * MIB - 3, b"across");
        assert_eq!(read(address + 2 * MIB - 3, 6), b"across");
        assert_eq!(cu!(cuMemsetD8_v2(address, 1, 4 * MIB + 1)), INVALID_VALUE);

        assert_eq!(get!(cuMemRetainAllocationHandle(address + 2 * MIB + 9)), handles[1]);
        assert_eq!(cu!(cuMemAddressFree(address, 6 * MIB)), INVALID_VALUE);
        ok!(cuMemUnmap(address, 4 * MIB));
        assert_eq!(used(), CONTEXT + 2 * MIB);
        assert_eq!(create(2 * MIB, false), handles[0]);
        assert_eq!(read(map(handles[1], 2 * MIB), 3), b"oss");
        ok!(cuMemAddressFree(address, 6 * MIB));
        assert_eq!(get!(cuMemAddressReserve(2 * MIB, 0, address + 2 * MIB, 0)), address + 2 * MIB);
    });
}

#[test]
fn unmapping_under_pending_work_faults_for_good() {
    on_gpu(&[], || {
        let handle = create(2 * MIB, false);
        let address = map(handle, 2 * MIB);
        ok!(cuMemsetD8Async(address, 1, 16, 0));
        ok!(cuMemUnmap(address, 2 * MIB));
        map_at(address, handle, 2 * MIB);
        assert_eq!(cu!(cuCtxSynchronize()), ILLEGAL_ADDRESS);
        assert_eq!(cu!(cuMemAlloc_v2([0u64].as_mut_ptr(), 1)), ILLEGAL_ADDRESS);
        ok!(cuDevicePrimaryCtxReset_v2(0));
        start();
        ok!(cuCtxSynchronize());
    });
}

#[test]
fn stream_ordered_memory_is_freed_in_order() {
    on_gpu(&[("MEMORY", "16777216")], || {
        let stream = get!(cuStreamCreate(1));
        let address = get!(cuMemAllocAsync(8 * MIB, stream));
        ok!(cuMemsetD8Async(address, 1, 16, stream));
        ok!(cuMemFreeAsync(address, stream));
        assert_eq!((cu!(cuMemFreeAsync(address, stream)), used()), (INVALID_VALUE, CONTEXT + 8 * MIB));
        let (pool, mut reserved, mut in_use) = (get!(cuDeviceGetDefaultMemPool(0)), 1u64, 1u64);
        ok!(cuMemPoolGetAttribute(pool, 5, &raw mut reserved));
        ok!(cuMemPoolGetAttribute(pool, 7, &raw mut in_use));
        assert_eq!((reserved, in_use), (8 * MIB, 0));
        get!(cuMemAllocFromPoolAsync(10 * MIB, pool, stream));
        assert_eq!((cu!(cuCtxSynchronize()), used()), (0, CONTEXT + 10 * MIB));
    });
}
