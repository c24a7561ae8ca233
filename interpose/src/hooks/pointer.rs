//! Questions about addresses. The driver would answer them for padded VMM memory; the application expects the answers
//! for what it allocated.

use gpunap_driver::code;

use super::{capture, code_of, give, written};
use crate::call::Call;
use crate::memory::{Buffer, Mapping, Memory, memory};

const CONTEXT: i32 = 1;
const HOST_POINTER: i32 = 4;
const SYNC_MEMOPS: i32 = 6;
const LEGACY_IPC_CAPABLE: i32 = 10;
const RANGE_START: i32 = 11;
const RANGE_SIZE: i32 = 12;
const ALLOWED_HANDLE_TYPES: i32 = 14;
const RDMA_CAPABLE: i32 = 15;
const ACCESS_FLAGS: i32 = 16;
const DECOMPRESS_CAPABLE: i32 = 21;
const READ_WRITE: u8 = 3;

/// An address that no allocation has. Questions about padding are asked about this, to get the driver's own refusal.
const NOWHERE: u64 = 1;

/// `cuMemGetAddressRange(base, size, address)`.
pub unsafe fn address_range(call: &Call) -> i32 {
    let [base, size, address] = call.args();
    // SAFETY: the places are the application's, and any address may be asked about.
    unsafe {
        answer(call, 2, address, |start, mapping, _| {
            if let Some(allocation) = &mapping.allocation {
                give(base, start);
                give(size, allocation.size);
            }
        })
    }
}

/// `cuPointerGetAttribute(data, attribute, address)`.
pub unsafe fn attribute(call: &Call) -> i32 {
    let [data, attribute, address] = call.args();
    // SAFETY: the driver has just written this attribute there.
    unsafe {
        answer(call, 2, address, |start, mapping, buffer| correct(attribute as i32, data, start, mapping, buffer))
    }
}

/// `cuPointerGetAttributes(count, attributes, data, address)`.
pub unsafe fn attributes(call: &Call) -> i32 {
    let [count, attributes, data, address] = call.args();
    // SAFETY: used only once the driver has read both lists, and written each attribute to its place.
    let entry = |index| unsafe { (*(attributes as *const i32).add(index), *(data as *const u64).add(index)) };
    let entries = || (0..count as u32 as usize).map(entry);
    // SAFETY: as above.
    unsafe {
        let result = answer(call, 3, address, |start, mapping, buffer| {
            entries().for_each(|(attribute, place)| correct(attribute, place, start, mapping, buffer));
        });
        if result == code::SUCCESS {
            // The driver takes an address that it does not know for a host pointer, and repeats it.
            let repeated =
                entries().filter(|&(attribute, place)| attribute == HOST_POINTER && written(place) == NOWHERE);
            repeated.for_each(|(_, place)| _ = give(place, address));
        }
        result
    }
}

/// `cuPointerSetAttribute(value, attribute, address)`. VMM memory refuses the only attribute that can be set.
pub unsafe fn set_attribute(call: &Call) -> i32 {
    let [value, attribute, address] = call.args();
    let mut memory = memory();
    if is_padding(&memory, address) {
        // SAFETY: any address may be named.
        return unsafe { call.forward_with(2, NOWHERE) };
    }
    let Some(allocation) = memory.allocation_at_mut(address).filter(|_| attribute as i32 == SYNC_MEMOPS && value != 0)
    else {
        drop(memory);
        return call.forward();
    };
    // SAFETY: the application's value, which the driver too reads as an int.
    allocation.sync_memops = unsafe { (value as *const u32).read_unaligned() } != 0;
    let unfinished = allocation.sync_memops.then(|| std::mem::take(&mut allocation.unfinished));
    drop(memory);
    code_of(unfinished.map_or(Ok(()), |unfinished| capture::relaxed(|| unfinished.wait())))
}

fn is_padding(memory: &Memory, address: u64) -> bool {
    memory.allocation_at(address).is_some_and(|(start, allocation)| address - start >= allocation.size)
}

/// Has the driver answer, and then corrects the answer if it is about tracked memory, given the mapping's start.
///
/// # Safety
/// Argument `index` of the call must be `address`.
unsafe fn answer(call: &Call, index: usize, address: u64, correct: impl FnOnce(u64, &Mapping, &Buffer)) -> i32 {
    let in_padding = is_padding(&memory(), address);
    // SAFETY: any address may be asked about.
    let result = unsafe { call.forward_with(index, if in_padding { NOWHERE } else { address }) };
    let memory = memory();
    if let Some((start, mapping)) = memory.mapping_at(address).filter(|_| result == code::SUCCESS && !in_padding)
        && let Some(buffer) = memory.buffers.get(&mapping.buffer)
    {
        correct(start, mapping, buffer);
    }
    result
}

/// # Safety
/// `place` must be where the driver has written `attribute`.
unsafe fn correct(attribute: i32, place: u64, start: u64, mapping: &Mapping, buffer: &Buffer) {
    // SAFETY: no write is wider than the driver's. Flags get one byte: that is the whole of a bool, and the low end
    // of an int that holds a small number.
    unsafe {
        match (attribute, &mapping.allocation) {
            (CONTEXT, Some(allocation)) => give(place, allocation.context.raw()),
            (RANGE_START, Some(_)) => give(place, start),
            (RANGE_SIZE, Some(allocation)) => give(place, allocation.size),
            (SYNC_MEMOPS, Some(allocation)) => give(place, u8::from(allocation.sync_memops)),
            (LEGACY_IPC_CAPABLE, Some(allocation)) => give(place, u8::from(allocation.opened == 0)),
            // VMM access goes by the current context's device, and an allocation's does not need one.
            (ACCESS_FLAGS, Some(_)) if gpunap_driver::Context::current().is_none() => give(place, READ_WRITE),
            (ALLOWED_HANDLE_TYPES, Some(_)) => give(place, 0u8),
            // The application's own VMM memory may have been made with more abilities than it asked for.
            (ALLOWED_HANDLE_TYPES, None) => give(place, buffer.asked.handle_types as u8),
            (RDMA_CAPABLE, None) if buffer.asked.rdma == 0 => give(place, 0u8),
            (DECOMPRESS_CAPABLE, None) if !buffer.imported => give(place, u8::from(buffer.asked.usage != 0)),
            (RDMA_CAPABLE | DECOMPRESS_CAPABLE, Some(allocation)) if allocation.opened > 0 => give(place, 0u8),
            // The driver says so of its allocations even on a GPU that has no such engine.
            (DECOMPRESS_CAPABLE, Some(_)) if buffer.properties.usage == 0 => give(place, 1u8),
            _ => code::SUCCESS,
        };
    }
}
