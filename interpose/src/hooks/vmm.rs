//! Memory that the application maps itself. The driver's handles change with every resume, so the application gets
//! handles of gpunap's, which stay valid.

use gpunap_driver::{Access, Device, Location, Physical, Properties, code};

use super::{give, hide, written};
use crate::call::Call;
use crate::memory::{Buffer, Mapping, Memory, memory};
use crate::sharing;

/// Marks our handles. The driver's are addresses or small numbers, which never have these bits.
const TAG: u64 = 0x6770 << 48;

/// The buffer id in one of our handles.
pub(super) fn id_of(handle: u64) -> Option<u64> {
    (handle >> 48 == TAG >> 48).then_some(handle ^ TAG)
}

/// Our handle for a buffer.
pub(super) fn handle_of(id: u64) -> u64 {
    TAG | id
}

/// Makes a call whose argument `index` is a handle, with the driver's in place of ours.
///
/// # Safety
/// That argument must be a handle.
pub(super) unsafe fn forward_handle(call: &Call, memory: &Memory, index: usize) -> i32 {
    let Some(id) = id_of(call.args::<6>()[index]) else { return call.forward() };
    match memory.buffers.get(&id).and_then(|buffer| buffer.physical.as_ref()) {
        // SAFETY: one handle for another.
        Some(physical) => unsafe { call.forward_with(index, physical.raw()) },
        None => code::INVALID_VALUE,
    }
}

/// `cuMemCreate(handle, size, properties, flags)`.
pub unsafe fn create(call: &Call) -> i32 {
    let [place, size, asked, flags] = call.args();
    // SAFETY: the application's properties.
    let asked = unsafe { (asked as *const Properties).as_ref() }.filter(|_| place != 0 && flags == 0);
    if asked.is_some_and(|asked| hide::hides_any(asked.handle_types)) {
        return code::NOT_SUPPORTED;
    }
    let Some(buffer) = asked.and_then(|asked| plain_memory(size, asked)) else { return call.forward() };
    // SAFETY: the application's place for the handle.
    unsafe { give(place, handle_of(memory().add_buffer(buffer))) }
}

/// Creates plain device memory. Host memory, compressed memory and tile pools are left to the driver.
fn plain_memory(size: u64, asked: &Properties) -> Option<Buffer> {
    let device = Device(asked.location.id);
    let ordinary = Properties::ordinary(device);
    let plain = Properties {
        handle_types: asked.handle_types,
        rdma: asked.rdma,
        usage: asked.usage & Properties::DECOMPRESSION,
        ..ordinary
    } == *asked;
    if !plain || asked.location != Location::from(device) || !size.is_multiple_of(gpunap_engine::CHUNK) {
        return None;
    }
    let within_ordinary = asked.handle_types & !ordinary.handle_types == 0 && asked.rdma <= ordinary.rdma;
    let create = |properties| Some(Buffer::new(device, size, properties, Physical::create(size, &properties).ok()?));
    let by_descriptor_too = Properties { handle_types: asked.handle_types | ordinary.handle_types, ..*asked };
    let mut buffer =
        if within_ordinary { create(ordinary) } else { create(by_descriptor_too).or_else(|| create(*asked)) }?;
    (buffer.asked, buffer.handles) = (*asked, 1);
    Some(buffer)
}

/// `cuMemRelease(handle)`.
pub unsafe fn release(call: &Call) -> i32 {
    let [handle] = call.args();
    let mut memory = memory();
    let Some(id) = id_of(handle) else {
        memory.foreign.release(handle);
        memory.collect_multicast();
        return call.forward();
    };
    let Some(buffer) = memory.buffers.get_mut(&id).filter(|buffer| buffer.handles > 0) else {
        return code::INVALID_VALUE;
    };
    buffer.handles -= 1;
    memory.collect(id);
    drop(memory);
    sharing::release_imports();
    code::SUCCESS
}

/// `cuMemMap(address, size, offset, handle, flags)`.
pub unsafe fn map(call: &Call) -> i32 {
    let [address, size, offset, handle] = call.args();
    let mut memory = memory();
    // SAFETY: the fourth argument is the handle.
    let result = unsafe { forward_handle(call, &memory, 3) };
    match id_of(handle) {
        _ if result != code::SUCCESS => {}
        Some(buffer) => memory
            .add_mapping(address, Mapping { buffer, offset, size, access: Vec::new(), mapped: true, allocation: None }),
        None => {
            let id = memory.new_id();
            memory.foreign.map(address, size, handle, id);
        }
    }
    result
}

/// `cuMemUnmap(address, size)`.
pub unsafe fn unmap(call: &Call) -> i32 {
    let [address, size] = call.args();
    let result = on_mappings(call, Memory::remove_mapping);
    if result == code::SUCCESS {
        let mut memory = memory();
        memory.foreign.unmap(address, size);
        memory.collect_multicast();
        drop(memory);
        sharing::release_imports();
    }
    result
}

/// `cuMemSetAccess(address, size, descriptions, count)`.
pub unsafe fn set_access(call: &Call) -> i32 {
    let [_, _, list, count] = call.args();
    on_mappings(call, |memory, start| {
        // SAFETY: the driver has just read this list.
        let granted = (0..count as usize).map(|index| unsafe { *(list as *const Access).add(index) });
        memory.mappings.entry(start).and_modify(|mapping| granted.for_each(|access| mapping.grant(access)));
    })
}

/// Makes a call on a range of the application's mappings, and then notes its effect on each.
fn on_mappings(call: &Call, note: impl Fn(&mut Memory, u64)) -> i32 {
    let [address, size] = call.args();
    let mut memory = memory();
    if memory.overlapping(address, size).any(|(_, mapping)| mapping.allocation.is_some()) {
        return code::INVALID_VALUE;
    }
    let result = call.forward();
    if result == code::SUCCESS {
        let starts: Vec<u64> = memory.overlapping(address, size).map(|(start, _)| start).collect();
        starts.into_iter().for_each(|start| note(&mut memory, start));
    }
    result
}

/// `cuMemRetainAllocationHandle(handle, address)`.
pub unsafe fn retain(call: &Call) -> i32 {
    let [place, address] = call.args();
    let mut memory = memory();
    match memory.mapping_at(address) {
        None => {
            let result = call.forward();
            if result == code::SUCCESS {
                // SAFETY: the call has succeeded.
                memory.foreign.retain(unsafe { written(place) });
            }
            result
        }
        Some((_, &Mapping { buffer, allocation: None, .. })) if place != 0 => {
            memory.buffers.entry(buffer).and_modify(|buffer| buffer.handles += 1);
            // SAFETY: the application's place for the handle.
            unsafe { give(place, handle_of(buffer)) }
        }
        Some(_) => code::INVALID_VALUE,
    }
}

/// `cuMemGetAllocationPropertiesFromHandle(properties, handle)`.
pub unsafe fn properties(call: &Call) -> i32 {
    let [place, handle] = call.args();
    let Some(id) = id_of(handle) else { return call.forward() };
    let memory = memory();
    match memory.buffers.get(&id).filter(|_| place != 0) {
        // SAFETY: the second argument is the handle.
        Some(buffer) if buffer.imported => unsafe { forward_handle(call, &memory, 1) },
        // SAFETY: the application's place for the properties.
        Some(buffer) => unsafe { give(place, buffer.asked) },
        None => code::INVALID_VALUE,
    }
}
