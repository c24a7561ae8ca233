//! Stream-ordered allocation from each device's default pool, which never caches what is freed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use gpunap_simctl::ledger::MAX_DEVICES;

use crate::abi::{In, Out, entry_points};
use crate::block::Block;
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, Result, ensure};
use crate::settings::{device, settings};
use crate::space::{Kind, footprint, space};
use crate::stream::Stream;
use crate::table::Handle;
use crate::work::Work;

// `CUmemPool_attribute`.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const USED_NOW: u32 = 7;

static THRESHOLDS: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];

pub fn pool_of(device: usize) -> Handle {
    0x00fe_0000_0000 + device as u64 * 16
}

fn device_of(pool: Handle) -> Result<usize> {
    (0..settings()?.devices).find(|&device| pool_of(device) == pool).ok_or(INVALID_VALUE)
}

/// Allocates on `device`, or else on the stream's.
fn allocate(len: u64, device: Option<usize>, stream: Handle) -> Result<u64> {
    let stream = Stream::get(stream)?;
    ensure(stream.capturing().is_none(), NOT_SUPPORTED)?;
    if len == 0 {
        return Ok(0);
    }
    let create = || Block::new(device.unwrap_or(stream.context.device), footprint(len)?.1);
    // Memory whose release is queued in this stream is the caller's to use again.
    let block = create().or_else(|_| stream.enqueue([])?.wait().and_then(|()| create()))?;
    space().place(len, None, Kind::Pool { block, freed: false })
}

fn bytes_in_pool(device: usize, with_freed: bool) -> u64 {
    let size = |kind: &Kind| match kind {
        Kind::Pool { block, freed } if block.device == device && (with_freed || !freed) => block.len,
        _ => 0,
    };
    space().regions().map(|region| size(&region.kind)).sum()
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemAllocAsync @ 11020 | cuMemAllocAsync_ptsz @ 11020: (out: Out<u64>, len: u64, stream: Handle) {
        out.set_with(|| allocate(len, None, stream))
    }

    fn cuMemAllocFromPoolAsync @ 11020 | cuMemAllocFromPoolAsync_ptsz @ 11020:
        (out: Out<u64>, len: u64, pool: Handle, stream: Handle) {
        out.set_with(|| allocate(len, Some(device_of(pool)?), stream))
    }

    fn cuMemFreeAsync @ 11020 | cuMemFreeAsync_ptsz @ 11020: (address: u64, stream: Handle) {
        let stream = Stream::get(stream)?;
        ensure(stream.capturing().is_none(), NOT_SUPPORTED)?;
        if address == 0 {
            return Ok(());
        }
        let born = {
            let mut space = space();
            let region = space.starting_at(address)?;
            match &mut region.kind {
                Kind::Pool { freed: freed @ false, .. } => *freed = true,
                Kind::Plain(_) => {}
                _ => return Err(INVALID_VALUE),
            }
            region.born
        };
        stream.submit(Work::Free { address, born })
    }

    fn cuDeviceGetDefaultMemPool @ 11020 | cuDeviceGetMemPool @ 11020: (out: Out<Handle>, ordinal: i32) {
        out.set(pool_of(device(ordinal)?))
    }

    fn cuMemPoolTrimTo @ 11020: (pool: Handle, _keep: u64) {
        device_of(pool).map(drop)
    }

    fn cuMemPoolSetAttribute @ 11020: (pool: Handle, attribute: u32, value: In<u64>) {
        ensure(attribute == RELEASE_THRESHOLD, NOT_SUPPORTED)?;
        THRESHOLDS[device_of(pool)?].store(value.get()?, SeqCst);
        Ok(())
    }

    fn cuMemPoolGetAttribute @ 11020: (pool: Handle, attribute: u32, out: Out<u64>) {
        let device = device_of(pool)?;
        match attribute {
            RELEASE_THRESHOLD => out.set(THRESHOLDS[device].load(SeqCst)),
            RESERVED_NOW | USED_NOW => out.set(bytes_in_pool(device, attribute == RESERVED_NOW)),
            _ => Err(NOT_SUPPORTED),
        }
    }
}
