//! Taking the physical memory from under the application's addresses, and putting it back.
//!
//! Both directions skip what is done already, so either can follow a half-finished other.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use gpunap_driver::{Access, Context, Device, Physical, Reservation, Stream, set_access};
use gpunap_os::descriptors::Guarded;
use gpunap_protocol::{Kind, Result};

use crate::memory::{Buffer, Mapping, Memory, Tie, is_alive, memory};
use crate::sharing;

/// Unmaps and releases the buffers whose contents are safe elsewhere: in a host copy, in a descriptor or with an exporter.
pub fn unmap(memory: &mut Memory, saved: &BTreeSet<u64>) -> Result<()> {
    let is_safe = |id, buffer: &Buffer| {
        buffer.stays.is_none() && (saved.contains(&id) || buffer.descriptor.is_some() || buffer.exporter.is_some())
    };
    memory.reserves.clear();
    unmap_all(&mut memory.mappings, |id| memory.buffers.get(&id).is_some_and(|buffer| is_safe(id, buffer)))?;
    for (_, buffer) in memory.buffers.iter_mut().filter(|(id, buffer)| is_safe(**id, buffer)) {
        if let Some(Err((kept, error))) = buffer.physical.take().map(Physical::release) {
            buffer.physical = Some(kept);
            return Err(error.into());
        }
    }
    Ok(())
}

fn unmap_all(mappings: &mut BTreeMap<u64, Mapping>, of_buffer: impl Fn(u64) -> bool) -> Result<()> {
    for (&address, mapping) in mappings.iter_mut().filter(|(_, it)| it.mapped && of_buffer(it.buffer)) {
        gpunap_driver::unmap(address, mapping.size)?;
        mapping.mapped = false;
    }
    Ok(())
}

/// Closes the descriptors that are all that keeps these buffers on the GPU. Their contents have to be safe elsewhere.
pub fn release(memory: &mut Memory, ids: impl IntoIterator<Item = u64>) {
    for id in ids {
        memory
            .buffers
            .get_mut(&id)
            .filter(|buffer| buffer.physical.is_none())
            .into_iter()
            .for_each(Buffer::retire_descriptor);
    }
}

/// The same for the `saved` buffers and all imported ones.
pub fn release_all(memory: &mut Memory, saved: &BTreeSet<u64>) {
    let imported: Vec<u64> = memory.buffers.iter().filter(|(_, it)| it.exporter.is_some()).map(|(&id, _)| id).collect();
    release(memory, saved.iter().copied().chain(imported));
}

/// Gives every buffer of this process's own its memory and mappings back. One without a descriptor gets new memory,
/// which has to be loaded.
pub fn map(memory: &mut Memory, saved: &BTreeSet<u64>) -> Result<()> {
    for (&id, buffer) in memory.buffers.iter_mut().filter(|(_, it)| it.physical.is_none() && it.exporter.is_none()) {
        buffer.physical = Some(match &buffer.descriptor {
            Some(descriptor) => Physical::import(descriptor.as_fd())?,
            None if saved.contains(&id) => Physical::create(buffer.size, &buffer.properties)?,
            None => return Err(Kind::Failed.because("a buffer's contents have not been handed back")),
        });
    }
    establish(memory, |buffer| buffer.exporter.is_none())
}

fn establish(memory: &mut Memory, wanted: impl Fn(&Buffer) -> bool) -> Result<()> {
    for (&address, mapping) in &mut memory.mappings {
        if let Some(buffer) =
            memory.buffers.get(&mapping.buffer).filter(|buffer| buffer.stays.is_none() && wanted(buffer))
        {
            mapping.establish(address, buffer.physical()?)?;
        }
    }
    Ok(())
}

fn imports(wanted: impl Fn(&Buffer) -> bool) -> Vec<(u64, (u32, u64))> {
    memory()
        .buffers
        .iter()
        .filter(|(_, buffer)| wanted(buffer))
        .filter_map(|(&id, buffer)| Some((id, buffer.exporter?)))
        .collect()
}

