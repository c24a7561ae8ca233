//! Stream-ordered allocation. A pool never caches what is freed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::abi::{In, Out, entry_points};
use crate::block::Block;
use crate::devices::device;
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, Result, ensure, valid};
use crate::space::{Kind, footprint, space};
use crate::stream::Stream;
use crate::table::{Handle, Table};
use crate::work::Work;

// `CUmemPool_attribute`.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const USED_NOW: u32 = 7;

/// How `CUmemPoolProps` begins.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: u32,
    ordinal: i32,
}

#[derive(Default)]
struct Pool {
    device: usize,
    is_default: bool,
    is_shareable: bool,
    is_exported: AtomicBool,
    threshold: AtomicU64,
}

static POOLS: Table<Pool> = Table::new();

fn get(pool: Handle) -> Result<Arc<Pool>> {
    POOLS.get(pool).map_err(|_| INVALID_VALUE)
}

fn default_of(device: usize) -> Handle {
    let create = || Pool { device, is_default: true, ..Pool::default() };
    POOLS.find_or_add(|pool| pool.is_default && pool.device == device, create)
}

/// Allocates from `pool`, or else from the default one of the stream's device.
fn allocate(len: u64, pool: Option<Handle>, stream: Handle) -> Result<u64> {
    let stream = Stream::get(stream)?;
    let pool = pool.unwrap_or_else(|| default_of(stream.context.device));
    let device = get(pool)?.device;
    ensure(stream.capturing().is_none(), NOT_SUPPORTED)?;
    if len == 0 {
        return Ok(0);
    }
    let create = || Block::new(device, footprint(len)?.1);
    // Memory whose release is queued in this stream is the caller's to use again.
    let block = create().or_else(|_| stream.enqueue([])?.wait().and_then(|()| create()))?;
    space().place(len, None, Kind::Pool { block, pool, freed: false })
}

fn bytes_in_pool(wanted: Handle, with_freed: bool) -> u64 {
    let size = |kind: &Kind| match kind {
        Kind::Pool { block, pool, freed } if *pool == wanted && (with_freed || !freed) => block.len,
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
        out.set_with(|| allocate(len, Some(pool), stream))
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
        out.set(default_of(device(ordinal)?))
    }

    fn cuMemPoolCreate @ 11020: (out: Out<Handle>, properties: In<Properties>) {
        const PINNED: u32 = 1;
        const ON_DEVICE: u32 = 1;
        let Properties { kind, handle_types, location, ordinal } = properties.get()?;
        valid(kind == PINNED)?;
        ensure(location == ON_DEVICE && handle_types <= 1, NOT_SUPPORTED)?;
        let pool = Pool { device: device(ordinal)?, is_shareable: handle_types != 0, ..Pool::default() };
        out.set_with(|| Ok(POOLS.add(pool)))
    }

    fn cuMemPoolDestroy @ 11020: (pool: Handle) {
        valid(!get(pool)?.is_default)?;
        POOLS.remove(pool).map(drop)
    }

    // The descriptor is good for nothing but closing.
    fn cuMemPoolExportToShareableHandle @ 11020: (out: Out<i32>, pool: Handle, kind: u32, flags: u64) {
        let pool = get(pool)?;
        valid(pool.is_shareable && kind == 1 && flags == 0)?;
        pool.is_exported.store(true, SeqCst);
        out.set_with(|| Ok(std::os::fd::IntoRawFd::into_raw_fd(std::fs::File::open("/dev/null")?)))
    }

    fn cuMemPoolExportPointer @ 11020: (out: Out<[u64; 8]>, address: u64) {
        let Kind::Pool { pool, freed: false, .. } = space().starting_at(address)?.kind else {
            return Err(INVALID_VALUE);
        };
        valid(get(pool)?.is_exported.load(SeqCst))?;
        out.set([address; 8])
    }

    fn cuMemPoolTrimTo @ 11020: (pool: Handle, _keep: u64) {
        get(pool).map(drop)
    }

    fn cuMemPoolSetAttribute @ 11020: (pool: Handle, attribute: u32, value: In<u64>) {
        ensure(attribute == RELEASE_THRESHOLD, NOT_SUPPORTED)?;
        get(pool)?.threshold.store(value.get()?, SeqCst);
        Ok(())
    }

    fn cuMemPoolGetAttribute @ 11020: (pool: Handle, attribute: u32, out: Out<u64>) {
        let threshold = get(pool)?.threshold.load(SeqCst);
        match attribute {
            RELEASE_THRESHOLD => out.set(threshold),
            RESERVED_NOW | USED_NOW => out.set(bytes_in_pool(pool, attribute == RESERVED_NOW)),
            _ => Err(NOT_SUPPORTED),
        }
    }
}
