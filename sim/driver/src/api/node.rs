//! Looking at the nodes of a captured graph, and changing those of an executable one.

use std::mem::discriminant;
use std::sync::Arc;

use super::graph::{EXECUTABLES, GRAPHS, NODES, Node, work_of};
use super::module::pack;
use crate::abi::{In, Out, entry_points};
use crate::error::{Error, INVALID_VALUE, Result, ensure};
use crate::module::{FUNCTIONS, Launch};
use crate::table::Handle;
use crate::work::{Side, Transfer, Work};

/// `CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE`.
const UPDATE_FAILURE: Error = Error(910);

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelNode<Pointers, Extra> {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    pointers: Pointers,
    extra: Extra,
    kernel: Handle,
    context: Handle,
}

/// One side of a `CUDA_MEMCPY3D`, in words.
fn operand(side: Side) -> [u64; 11] {
    const UNIFIED: u64 = 4;
    [0, 0, 0, 0, UNIFIED, 0, side.address, 0, 0, side.row_pitch, side.slice_pitch / side.row_pitch.max(1)]
}

fn node(handle: Handle) -> Result<Arc<Node>> {
    NODES.get(handle).map_err(|_| INVALID_VALUE)
}

/// Changes a copy of an executable's work, and then puts that in its place.
fn change(executable: Handle, edit: impl FnOnce(&mut [(Handle, Work)]) -> Result) -> Result {
    let mut work = EXECUTABLES.get(executable).map_err(|_| INVALID_VALUE)?.to_vec();
    edit(&mut work).map(|()| EXECUTABLES.insert(executable, Arc::new(work)))
}

entry_points! {
    EXPORTS: Gated;

    fn cuGraphGetNodes @ 10000: (graph: Handle, out: Out<Handle>, count: Out<usize>) {
        let nodes = GRAPHS.get(graph).map_err(|_| INVALID_VALUE)?;
        if out.required().is_err() {
            return count.set(nodes.len());
        }
        let room = count.get()?;
        (0..room).for_each(|index| out.at(index).set_optional(nodes.get(index).copied().unwrap_or(0)));
        count.set(nodes.len().min(room))
    }

    fn cuGraphNodeGetType @ 10000: (handle: Handle, out: Out<u32>) {
        out.set(match node(handle)?.work {
            Work::Kernel(_) => 0,
            Work::Copy(_) => 1,
            Work::Fill { .. } => 2,
            Work::Host(..) | Work::Callback(..) => 3,
            Work::After(_) | Work::Await(..) => 6,
            Work::Timestamp(_) | Work::Signal(..) => 7,
            Work::Free { .. } => 11,
            Work::WaitValue { .. } | Work::WriteValue { .. } => 12,
        })
    }

    fn cuGraphKernelNodeGetParams_v2 @ 12000: (handle: Handle, out: Out<KernelNode<usize, usize>>) {
        let node = node(handle)?;
        let Work::Kernel(Launch { ref function, grid, block, shared, .. }) = node.work else {
            return Err(INVALID_VALUE);
        };
        let function = FUNCTIONS.handles(|known| std::ptr::eq(known, &**function)).pop().ok_or(INVALID_VALUE)?;
        let pointers = node.pointers.as_ptr() as usize;
        out.set(KernelNode { function, grid, block, shared, pointers, extra: 0, kernel: 0, context: 0 })
    }

    fn cuGraphMemcpyNodeGetParams @ 10000: (handle: Handle, out: Out<[u64; 25]>) {
        let Work::Copy(Transfer { to, from, extent, .. }) = node(handle)?.work else { return Err(INVALID_VALUE) };
        let words = [&operand(from)[..], &operand(to), &[extent.width, extent.rows, extent.slices]].concat();
        out.set(std::array::from_fn(|index| words[index]))
    }

    fn cuGraphMemsetNodeGetParams @ 10000: (handle: Handle, out: Out<[u64; 5]>) {
        let Work::Fill { to, extent, value, size } = node(handle)?.work else { return Err(INVALID_VALUE) };
        out.set([to.address, to.row_pitch, size << 32 | u64::from(value), extent.width / size, extent.rows])
    }

    fn cuGraphExecKernelNodeSetParams_v2 @ 12000:
        (executable: Handle, handle: Handle, given: In<KernelNode<In<In<u8>>, In<usize>>>) {
        let KernelNode { function, grid, block, shared, pointers, extra, .. } = given.get()?;
        let function = FUNCTIONS.get(function)?;
        let parameters = pack(&function, &pointers, &extra)?;
        change(executable, |work| match work.iter_mut().find(|(node, _)| *node == handle) {
            Some((_, Work::Kernel(launch))) => {
                *launch = Launch { function, grid, block, shared, parameters };
                Ok(())
            }
            _ => Err(INVALID_VALUE),
        })
    }

    fn cuGraphExecUpdate_v2 @ 12000: (executable: Handle, graph: Handle, result: Out<[u64; 3]>) {
        const TOPOLOGY_CHANGED: u64 = 2;
        let new = work_of(graph)?;
        change(executable, |work| {
            let kind = |(_, work): &(Handle, Work)| discriminant(work);
            let is_alike = work.iter().map(kind).eq(new.iter().map(kind));
            result.set([if is_alike { 0 } else { TOPOLOGY_CHANGED }, 0, 0])?;
            ensure(is_alike, UPDATE_FAILURE)?;
            work.iter_mut().zip(new).for_each(|((_, old), (_, new))| *old = new);
            Ok(())
        })
    }
}
