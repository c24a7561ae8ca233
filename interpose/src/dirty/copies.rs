//! Copies, fills and stream writes, whose arguments say what they write.

use gpunap_protocol::dirty::Source;
use gpunap_shadow::{Stride, Tier, Write};

use super::event::Event;
use super::journal::note;
use super::read;
use crate::call::Call;

const ODD_SHAPE: Event = Event::Blind("copies of a shape that gpunap does not follow", Tier::Unknown);

/// One side of a `CUDA_MEMCPY3D` or `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Side {
    origin: [u64; 3],
    level: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    context: u64,
    pitch: u64,
    height: u64,
}

/// `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Copy3d {
    from: Side,
    to: Side,
    extent: [u64; 3],
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct FlatSide {
    origin: [u64; 2],
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Fill {
    to: u64,
    pitch: u64,
    value: u32,
    element: u32,
    width: u64,
    height: u64,
}

/// `CUmemcpy3DOperand`, as it is for a pointer.
#[repr(C)]
struct Operand {
    kind: u32,
    address: u64,
    row_length: u64,
    layer_height: u64,
    hint: u64,
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
struct BatchedCopy {
    from: Operand,
    to: Operand,
    extent: [u64; 3],
    order_and_flags: [u32; 2],
}

const _: () = assert!(size_of::<Copy3d>() == 200 && size_of::<FlatSide>() == 56);
const _: () = assert!(size_of::<Fill>() == 40 && size_of::<BatchedCopy>() == 112);

/// A box of `width` bytes, `height` rows and `depth` layers at `origin`, in layers of `rows` rows of `pitch` bytes.
fn block(base: u64, origin: [u64; 3], pitch: u64, rows: u64, [width, height, depth]: [u64; 3]) -> Option<Write> {
    let [x, y, z] = origin;
    let is_layered = depth > 1 || z > 0;
    if (is_layered || height > 1 || y > 0) && pitch < width || is_layered && rows < height {
        return None;
    }
    let layer = if is_layered { pitch.checked_mul(rows)? } else { 0 };
    let start = base.checked_add(x)?.checked_add(y.checked_mul(pitch)?)?.checked_add(z.checked_mul(layer)?)?;
    Some(Write::strided(
        start,
        width,
        &mut [Stride { step: pitch, count: height }, Stride { step: layer, count: depth }],
    ))
}

fn event(source: Source, write: Option<Write>) -> Event {
    write.map_or(ODD_SHAPE, |write| Event::Write(source, write))
}

impl Copy3d {
    pub(super) fn event(&self) -> Event {
        const HOST: u32 = 1;
        const ARRAY: u32 = 3;
        let Side { origin, memory_type, host, device, pitch, height, .. } = self.to;
        let write = match memory_type {
            ARRAY => Some(Write::contiguous(0, 0)),
            // With unified addresses the driver may go by the pointer and not by the type.
            HOST => block(host, origin, pitch, height, self.extent),
            _ => block(device, origin, pitch, height, self.extent),
        };
        event(Source::Copy, write)
    }
}

impl Fill {
    pub(super) fn event(&self) -> Event {
        let extent = [self.width.saturating_mul(self.element.into()), self.height.max(1), 1];
        event(Source::Fill, block(self.to, [0; 3], self.pitch, 0, extent))
    }
}

/// A copy whose first argument is its destination, and whose argument `SIZE` is its size.
pub fn linear<const SIZE: usize>(call: &Call) {
    let arguments = call.args::<6>();
    note(Event::Write(Source::Copy, Write::contiguous(arguments[0], arguments[SIZE])));
}

/// `cuMemcpy2D(description, ...)`.
pub unsafe fn flat(call: &Call) {
    let [description] = call.args();
    // SAFETY: the driver has read it: two sides, the width and the height.
    let ([_, to], [width, height]) = unsafe { (read::<[FlatSide; 2]>(description), read(description + 112)) };
    let FlatSide { origin: [x, y], memory_type, host, device, pitch, .. } = to;
    let to = Side { origin: [x, y, 0], memory_type, host, device, pitch, ..Side::default() };
    note(Copy3d { from: Side::default(), to, extent: [width, height, 1] }.event());
}

/// `cuMemcpy3D(description, ...)` and `cuMemcpy3DPeer`.
pub unsafe fn solid(call: &Call) {
    // SAFETY: the driver has read it.
    note(unsafe { read::<Copy3d>(call.args::<1>()[0]) }.event());
}

/// `cuMemcpyBatchAsync(destinations, sources, sizes, count, ...)`.
pub unsafe fn batch(call: &Call) {
    let [to, _, sizes, count] = call.args();
    for at in (0..count).map(|index| 8 * index) {
        // SAFETY: the driver has read both lists.
        note(Event::Write(Source::Copy, unsafe { Write::contiguous(read(to + at), read(sizes + at)) }));
    }
}

/// `cuMemcpy3DBatchAsync(count, copies, ...)`.
pub unsafe fn solid_batch(call: &Call) {
    const POINTER: u32 = 1;
    const ARRAY: u32 = 2;
    let [count, list] = call.args();
    for index in 0..count {
        // SAFETY: the driver has read the list.
        let BatchedCopy { from, to, extent, .. } = unsafe { read(list + index * size_of::<BatchedCopy>() as u64) };
        let or_tight = |given: u64, tight: u64| if given == 0 { tight } else { given };
        let (pitch, rows) = (or_tight(to.row_length, extent[0]), or_tight(to.layer_height, extent[1]));
        // A copy from an array counts in that array's elements.
        let write = match (from.kind, to.kind) {
            (POINTER, POINTER) => block(to.address, [0; 3], pitch, rows, extent),
            (_, ARRAY) => Some(Write::contiguous(0, 0)),
            _ => None,
        };
        note(event(Source::Copy, write));
    }
}

/// `cuMemsetD8(address, value, count, ...)` and its kin, for elements of `BYTES`.
pub fn fill<const BYTES: u32>(call: &Call) {
    let [to, _, width] = call.args();
    note(Fill { to, element: BYTES, width, ..Fill::default() }.event());
}

/// `cuMemsetD2D8(address, pitch, value, width, height, ...)` and its kin, for elements of `BYTES`.
pub fn fill_flat<const BYTES: u32>(call: &Call) {
    let [to, pitch, _, width, height] = call.args();
    note(Fill { to, pitch, value: 0, element: BYTES, width, height }.event());
}

/// `cuStreamWriteValue32(stream, address, ...)` and `cuStreamWriteValue64`, for a value of `BYTES`.
pub fn value<const BYTES: u64>(call: &Call) {
    note(Event::Write(Source::Fill, Write::contiguous(call.args::<2>()[1], BYTES)));
}

/// `cuStreamBatchMemOp(stream, count, operations, flags)`.
pub unsafe fn operations(call: &Call) {
    const WRITE_32: u32 = 2;
    const WRITE_64: u32 = 5;
    const WAITS_AND_BARRIERS: [u32; 4] = [1, 3, 4, 6];
    let [_, count, list] = call.args();
    for at in (0..u64::from(count as u32)).map(|index| list + 48 * index) {
        // SAFETY: the driver has read the list. An operation begins with its type, and a write's address is next.
        unsafe {
            match read(at) {
                WRITE_32 => note(Event::Write(Source::Fill, Write::contiguous(read(at + 8), 4))),
                WRITE_64 => note(Event::Write(Source::Fill, Write::contiguous(read(at + 8), 8))),
                other if WAITS_AND_BARRIERS.contains(&other) => {}
                _ => super::unmodelled(call),
            }
        }
    }
}
