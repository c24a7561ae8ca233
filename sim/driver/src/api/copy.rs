//! Copies and fills.

use std::sync::Arc;

use crate::abi::{In, entry_points};
use crate::context::Context;
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, Result, ensure, valid};
use crate::space::{Region, space};
use crate::stream::Stream;
use crate::table::Handle;
use crate::work::{Extent, Side, Transfer, Work};

/// An asynchronous copy from pageable memory is staged up to this size, and is synchronous above it.
const STAGING: u64 = 1 << 20;

// `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

/// The stream of a call that names one. `None` is for the synchronous calls.
type Order = Option<Handle>;

/// One side of a copy as the caller gave it.
#[derive(Clone, Copy)]
struct Operand {
    kind: u32,
    address: u64,
    row_pitch: u64,
    slice_pitch: u64,
}

/// An operand that has passed the checks which the driver makes at the call.
struct Checked {
    side: Side,
    on_host: bool,
    sync_memops: bool,
}

impl Operand {
    fn linear(kind: u32, address: u64) -> Self {
        Self { kind, address, row_pitch: 0, slice_pitch: 0 }
    }

    /// The distance from the first byte to just after the last.
    fn span(self, extent: Extent) -> Option<u64> {
        let slice = (extent.rows - 1).checked_mul(self.row_pitch)?.checked_add(extent.width)?;
        let apart =
            (extent.rows == 1 || self.row_pitch >= extent.width) && (extent.slices == 1 || self.slice_pitch >= slice);
        (extent.slices - 1).checked_mul(self.slice_pitch)?.checked_add(slice).filter(|_| apart)
    }

    fn check(self, extent: Extent, write: bool) -> Result<Checked> {
        let Self { kind, address, row_pitch, slice_pitch } = self;
        let span = self.span(extent).ok_or(INVALID_VALUE)?;
        let space = space();
        let region = space.region(address);
        let pageable = region.is_none() && kind != DEVICE && !space.is_device_address(address);
        valid(if pageable { address != 0 } else { space.copyable(address, span, write) })?;
        valid(kind != HOST || region.and_then(Region::block).is_none())?;
        Ok(Checked {
            side: Side { address, row_pitch, slice_pitch, pageable },
            on_host: region.is_none_or(|region| region.block().is_none()),
            sync_memops: region.is_some_and(|region| region.sync_memops),
        })
    }
}

fn is_empty(extent: Extent) -> bool {
    extent.width == 0 || extent.rows == 0 || extent.slices == 0
}

fn copy(to: Operand, from: Operand, extent: Extent, order: Order) -> Result {
    let stream = Stream::get(order.unwrap_or(0))?;
    if is_empty(extent) {
        return Ok(());
    }
    let (to, from) = (to.check(extent, true)?, from.check(extent, false)?);
    let mut transfer = Transfer { to: to.side, from: from.side, extent, staged: None };
    let waits = match order {
        // Between two places in device memory even the "synchronous" copy returns early.
        None => to.on_host || from.on_host || to.sync_memops || from.sync_memops,
        Some(_) if stream.capturing().is_some() => false,
        Some(_) if to.side.pageable || (to.on_host && from.on_host) => true,
        Some(_) if from.side.pageable && (extent.rows, extent.slices) == (1, 1) && extent.width <= STAGING => {
            // SAFETY: the application vouches for the host memory that it asks us to copy.
            let bytes = unsafe { std::slice::from_raw_parts(from.side.address as *const u8, extent.width as usize) };
            transfer.from.address = transfer.staged.insert(Arc::from(bytes)).as_ptr() as u64;
            false
        }
        Some(_) => from.side.pageable,
    };
    queue(&stream, Work::Copy(transfer), waits, order, [to.side.address, from.side.address])
}

/// Queues a copy or a fill of the memory at `addresses`, and perhaps waits for it.
fn queue(stream: &Arc<Stream>, work: Work, waits: bool, order: Order, addresses: [u64; 2]) -> Result {
    if waits {
        return stream.run(work);
    }
    stream.submit(work)?;
    for address in addresses.into_iter().filter(|_| order.is_none()) {
        let end = stream.end();
        if let Some(region) = space().region_mut(address) {
            region.unfinished = Some(Arc::new(move || end.wait()));
        }
    }
    Ok(())
}

fn linear(to: (u32, u64), from: (u32, u64), len: u64, order: Order) -> Result {
    let extent = Extent { width: len, rows: 1, slices: 1 };
    copy(Operand::linear(to.0, to.1), Operand::linear(from.0, from.1), extent, order)
}

fn peer(to: (u64, Handle), from: (u64, Handle), len: u64, order: Order) -> Result {
    Context::get(to.1).and(Context::get(from.1))?;
    linear((DEVICE, to.0), (DEVICE, from.0), len, order)
}

