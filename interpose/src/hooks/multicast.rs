//! Multicast objects and logical endpoints. Other devices write to the physical memory that is bound to one.

use gpunap_driver::{Context, Device, code};

use super::hide::{hidden, hides_any};
use super::vmm::id_of;
use super::written;
use crate::call::Call;
use crate::memory::{Holder, Memory, Object, Part, Tie, memory};

/// `cuMulticastCreate(handle, properties)`.
pub unsafe fn create(call: &Call) -> i32 {
    let [place, properties] = call.args();
    // SAFETY: the application's properties, which start with a count, a size and the handle types.
    let handle_types = unsafe { (properties as *const [u64; 3]).as_ref() }.map_or(0, |words| words[2]);
    if hidden().multicast || hides_any(handle_types as u32) {
        return code::NOT_SUPPORTED;
    }
    let result = call.forward();
    if result == code::SUCCESS {
        // SAFETY: the call has succeeded.
        let (handle, foreign) = (unsafe { written(place) }, &mut memory().foreign);
        foreign.import(handle);
        foreign.note_multicast(handle);
    }
    result
}

/// `cuMulticastAddDevice(handle, device)`. It shows that an imported handle is a multicast object's.
pub unsafe fn add_device(call: &Call) -> i32 {
    let [handle] = call.args();
    let result = if id_of(handle).is_some() { code::INVALID_VALUE } else { call.forward() };
    if result == code::SUCCESS {
        memory().foreign.note_multicast(handle);
    }
    result
}

/// `cuLogicalEndpointCreate(id, properties)` and `cuLogicalEndpointImport(id, handle, type)`.
pub unsafe fn open_endpoint(call: &Call) -> i32 {
    let result = if hidden().fabric { code::NOT_SUPPORTED } else { call.forward() };
    memory().pins.endpoints.extend((result == code::SUCCESS).then_some(call.args::<1>()[0] as u32));
    result
}

/// `cuLogicalEndpointDestroy(id)`.
pub unsafe fn destroy_endpoint(call: &Call) -> i32 {
    let (result, id) = (call.forward(), call.args::<1>()[0] as u32);
    if result == code::SUCCESS {
        let pins = &mut memory().pins;
        pins.endpoints.remove(&id);
        pins.unbind(Object::Endpoint(id), |_, _| true);
    }
    result
}

fn object_of(call: &Call) -> Object {
    let [first] = call.args();
    if call.name().starts_with("cuMulticast") { Object::Multicast(first) } else { Object::Endpoint(first as u32) }
}

/// The index of a binding call's offset. The first versions of the multicast calls name no device before it.
fn offset_index(call: &Call) -> usize {
    if matches!(call.name(), "cuMulticastBindMem" | "cuMulticastBindAddr") { 1 } else { 2 }
}

/// `cuMulticastBindMem(object, [device], offset, handle, ...)` and `cuLogicalEndpointBindMem`.
pub unsafe fn bind_handle(call: &Call) -> i32 {
    let index = offset_index(call) + 1;
    let Some(id) = id_of(call.args::<4>()[index]) else { return note_binding(call, call.forward(), Vec::new()) };
    // The call waits until every device has joined, so the ledger is not held across it.
    let Some(handle) = memory().buffers.get(&id).and_then(|buffer| Some(buffer.physical.as_ref()?.raw())) else {
        return code::INVALID_VALUE;
    };
    // SAFETY: one handle for another.
    note_binding(call, unsafe { call.forward_with(index, handle) }, vec![Part::Buffer(id)])
}

/// `cuMulticastBindAddr(object, [device], offset, address, size, flags)` and `cuLogicalEndpointBindAddr`.
pub unsafe fn bind_address(call: &Call) -> i32 {
    let (args, index) = (call.args::<5>(), offset_index(call));
    let parts = memory().parts(args[index + 1], args[index + 2]);
    note_binding(call, call.forward(), parts)
}

fn note_binding(call: &Call, result: i32, parts: Vec<Part>) -> i32 {
    if result == code::SUCCESS {
        let (args, index, object, memory) = (call.args::<3>(), offset_index(call), object_of(call), &mut *memory());
        let device = if index == 2 { Device(args[1] as i32) } else { device_of(memory, &parts) };
        let tie = match object {
            Object::Multicast(handle) => {
                memory.foreign.note_multicast(handle);
                Tie::Multicast
            }
            Object::Endpoint(_) => Tie::Endpoint,
        };
        memory.pin(Holder::Binding(object, device, args[index]), tie, parts);
    }
    result
}

/// Where memory is. A wrong guess only makes its binding last until the object's end.
fn device_of(memory: &Memory, parts: &[Part]) -> Device {
    let buffer = parts.iter().find_map(|part| if let Part::Buffer(id) = part { memory.buffers.get(id) } else { None });
    let own = buffer.filter(|buffer| !buffer.imported).map(|buffer| buffer.device);
    let imported = || Some(Device(buffer?.physical.as_ref()?.properties().ok()?.location.id));
    own.or_else(imported).or_else(|| Some(Context::current()?.1)).unwrap_or(Device(-1))
}

/// `cuMulticastUnbind(object, device, offset, size)` and `cuLogicalEndpointUnbind`.
pub unsafe fn unbind(call: &Call) -> i32 {
    let [_, device, offset, size] = call.args();
    // Held across the call, so that a new binding at the same place is not struck out in place of this one.
    let mut memory = memory();
    let result = call.forward();
    if result == code::SUCCESS {
        let range = offset..offset.saturating_add(size);
        memory.pins.unbind(object_of(call), |on, at| on.0 == device as i32 && range.contains(&at));
    }
    result
}
