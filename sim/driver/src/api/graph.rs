//! Stream capture, and the graphs that it makes.

use crate::abi::{Out, entry_points};
use crate::context::Context;
use crate::error::{INVALID_VALUE, Result};
use crate::module::Launch;
use crate::stream::Stream;
use crate::stream::capture::{self, Capture};
use crate::table::{Handle, Table};
use crate::work::Work;

/// Each graph's nodes, in the order in which they run.
pub(super) static GRAPHS: Table<Vec<Handle>> = Table::new();
/// Each executable's work, with the node that it was instantiated from.
pub(super) static EXECUTABLES: Table<Vec<(Handle, Work)>> = Table::new();

pub(super) static NODES: Table<Node> = Table::new();

pub(super) struct Node {
    pub work: Work,
    /// The addresses of a kernel's parameters inside `work`.
    pub pointers: Vec<usize>,
}

impl Node {
    pub fn new(work: Work) -> Self {
        let pointers = match &work {
            Work::Kernel(Launch { function, parameters, .. }) => {
                function.kernel.params().iter().map(|it| parameters.as_ptr() as usize + it.offset).collect()
            }
            _ => Vec::new(),
        };
        Self { work, pointers }
    }
}

pub(super) fn work_of(graph: Handle) -> Result<Vec<(Handle, Work)>> {
    let nodes = GRAPHS.get(graph).map_err(|_| INVALID_VALUE)?;
    nodes.iter().map(|&node| Ok((node, NODES.get(node)?.work.clone()))).collect()
}

fn instantiate(out: &Out<Handle>, graph: Handle) -> Result {
    Context::current()?;
    let work = work_of(graph)?;
    out.set_with(|| Ok(EXECUTABLES.add(work)))
}

/// Writes a stream's `CUstreamCaptureStatus` and, if it is capturing, the capture's id.
fn capture_status(stream: Handle, status: &Out<u32>, id: Option<&Out<u64>>) -> Result {
    let capture = Stream::get(stream)?.capturing();
    if let (Some(capture), Some(id)) = (&capture, id) {
        id.set_optional(capture.id);
    }
    status.set(capture.map_or(0, |capture| 1 + u32::from(capture.is_spoiled())))
}

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`.
#[repr(C)]
struct InstantiateParameters {
    flags: u64,
    upload_stream: Handle,
    failed_node: Handle,
    result: u32,
}

entry_points! {
    EXPORTS: Gated;

    fn cuStreamBeginCapture @ 10000 | cuStreamBeginCapture_ptsz @ 10000: (stream: Handle) {
        Capture::begin(&*Stream::get(stream)?, 0)
    }

    fn cuStreamBeginCapture_v2 @ 10010 | cuStreamBeginCapture_v2_ptsz @ 10010: (stream: Handle, mode: u32) {
        Capture::begin(&*Stream::get(stream)?, mode)
    }

    fn cuStreamEndCapture @ 10000 | cuStreamEndCapture_ptsz @ 10000: (stream: Handle, out: Out<Handle>) {
        out.set(0)?;
        let work = Capture::end(&*Stream::get(stream)?)?;
        out.set(GRAPHS.add(work.into_iter().map(|work| NODES.add(Node::new(work))).collect()))
    }

    fn cuStreamIsCapturing @ 10000 | cuStreamIsCapturing_ptsz @ 10000: (stream: Handle, status: Out<u32>) {
        capture_status(stream, &status, None)
    }

    fn cuStreamGetCaptureInfo @ 10010 | cuStreamGetCaptureInfo_ptsz @ 10010:
        (stream: Handle, status: Out<u32>, id: Out<u64>) {
        capture_status(stream, &status, Some(&id))
    }

    fn cuStreamGetCaptureInfo_v2 @ 11030 | cuStreamGetCaptureInfo_v2_ptsz @ 11030:
        (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, nodes: Out<u64>, count: Out<u64>) {
        [&graph, &nodes, &count].iter().for_each(|out| out.set_optional(0));
        capture_status(stream, &status, Some(&id))
    }

    fn cuStreamGetCaptureInfo_v3 @ 12030 | cuStreamGetCaptureInfo_v3_ptsz @ 12030: (
        stream: Handle, status: Out<u32>, id: Out<u64>,
        graph: Out<Handle>, nodes: Out<u64>, edges: Out<u64>, count: Out<u64>
    ) {
        [&graph, &nodes, &edges, &count].iter().for_each(|out| out.set_optional(0));
        capture_status(stream, &status, Some(&id))
    }

    fn cuThreadExchangeStreamCaptureMode @ 10010: (mode: Out<u32>) {
        mode.set(capture::exchange_mode(mode.get()?)?)
    }

    fn cuGraphInstantiate @ 10000 | cuGraphInstantiate_v2 @ 11000:
        (out: Out<Handle>, graph: Handle, _failed_node: usize, _log: usize, _log_len: usize) {
        instantiate(&out, graph)
    }

    fn cuGraphInstantiateWithFlags @ 11040: (out: Out<Handle>, graph: Handle, _flags: u64) {
        instantiate(&out, graph)
    }

    fn cuGraphInstantiateWithParams @ 12000 | cuGraphInstantiateWithParams_ptsz @ 12000:
        (out: Out<Handle>, graph: Handle, parameters: Out<InstantiateParameters>) {
        let given = parameters.get()?;
        let outcome = instantiate(&out, graph);
        parameters.set(InstantiateParameters { failed_node: 0, result: outcome.is_err().into(), ..given })?;
        outcome
    }

    fn cuGraphLaunch @ 10000 | cuGraphLaunch_ptsz @ 10000: (executable: Handle, stream: Handle) {
        let (stream, work) = (Stream::get(stream)?, EXECUTABLES.get(executable).map_err(|_| INVALID_VALUE)?);
        stream.forbid_capture()?;
        stream.enqueue(work.iter().map(|(_, work)| work.clone())).map(drop)
    }

    fn cuGraphDestroy @ 10000: (graph: Handle) {
        GRAPHS.remove(graph).map_err(|_| INVALID_VALUE)?.iter().try_for_each(|&node| NODES.remove(node).map(drop))
    }

    fn cuGraphExecDestroy @ 10000: (executable: Handle) {
        EXECUTABLES.remove(executable).map(drop).map_err(|_| INVALID_VALUE)
    }
}