/// Fills `rows` of `count` elements with `value`, whose type gives the elements' size.
fn fill<T: Into<u32>>(address: u64, pitch: u64, value: T, count: u64, rows: u64, order: Order) -> Result {
    let (stream, size) = (Stream::get(order.unwrap_or(0))?, size_of::<T>() as u64);
    let extent = Extent { width: count.checked_mul(size).ok_or(INVALID_VALUE)?, rows, slices: 1 };
    if is_empty(extent) {
        return Ok(());
    }
    valid(address.is_multiple_of(size) && (rows == 1 || pitch.is_multiple_of(size)))?;
    let to = Operand { row_pitch: pitch, ..Operand::linear(DEVICE, address) }.check(extent, true)?;
    let work = Work::Fill { to: to.side, extent, value: value.into(), size };
    queue(&stream, work, order.is_none() && (to.on_host || to.sync_memops), order, [address; 2])
}

/// The fields that name the memory on one side of a 2-D or 3-D copy.
#[repr(C)]
struct Place {
    kind: u32,
    host: u64,
    device: u64,
    array: u64,
}

impl Place {
    fn operand(&self, [x, y, z]: [u64; 3], row_pitch: u64, rows: u64) -> Result<Operand> {
        ensure(self.kind != ARRAY, NOT_SUPPORTED)?;
        valid([HOST, DEVICE, UNIFIED].contains(&self.kind))?;
        let base = if self.kind == HOST { self.host } else { self.device };
        let operand = || {
            let slice_pitch = row_pitch.checked_mul(rows)?;
            let offset = z.checked_mul(slice_pitch)?.checked_add(y.checked_mul(row_pitch)?)?.checked_add(x)?;
            Some(Operand { kind: self.kind, address: base.checked_add(offset)?, row_pitch, slice_pitch })
        };
        operand().ok_or(INVALID_VALUE)
    }
}

