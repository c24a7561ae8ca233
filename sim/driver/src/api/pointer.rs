//! Questions about addresses.

use crate::abi::{In, Out, entry_points};
use crate::block::DECOMPRESSION;
use crate::context::{Context, top};
use crate::error::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Result, ensure, valid};
use crate::space::{Kind, READ_WRITE, Region, Space, space};

const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const DEVICE_ORDINAL: u32 = 9;

/// Writes a `CUpointer_attribute` in its own width.
fn write(out: &Out<u8>, attribute: u32, value: u64) -> Result {
    match attribute {
        2 | 6 | 8..=10 | 13 | 15 | 16 | 21 => out.cast().set(value as u32),
        1 | 3 | 4 | 7 | 11 | 12 | 14 | 17..=20 => out.cast().set(value),
        5 => Err(NOT_SUPPORTED),
        _ => Err(INVALID_VALUE),
    }
}

fn attribute(space: &Space, region: &Region, attribute: u32, address: u64) -> u64 {
    let (block, owner) = (region.block(), region.owner.as_ref());
    let device = block.map(|block| block.device).or(owner.map(|owner| owner.device)).unwrap_or(0);
    let (start, len) = space.reservation(address).unwrap_or((region.start, region.len));
    match (attribute, &region.kind) {
        (1, _) => owner.map_or(0, |owner| owner.handle),
        (2, _) => {
            if region.is_host() {
                1
            } else {
                2
            }
        }
        (3, _) => address,
        (HOST_POINTER, _) if block.is_none() => address,
        (SYNC_MEMOPS, _) => region.sync_memops.into(),
        (7, _) => region.born,
        (8, Kind::Managed(_)) | (10, Kind::Plain(_)) | (13, _) => 1,
        (DEVICE_ORDINAL, _) => device as u64,
        (11, _) => start,
        (12, _) => len,
        (14, Kind::Mapped { handle, .. }) => {
            space.allocations.get(handle).map_or(0, |allocation| allocation.properties.handle_types.into())
        }
        (15 | 21, Kind::Ipc { .. }) => 0,
        (15, _) => block.map_or(0, |block| block.abilities().0.into()),
        (21, _) => block.is_some_and(|block| block.abilities().1 & DECOMPRESSION != 0).into(),
        (16, Kind::Mapped { access, .. }) => Context::get(top()).map_or(0, |context| access[context.device].into()),
        (16, _) => READ_WRITE.into(),
        (17, Kind::Pool { pool, .. }) => *pool,
        (18, _) => block.map_or(region.len, |block| block.len),
        (19, _) => region.start,
        (20, _) => block.map_or(region.born, |block| block.id),
        _ => 0,
    }
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemGetAddressRange_v2 @ 3020: (start: Out<u64>, len: Out<u64>, address: u64) {
        Context::current()?;
        let space = space();
        let region = space.region(address).ok_or(NOT_FOUND)?;
        start.set_optional(region.start);
        len.set_optional(region.len);
        Ok(())
    }

    fn cuPointerGetAttribute @ 4000: (out: Out<u8>, which: u32, address: u64) {
        let space = space();
        let region = space.region(address).ok_or(INVALID_VALUE)?;
        valid(which != HOST_POINTER || region.block().is_none())?;
        write(&out, which, attribute(&space, region, which, address))
    }

    fn cuPointerGetAttributes @ 7000: (count: u32, attributes: In<u32>, outs: In<Out<u8>>, address: u64) {
        let space = space();
        valid(count > 0)?;
        (0..count as usize).try_for_each(|index| {
            let which = attributes.at(index)?;
            let value = match space.region(address) {
                Some(region) => attribute(&space, region, which, address),
                None if which == DEVICE_ORDINAL => -2_i64 as u64,
                None if which == HOST_POINTER => address,
                None => 0,
            };
            write(&outs.at(index)?, which, value)
        })
    }

    fn cuPointerSetAttribute @ 6000: (value: In<u32>, which: u32, address: u64) {
        valid(which == SYNC_MEMOPS)?;
        let mut space = space();
        let region = space.region_mut(address).ok_or(INVALID_VALUE)?;
        ensure(!region.is_mapped(), NOT_SUPPORTED)?;
        region.sync_memops = value.get()? != 0;
        let unfinished = region.unfinished.take_if(|_| region.sync_memops);
        drop(space);
        unfinished.map_or(Ok(()), |wait| wait())
    }
}
