//! Multicast objects, which a machine of several devices has.

use std::sync::Arc;

use crate::abi::{In, Out, entry_points};
use crate::block::Block;
use crate::devices::device;
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, Result, ensure, valid};
use crate::multicast::{Multicast, OBJECTS};
use crate::settings::settings;
use crate::space::{Kind, Region, space};

/// `CUmulticastObjectProp`.
#[repr(C)]
struct Properties {
    devices: u32,
    size: u64,
    handle_types: u64,
    flags: u64,
}

fn granule() -> Result<u64> {
    let settings = settings()?;
    ensure(settings.devices > 1, NOT_SUPPORTED).map(|()| settings.granule)
}

fn object(handle: u64) -> Result<Arc<Multicast>> {
    OBJECTS.get(handle).map_err(|_| INVALID_VALUE)
}

/// Memory, and an offset in it.
type Source = (Arc<Block>, u64);

fn by_handle(handle: u64, from: u64) -> Result<Source> {
    Ok((space().allocation(handle)?.block.clone(), from))
}

fn by_address(address: u64) -> Result<Source> {
    match space().region(address) {
        Some(Region { kind: Kind::Mapped { block, .. }, start, .. }) => Ok((block.clone(), address - start)),
        _ => Err(INVALID_VALUE),
    }
}

fn bind(handle: u64, ordinal: Option<i32>, offset: u64, (block, from): Source, len: u64, flags: u64) -> Result {
    let granule = granule()?;
    valid(flags == 0 && len > 0 && [offset, from, len].iter().all(|it| it.is_multiple_of(granule)))?;
    valid(ordinal.map(device).transpose()?.is_none_or(|device| device == block.device))?;
    object(handle)?.bind(offset, block, from, len)
}

entry_points! {
    EXPORTS: Gated;

    fn cuMulticastGetGranularity @ 12010: (out: Out<u64>, properties: In<Properties>, option: u32) {
        properties.get().and(valid(option <= 1))?;
        out.set(granule()?)
    }

    fn cuMulticastCreate @ 12010: (out: Out<u64>, properties: In<Properties>) {
        let Properties { devices, size, handle_types, flags } = properties.get()?;
        valid(size.is_multiple_of(granule()?) && size > 0 && devices > 1 && flags == 0)?;
        ensure(handle_types <= 1, NOT_SUPPORTED)?;
        out.set_with(|| Ok(OBJECTS.add(Multicast::create(devices, size)?)))
    }

    fn cuMulticastAddDevice @ 12010: (handle: u64, ordinal: i32) {
        object(handle)?.add(device(ordinal)?)
    }

    fn cuMulticastBindMem @ 12010: (handle: u64, offset: u64, memory: u64, from: u64, len: u64, flags: u64) {
        bind(handle, None, offset, by_handle(memory, from)?, len, flags)
    }

    fn cuMulticastBindMem_v2 @ 13010:
        (handle: u64, ordinal: i32, offset: u64, memory: u64, from: u64, len: u64, flags: u64) {
        bind(handle, Some(ordinal), offset, by_handle(memory, from)?, len, flags)
    }

    fn cuMulticastBindAddr @ 12010: (handle: u64, offset: u64, address: u64, len: u64, flags: u64) {
        bind(handle, None, offset, by_address(address)?, len, flags)
    }

    fn cuMulticastBindAddr_v2 @ 13010: (handle: u64, ordinal: i32, offset: u64, address: u64, len: u64, flags: u64) {
        bind(handle, Some(ordinal), offset, by_address(address)?, len, flags)
    }

    fn cuMulticastUnbind @ 12010: (handle: u64, ordinal: i32, offset: u64, len: u64) {
        object(handle)?.unbind(device(ordinal)?, offset, len)
    }
}
