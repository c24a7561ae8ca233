//! What the devices say about themselves.

use crate::abi::{In, Out, entry_points};
use crate::devices::{device, on_host, uuid, visible};
use crate::error::{INVALID_DEVICE, INVALID_VALUE, Result, ensure, to_code};
use crate::settings::settings;

pub const MULTIPROCESSORS: i32 = 4;
const FIRST_BUS: usize = 0x10;

fn bus_id(device: usize) -> String {
    format!("0000:{:02X}:00.0", FIRST_BUS + on_host(device))
}

/// A `CUdevice_attribute`. Limits are those of compute capability 9.0; features that are not simulated read 0.
fn attribute(attribute: i32, device: usize) -> Result<i32> {
    Ok(match attribute {
        1..=3 => 1024,                              // threads per block; block x, y
        4 => 64,                                    // block z
        5 | 11 => i32::MAX,                         // grid x; pitch
        6 | 7 => 65_535,                            // grid y, z
        8 => 48 << 10,                              // shared memory per block
        9 | 12 | 82 => 65_536,                      // constant memory; registers per block, per multiprocessor
        10 | 51 | 106 => 32,                        // warp size; texture pitch alignment; blocks per multiprocessor
        13 | 36 => 1_000_000,                       // clocks
        14 | 30 => 512,                             // texture and surface alignment
        16 => MULTIPROCESSORS,                      // multiprocessors
        20 => 3 * i32::from(settings()?.exclusive), // compute mode
        33 => (FIRST_BUS + on_host(device)) as i32,
        37 => 5120,                              // memory bus width
        38 => 50 << 20,                          // L2
        39 => 2048,                              // threads per multiprocessor
        40 => 3,                                 // copy engines
        75 => 9,                                 // compute capability, major
        81 => 228 << 10,                         // shared memory per multiprocessor
        97 => 227 << 10,                         // shared memory per block, opted in
        132 => (settings()?.devices > 1).into(), // multicast
        136 => 7,                                // algorithms of the decompression engine
        // RDMA with VMM and at all, dma-bufs, IPC events, fabric handles.
        110 | 116 | 124 | 125 | 128 => 1,
        133 => settings()?.mps.into(),
        131 | 134 => -1, // NUMA nodes
        // Overlap, host mapping, concurrent kernels, unified addressing, priorities, managed memory, host pointers,
        // host registration, VMM, descriptors, read-only registration, pools, 64-bit and NOR stream waits.
        15 | 19 | 31 | 41 | 78 | 83 | 89 | 91 | 99 | 102 | 103 | 113 | 115 | 122 | 123 => 1,
        ..=0 | 148.. => return Err(INVALID_VALUE),
        _ => 0,
    })
}

/// The UUID of the host's device with this number, visible or not: what `nvidia-smi -L` would list.
#[unsafe(no_mangle)]
extern "C" fn gpunap_simulated_gpu(out: Out<[u8; 16]>, number: u32) -> i32 {
    let exists = settings().and_then(|settings| ensure((number as usize) < settings.devices, INVALID_DEVICE));
    to_code(exists.and_then(|()| out.set(uuid(number as usize))))
}

entry_points! {
    EXPORTS: Gated;

    fn cuDeviceGetCount @ 2000: (count: Out<i32>) {
        count.set(visible() as i32)
    }

    fn cuDeviceGet @ 2000: (out: Out<i32>, ordinal: i32) {
        out.set(device(ordinal)? as i32)
    }

    fn cuDeviceGetName @ 2000: (name: Out<u8>, capacity: i32, ordinal: i32) {
        device(ordinal)?;
        name.set_text(if settings()?.mig { "gpunap simulated GPU MIG 1g.4gb" } else { "gpunap simulated GPU" }, capacity)
    }

    fn cuDeviceGetUuid @ 9020 | cuDeviceGetUuid_v2 @ 11040: (out: Out<[u8; 16]>, ordinal: i32) {
        out.set(uuid(on_host(device(ordinal)?)))
    }

    fn cuDeviceGetPCIBusId @ 4010: (out: Out<u8>, capacity: i32, ordinal: i32) {
        out.set_text(&bus_id(device(ordinal)?), capacity)
    }

    fn cuDeviceGetByPCIBusId @ 4010: (out: Out<i32>, id: In<u8>) {
        let id = id.text()?;
        let found = (0..visible()).find(|&device| bus_id(device).as_bytes().eq_ignore_ascii_case(id));
        out.set(found.ok_or(INVALID_DEVICE)? as i32)
    }

    fn cuDeviceTotalMem_v2 @ 3020: (bytes: Out<u64>, ordinal: i32) {
        device(ordinal)?;
        bytes.set(settings()?.memory)
    }

    fn cuDeviceGetAttribute @ 2000: (value: Out<i32>, which: i32, ordinal: i32) {
        value.set(attribute(which, device(ordinal)?)?)
    }

    fn cuDeviceComputeCapability @ 2000: (major: Out<i32>, minor: Out<i32>, ordinal: i32) {
        device(ordinal)?;
        major.set(9).and(minor.set(0))
    }

    fn cuDeviceCanAccessPeer @ 4000: (can: Out<i32>, ordinal: i32, peer: i32) {
        let (from, to) = (device(ordinal)?, device(peer)?);
        can.set((from != to && settings()?.has_path(from, to)).into())
    }
}
