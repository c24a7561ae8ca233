//! Questions about addresses. The driver would answer them for padded VMM memory; the application expects the answers
//! for what it allocated.

use gpunap_driver::code;

use super::give;
use crate::memory::{Allocation, memory};
use crate::route::Call;

const CONTEXT: i32 = 1;
const SYNC_MEMOPS: i32 = 6;
const LEGACY_IPC_CAPABLE: i32 = 10;
const RANGE_START: i32 = 11;
const RANGE_SIZE: i32 = 12;
const ALLOWED_HANDLE_TYPES: i32 = 14;

/// An address that no allocation has. Questions about padding are asked about this, to get the driver's own refusal.
const NOWHERE: u64 = 1;

/// `cuMemGetAddressRange(base, size, address)`.
pub unsafe fn address_range(call: &Call) -> i32 {
    let [base, size, address] = call.args();
    // SAFETY: the places are the application's, and any address may be asked about.
    unsafe {
        answer(call, 2, address, |start, allocation| {
            give(base, start);
            give(size, allocation.size);
        })
    }
}

/// `cuPointerGetAttribute(data, attribute, address)`.
pub unsafe fn attribute(call: &Call) -> i32 {
    let [data, attribute, address] = call.args();
    // SAFETY: the driver has just written this attribute there.
    unsafe { answer(call, 2, address, |start, allocation| correct(attribute as i32, data, start, allocation)) }
}

/// `cuPointerGetAttributes(count, attributes, data, address)`.
pub unsafe fn attributes(call: &Call) -> i32 {
    let [count, attributes, data, address] = call.args();
    // SAFETY: the driver has just read both lists, and written each attribute to its place.
    unsafe {
        answer(call, 3, address, |start, allocation| {
            for index in 0..count as u32 as usize {
                correct(*(attributes as *const i32).add(index), *(data as *const u64).add(index), start, allocation);
            }
        })
    }
}

/// `cuPointerSetAttribute(value, attribute, address)`. VMM memory refuses the only attribute that can be set.
pub unsafe fn set_attribute(call: &Call) -> i32 {
    let [value, attribute, address] = call.args();
    let mut memory = memory();
    let start =
        memory.allocation_at(address).map(|(start, _)| start).filter(|_| attribute as i32 == SYNC_MEMOPS && value != 0);
    let Some(allocation) = start.and_then(|start| memory.mappings.get_mut(&start)?.allocation.as_mut()) else {
        drop(memory);
        return call.forward();
    };
    // SAFETY: the application's value, which is at least a byte.
    allocation.sync_memops = unsafe { *(value as *const u8) } != 0;
    code::SUCCESS
}

/// Has the driver answer, and then corrects the answer if it is about a tracked allocation.
///
/// # Safety
/// Argument `index` of the call must be `address`.
unsafe fn answer(call: &Call, index: usize, address: u64, correct: impl FnOnce(u64, &Allocation)) -> i32 {
    let in_padding =
        memory().allocation_at(address).is_some_and(|(start, allocation)| address - start >= allocation.size);
    // SAFETY: any address may be asked about.
    let result = unsafe { call.forward_with(index, if in_padding { NOWHERE } else { address }) };
    if let Some((start, allocation)) =
        memory().allocation_at(address).filter(|_| result == code::SUCCESS && !in_padding)
    {
        correct(start, allocation);
    }
    result
}

/// # Safety
/// `place` must be where the driver has written `attribute`.
unsafe fn correct(attribute: i32, place: u64, start: u64, allocation: &Allocation) {
    // SAFETY: no write is wider than the driver's. Flags get one byte: that is the whole of a bool, and the low end
    // of an int that holds 0 or 1.
    unsafe {
        match attribute {
            CONTEXT => give(place, allocation.context.raw()),
            RANGE_START => give(place, start),
            RANGE_SIZE => give(place, allocation.size),
            SYNC_MEMOPS => give(place, u8::from(allocation.sync_memops)),
            LEGACY_IPC_CAPABLE => give(place, u8::from(allocation.opened == 0)),
            ALLOWED_HANDLE_TYPES => give(place, 0u8),
            _ => code::SUCCESS,
        };
    }
}