/// Maps imported buffers again. Their exporters must be back on the GPU.
///
/// That goes for buffers that never left, too: an exporter may have been through a cycle that this process has missed.
pub fn import_again() -> Result<()> {
    let mut wanted = imports(|buffer| buffer.stays.is_none());
    if !wanted.is_empty() {
        // What this process has tied has not moved, in any process.
        let memory = memory();
        let tied: BTreeSet<_> = memory.tied_imports().into_iter().map(|(origin, _)| origin).collect();
        wanted.retain(|(id, origin)| {
            !tied.contains(origin) || memory.buffers.get(id).is_some_and(|it| it.physical.is_none())
        });
    }
    for (id, exporter) in wanted {
        let is_resident = || memory().buffers.get(&id).is_some_and(|buffer| buffer.physical.is_some());
        let descriptor = match sharing::fetch(exporter) {
            Err(failure) if failure.kind == Kind::NoJob && is_resident() => continue,
            Err(_) if !is_alive(&exporter.0) => {
                return Err(Kind::Damaged.because(format_args!(
                    "process {} has ended, and with it the only copy of memory that they shared; \
                     `gpunap resume --force` puts zeros in its place",
                    exporter.0
                )));
            }
            fetched => {
                fetched.map_err(|failure| failure.during(format_args!("memory shared by process {}", exporter.0)))?
            }
        };
        let physical = Physical::import(descriptor.as_fd())?;
        let memory = &mut *memory();
        if memory.buffers.get(&id).is_some_and(|buffer| buffer.physical.is_some()) {
            unmap_all(&mut memory.mappings, |buffer| buffer == id)?;
        }
        if let Some(buffer) = memory.buffers.get_mut(&id) {
            (buffer.physical, buffer.descriptor) =
                (Some(physical), (!buffer.imported).then(|| Guarded::high(descriptor)));
        }
    }
    establish(&mut memory(), |buffer| buffer.exporter.is_some())
}

fn is_lost(buffer: &Buffer) -> bool {
    buffer.physical.is_none() && buffer.exporter.is_some_and(|(pid, _)| !is_alive(&pid))
}

/// Whether [`replace_lost`] has anything to do.
pub fn has_lost(memory: &Memory) -> bool {
    memory.buffers.values().any(is_lost)
}

/// Gives this process zeros of its own for the buffers that it has given up and whose exporters have ended since.
pub fn replace_lost(memory: &mut Memory, context: Context) -> Result<()> {
    for (&id, buffer) in memory.buffers.iter_mut().filter(|(_, buffer)| is_lost(buffer)) {
        let ends = memory.mappings.values().filter(|it| it.buffer == id).map(|it| it.offset + it.size);
        let size = ends.fold(buffer.size.max(buffer.properties.granularity()?), u64::max);
        let (physical, addresses) = (Physical::create(size, &buffer.properties)?, Reservation::new(size)?);
        let _current = context.enter()?;
        physical.map(addresses.address(), size, 0)?;
        let zeroed = set_access(addresses.address(), size, &[Access::full(buffer.device)]).and_then(|()| {
            let stream = Stream::new()?;
            stream.zero(addresses.address(), size).and_then(|()| stream.synchronize())
        });
        gpunap_driver::unmap(addresses.address(), size).and(zeroed)?;
        (buffer.physical, buffer.size, buffer.exporter, buffer.imported) = (Some(physical), size, None, false);
    }
    establish(memory, |buffer| buffer.exporter.is_none())
}

/// Takes over the imported buffers that their exporters have freed or left behind, since nobody else would save them.
/// Those imported by descriptor rule the checkpoint out instead.
pub fn adopt_orphans() {
    for (id, exporter) in imports(|buffer| buffer.physical.is_some()) {
        if sharing::fetch(exporter).is_err_and(|failure| failure.kind == Kind::NoJob) {
            memory().buffers.entry(id).and_modify(|buffer| match buffer.imported {
                true => buffer.blocker = Some(Tie::Orphaned),
                false => buffer.exporter = None,
            });
        }
    }
}

/// Zeroes what the application has declared dead, which makes whole chunks of it free to save.
pub fn zero_discarded(memory: &mut Memory, contexts: &[(Context, Device)]) -> Result<()> {
    let dead = std::mem::take(&mut memory.discarded);
    let mut pieces = Vec::new();
    for range in dead {
        crate::dirty::zeroed(range.clone());
        let mut at = range.start;
        while at < range.end {
            let tracked = memory.mapping_at(at).and_then(|(start, mapping)| {
                let device = memory.buffers.get(&mapping.buffer)?.device;
                Some((start + mapping.size, contexts.iter().find(|(_, on)| *on == device).map(|(context, _)| *context)))
            });
            let untracked =
                || memory.untracked.range(..=at).next_back().map(|(start, entry)| (start + entry.size, entry.context));
            let Some((end, context)) = tracked.or_else(untracked).filter(|(end, _)| *end > at) else { break };
            pieces.extend(
                context
                    .or(contexts.first().map(|(context, _)| *context))
                    .map(|context| (context, at, end.min(range.end) - at)),
            );
            at = end;
        }
    }
    pieces.sort_unstable();
    pieces.chunk_by(|a, b| a.0 == b.0).try_for_each(|pieces| {
        let _current = pieces[0].0.enter()?;
        let stream = Stream::new()?;
        pieces.iter().try_for_each(|&(_, address, len)| stream.zero(address, len))?;
        Ok(stream.synchronize()?)
    })
}