#[repr(C)]
struct Side2D {
    origin: [u64; 2],
    place: Place,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2D {
    from: Side2D,
    to: Side2D,
    width: u64,
    rows: u64,
}

#[repr(C)]
struct Side3D {
    origin: [u64; 3],
    level: u64,
    place: Place,
    context: Handle,
    pitch: u64,
    rows: u64,
}

/// `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
struct Copy3D {
    from: Side3D,
    to: Side3D,
    size: [u64; 3],
}

const _: () = assert!(size_of::<Copy2D>() == 128 && size_of::<Copy3D>() == 200);

fn copy_2d(given: &In<Copy2D>, order: Order) -> Result {
    let Copy2D { from, to, width, rows } = given.get()?;
    let operand = |side: Side2D| side.place.operand([side.origin[0], side.origin[1], 0], side.pitch, 0);
    copy(operand(to)?, operand(from)?, Extent { width, rows, slices: 1 }, order)
}

fn copy_3d(given: &In<Copy3D>, order: Order) -> Result {
    let Copy3D { from, to, size: [width, rows, slices] } = given.get()?;
    let operand = |side: Side3D| side.place.operand(side.origin, side.pitch, side.rows);
    copy(operand(to)?, operand(from)?, Extent { width, rows, slices }, order)
}

entry_points! {
    EXPORTS: Gated;

    fn cuMemcpy @ 4000 | cuMemcpy_ptds @ 7000: (to: u64, from: u64, len: u64) {
        linear((UNIFIED, to), (UNIFIED, from), len, None)
    }

    fn cuMemcpyAsync @ 4000 | cuMemcpyAsync_ptsz @ 7000: (to: u64, from: u64, len: u64, stream: Handle) {
        linear((UNIFIED, to), (UNIFIED, from), len, Some(stream))
    }

    fn cuMemcpyHtoD_v2 @ 3020 | cuMemcpyHtoD_v2_ptds @ 7000: (to: u64, from: u64, len: u64) {
        linear((DEVICE, to), (HOST, from), len, None)
    }

    fn cuMemcpyHtoDAsync_v2 @ 3020 | cuMemcpyHtoDAsync_v2_ptsz @ 7000: (to: u64, from: u64, len: u64, stream: Handle) {
        linear((DEVICE, to), (HOST, from), len, Some(stream))
    }

    fn cuMemcpyDtoH_v2 @ 3020 | cuMemcpyDtoH_v2_ptds @ 7000: (to: u64, from: u64, len: u64) {
        linear((HOST, to), (DEVICE, from), len, None)
    }

    fn cuMemcpyDtoHAsync_v2 @ 3020 | cuMemcpyDtoHAsync_v2_ptsz @ 7000: (to: u64, from: u64, len: u64, stream: Handle) {
        linear((HOST, to), (DEVICE, from), len, Some(stream))
    }

    fn cuMemcpyDtoD_v2 @ 3020 | cuMemcpyDtoD_v2_ptds @ 7000: (to: u64, from: u64, len: u64) {
        linear((DEVICE, to), (DEVICE, from), len, None)
    }

    fn cuMemcpyDtoDAsync_v2 @ 3020 | cuMemcpyDtoDAsync_v2_ptsz @ 7000: (to: u64, from: u64, len: u64, stream: Handle) {
        linear((DEVICE, to), (DEVICE, from), len, Some(stream))
    }

    fn cuMemcpyPeer @ 4000 | cuMemcpyPeer_ptds @ 7000:
        (to: u64, to_context: Handle, from: u64, from_context: Handle, len: u64) {
        peer((to, to_context), (from, from_context), len, None)
    }

    fn cuMemcpyPeerAsync @ 4000 | cuMemcpyPeerAsync_ptsz @ 7000:
        (to: u64, to_context: Handle, from: u64, from_context: Handle, len: u64, stream: Handle) {
        peer((to, to_context), (from, from_context), len, Some(stream))
    }

    fn cuMemcpy2D_v2 @ 3020 | cuMemcpy2D_v2_ptds @ 7000
        | cuMemcpy2DUnaligned_v2 @ 3020 | cuMemcpy2DUnaligned_v2_ptds @ 7000: (given: In<Copy2D>) {
        copy_2d(&given, None)
    }

    fn cuMemcpy2DAsync_v2 @ 3020 | cuMemcpy2DAsync_v2_ptsz @ 7000: (given: In<Copy2D>, stream: Handle) {
        copy_2d(&given, Some(stream))
    }

    fn cuMemcpy3D_v2 @ 3020 | cuMemcpy3D_v2_ptds @ 7000 | cuMemcpy3DPeer @ 4000 | cuMemcpy3DPeer_ptds @ 7000:
        (given: In<Copy3D>) {
        copy_3d(&given, None)
    }

    fn cuMemcpy3DAsync_v2 @ 3020 | cuMemcpy3DAsync_v2_ptsz @ 7000
        | cuMemcpy3DPeerAsync @ 4000 | cuMemcpy3DPeerAsync_ptsz @ 7000: (given: In<Copy3D>, stream: Handle) {
        copy_3d(&given, Some(stream))
    }

    fn cuMemsetD8_v2 @ 3020 | cuMemsetD8_v2_ptds @ 7000: (to: u64, value: u8, count: u64) {
        fill(to, 0, value, count, 1, None)
    }

    fn cuMemsetD8Async @ 3020 | cuMemsetD8Async_ptsz @ 7000: (to: u64, value: u8, count: u64, stream: Handle) {
        fill(to, 0, value, count, 1, Some(stream))
    }

    fn cuMemsetD16_v2 @ 3020 | cuMemsetD16_v2_ptds @ 7000: (to: u64, value: u16, count: u64) {
        fill(to, 0, value, count, 1, None)
    }

    fn cuMemsetD16Async @ 3020 | cuMemsetD16Async_ptsz @ 7000: (to: u64, value: u16, count: u64, stream: Handle) {
        fill(to, 0, value, count, 1, Some(stream))
    }

    fn cuMemsetD32_v2 @ 3020 | cuMemsetD32_v2_ptds @ 7000: (to: u64, value: u32, count: u64) {
        fill(to, 0, value, count, 1, None)
    }

    fn cuMemsetD32Async @ 3020 | cuMemsetD32Async_ptsz @ 7000: (to: u64, value: u32, count: u64, stream: Handle) {
        fill(to, 0, value, count, 1, Some(stream))
    }

    fn cuMemsetD2D8_v2 @ 3020 | cuMemsetD2D8_v2_ptds @ 7000: (to: u64, pitch: u64, value: u8, count: u64, rows: u64) {
        fill(to, pitch, value, count, rows, None)
    }

    fn cuMemsetD2D8Async @ 3020 | cuMemsetD2D8Async_ptsz @ 7000:
        (to: u64, pitch: u64, value: u8, count: u64, rows: u64, stream: Handle) {
        fill(to, pitch, value, count, rows, Some(stream))
    }

    fn cuMemsetD2D16_v2 @ 3020 | cuMemsetD2D16_v2_ptds @ 7000:
        (to: u64, pitch: u64, value: u16, count: u64, rows: u64) {
        fill(to, pitch, value, count, rows, None)
    }

    fn cuMemsetD2D16Async @ 3020 | cuMemsetD2D16Async_ptsz @ 7000:
        (to: u64, pitch: u64, value: u16, count: u64, rows: u64, stream: Handle) {
        fill(to, pitch, value, count, rows, Some(stream))
    }

    fn cuMemsetD2D32_v2 @ 3020 | cuMemsetD2D32_v2_ptds @ 7000:
        (to: u64, pitch: u64, value: u32, count: u64, rows: u64) {
        fill(to, pitch, value, count, rows, None)
    }

    fn cuMemsetD2D32Async @ 3020 | cuMemsetD2D32Async_ptsz @ 7000:
        (to: u64, pitch: u64, value: u32, count: u64, rows: u64, stream: Handle) {
        fill(to, pitch, value, count, rows, Some(stream))
    }
}
