//! Virtual memory management. None of it needs a current context, and none of it waits for work.

use crate::abi::{In, Out, entry_points};
use crate::block::{Block, Name};
use crate::error::{INVALID_DEVICE, INVALID_VALUE, NOT_SUPPORTED, Result, ensure, valid};
use crate::multicast::{Multicast, OBJECTS};
use crate::properties::{FABRIC, Location, ON_DEVICE, PINNED, POSIX_DESCRIPTOR, Properties};
use crate::settings::settings;
use crate::space::{Allocation, Kind, READ_WRITE, Space, space};

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

fn granule() -> Result<u64> {
    Ok(settings()?.granule)
}

fn check_size(len: u64) -> Result {
    valid(len > 0 && len.is_multiple_of(granule()?))
}

/// The starts of the mappings that make up the range exactly.
fn whole_mappings(space: &mut Space, start: u64, len: u64) -> Result<Vec<u64>> {
    check_size(len)?;
    let end = start.checked_add(len).ok_or(INVALID_VALUE)?;
    let (mut starts, mut at) = (Vec::new(), start);
    while at < end {
        let region = space.starting_at(at)?;
        valid(region.is_mapped() && region.end() <= end)?;
        starts.push(at);
        at = region.end();
    }
    Ok(starts)
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemGetAllocationGranularity @ 10020: (out: Out<u64>, properties: In<Properties>, option: u32) {
        properties.get()?.device()?;
        valid(option <= 1)?;
        out.set(granule()?)
    }

    fn cuMemAddressReserve @ 10020: (out: Out<u64>, len: u64, align: u64, hint: u64, flags: u64) {
        check_size(len)?;
        valid(flags == 0 && (align == 0 || align.is_power_of_two()) && hint.is_multiple_of(granule()?))?;
        out.set_with(|| {
            let (mut space, align) = (space(), align.max(granule()?));
            let start = space.take_addresses(len, align, if hint.is_multiple_of(align) { hint } else { 0 })?;
            space.reservations.insert(start, len);
            Ok(start)
        })
    }

    fn cuMemAddressFree @ 10020: (start: u64, len: u64) {
        let mut space = space();
        valid(space.reservation(start) == Some((start, len)) && !space.overlaps(start, start + len))?;
        space.reservations.remove(&start);
        space.return_addresses(start, len);
        Ok(())
    }

    fn cuMemCreate @ 10020: (out: Out<u64>, len: u64, properties: In<Properties>, flags: u64) {
        let properties = properties.get()?;
        check_size(len).and(valid(flags == 0))?;
        out.set_with(|| {
            let block = Block::new(properties.device()?, len)?;
            block.set_abilities(properties.rdma, properties.usage);
            Ok(space().add_allocation(Allocation { block, properties, references: 1, mappings: 0 }))
        })
    }

    fn cuMemRelease @ 10020: (handle: u64) {
        if OBJECTS.remove(handle).is_ok() {
            return Ok(());
        }
        let mut space = space();
        space.allocation(handle)?;
        space.change_allocation(handle, |allocation| allocation.references -= 1);
        Ok(())
    }

    fn cuMemMap @ 10020: (start: u64, len: u64, offset: u64, handle: u64, flags: u64) {
        check_size(len).and(valid(flags == 0 && start.is_multiple_of(granule()?)))?;
        let object = OBJECTS.get(handle).ok();
        let object_size = object.as_ref().map(|object| object.when_complete()).transpose()?.map(|state| state.size);
        let (mut space, access) = (space(), Default::default());
        let (whole, kind) = match object_size.zip(object) {
            Some((size, object)) => (size, Kind::Multicast { object, access }),
            None => {
                let block = space.allocation(handle)?.block.clone();
                (block.len, Kind::Mapped { block, handle, access })
            }
        };
        let (reserved, room) = space.reservation(start).ok_or(INVALID_VALUE)?;
        valid(len <= whole && len <= reserved + room - start && !space.overlaps(start, start + len))?;
        ensure(offset == 0 && len == whole, NOT_SUPPORTED)?;
        space.change_allocation(handle, |allocation| allocation.mappings += 1);
        space.insert(start, len, None, kind);
        Ok(())
    }

    fn cuMemUnmap @ 10020: (start: u64, len: u64) {
        let mut space = space();
        whole_mappings(&mut space, start, len)?.into_iter().for_each(|start| space.remove(start));
        Ok(())
    }

    fn cuMemSetAccess @ 10020: (start: u64, len: u64, list: In<Access>, count: usize) {
        valid(count > 0)?;
        let read = |index| {
            let Access { location, flags } = list.at(index)?;
            valid([0, 1, READ_WRITE.into()].contains(&flags))?;
            Ok((location.device()?, flags as u8))
        };
        let grants = (0..count).map(read).collect::<Result<Vec<_>>>()?;
        let mut space = space();
        for start in whole_mappings(&mut space, start, len)? {
            if let Kind::Mapped { block, .. } = &space.starting_at(start)?.kind {
                let settings = settings()?;
                let reaches = |&(device, flags): &(usize, u8)| flags == 0 || settings.has_path(device, block.device);
                ensure(grants.iter().all(reaches), INVALID_DEVICE)?;
            }
            if let Kind::Mapped { access, .. } | Kind::Multicast { access, .. } = &mut space.starting_at(start)?.kind {
                grants.iter().for_each(|&(device, flags)| access[device] = flags);
            }
        }
        Ok(())
    }

    fn cuMemGetAccess @ 10020: (out: Out<u64>, location: In<Location>, address: u64) {
        let device = location.get()?.device()?;
        match space().region(address).map(|region| &region.kind) {
            Some(Kind::Mapped { access, .. } | Kind::Multicast { access, .. }) => out.set(access[device].into()),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuMemRetainAllocationHandle @ 11000: (out: Out<u64>, address: u64) {
        let mut space = space();
        let Some(&Kind::Mapped { handle, .. }) = space.region(address).map(|region| &region.kind) else {
            return Err(INVALID_VALUE);
        };
        out.set(handle)?;
        space.change_allocation(handle, |allocation| allocation.references += 1);
        Ok(())
    }

    fn cuMemGetAllocationPropertiesFromHandle @ 10020: (out: Out<Properties>, handle: u64) {
        out.set(space().allocation(handle)?.properties)
    }

    fn cuMemExportToShareableHandle @ 10020: (out: Out<i32>, handle: u64, kind: u32, flags: u64) {
        valid(flags == 0)?;
        if let Ok(object) = OBJECTS.get(handle) {
            return valid(kind == POSIX_DESCRIPTOR).and_then(|()| out.set_with(|| object.export()));
        }
        let (block, allowed) = space().allocation(handle).map(|it| (it.block.clone(), it.properties.handle_types))?;
        valid(kind.is_power_of_two() && allowed & kind != 0 && !block.imported)?;
        match kind {
            FABRIC => out.cast().set_with(|| Name::of(&block)),
            _ => out.set_with(|| block.export()),
        }
    }

    fn cuMemImportFromShareableHandle @ 10020: (out: Out<u64>, shared: In<Name>, kind: u32) {
        ensure([POSIX_DESCRIPTOR, FABRIC].contains(&kind), NOT_SUPPORTED)?;
        out.set_with(|| {
            let descriptor = shared.number() as i32;
            let block = match kind {
                FABRIC => Block::open(shared.get()?.text()?)?,
                _ => match Multicast::import(descriptor)? {
                    Some(object) => return Ok(OBJECTS.add(object)),
                    None => Block::import(descriptor)?,
                },
            };
            let location = Location { kind: ON_DEVICE, id: block.device as i32 };
            let (rdma, usage) = block.abilities();
            let properties = Properties { kind: PINNED, handle_types: kind, location, rdma, usage, ..Default::default() };
            Ok(space().add_allocation(Allocation { block, properties, references: 1, mappings: 0 }))
        })
    }
}
