//! Executable graphs. Their nodes are read from the driver when they are instantiated, and again when they change.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use gpunap_driver::sys::{self, Handle};
use gpunap_shadow::Tier;

use super::arguments::Launch;
use super::copies::{Copy3d, Fill};
use super::event::{Event, Graph, Node};
use super::{handles, journal, read, switches};
use crate::call::Call;
use crate::lock;

/// How deep child graphs are followed.
const DEPTH: usize = 16;

static EXECUTABLES: Mutex<BTreeMap<Handle, Arc<Graph>>> = Mutex::new(BTreeMap::new());

fn blind(what: &'static str) -> Node {
    (Event::Blind(what, Tier::Unknown), Vec::new())
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
#[derive(Default)]
struct KernelNode {
    launch: Launch,
    kernel: Handle,
    context: Handle,
}

/// # Safety
/// The driver must have just accepted or given `launch`, which must name a function or a kernel.
unsafe fn launch_node(launch: Launch) -> Node {
    let mut bytes = Vec::new();
    // SAFETY: the caller vouches for it.
    (unsafe { Event::launch(&launch, &handles::kernel(launch.function), &mut bytes) }, bytes)
}

impl Graph {
    /// # Safety
    /// The driver must have just accepted `graph`.
    unsafe fn of(graph: Handle) -> Arc<Self> {
        let mut own = Self::default();
        // SAFETY: the caller vouches for it.
        if unsafe { own.walk(graph, DEPTH) }.is_none() {
            own.nodes.insert(0, blind("graphs whose nodes the driver does not tell"));
        }
        Arc::new(own)
    }

    unsafe fn walk(&mut self, graph: Handle, depth: usize) -> Option<()> {
        let mut count = 0;
        // SAFETY: the graph is live, and the list has room for `count` nodes.
        unsafe {
            sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &mut count).ok()?;
            let mut nodes = vec![0; count];
            if count > 0 {
                sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).ok()?;
            }
            nodes.into_iter().take(count).try_for_each(|node| self.visit(node, depth))
        }
    }

    unsafe fn visit(&mut self, node: Handle, depth: usize) -> Option<()> {
        const KERNEL: u32 = 0;
        const COPY: u32 = 1;
        const FILL: u32 = 2;
        const CHILD: u32 = 4;
        /// Host functions, empty nodes, events, semaphores, allocations and frees.
        const HARMLESS: [u32; 8] = [3, 5, 6, 7, 8, 9, 10, 11];
        const DEVICE_UPDATABLE: u32 = 13;
        let mut kind = u32::MAX;
        // SAFETY: the node is live, each place has the layout that its call fills, and a kernel node's pointers lead
        // to the node's own memory.
        let found = unsafe {
            sys::cuGraphNodeGetType(node, &mut kind).ok()?;
            match kind {
                KERNEL => {
                    let (mut params, mut attribute) = (KernelNode::default(), [0; 8]);
                    sys::cuGraphKernelNodeGetParams_v2(node, (&raw mut params).cast()).ok()?;
                    // The driver may answer with a function of its own making for a kernel that gpunap knows.
                    if handles::is_known(params.kernel) {
                        params.launch.function = 0;
                    }
                    params.launch.function = [params.launch.function, params.kernel].into_iter().find(|&it| it != 0)?;
                    let asked = sys::cuGraphKernelNodeGetAttribute(node, DEVICE_UPDATABLE, &mut attribute);
                    if asked.is_ok() && attribute[0] as u32 != 0 {
                        blind("graph nodes that the GPU can update")
                    } else {
                        launch_node(params.launch)
                    }
                }
                COPY => {
                    let mut copy = Copy3d::default();
                    sys::cuGraphMemcpyNodeGetParams(node, (&raw mut copy).cast()).ok()?;
                    (copy.event(), Vec::new())
                }
                FILL => {
                    let mut fill = Fill::default();
                    sys::cuGraphMemsetNodeGetParams(node, (&raw mut fill).cast()).ok()?;
                    (fill.event(), Vec::new())
                }
                CHILD => {
                    let mut child = 0;
                    sys::cuGraphChildGraphNodeGetGraph(node, &mut child).ok()?;
                    return self.walk(child, depth.checked_sub(1)?);
                }
                _ if HARMLESS.contains(&kind) => return Some(()),
                _ => blind("conditional and other graph nodes that gpunap does not follow"),
            }
        };
        // What the GPU can update stays unknown, whatever the host sets: it is kept apart from the node's handle.
        self.nodes.insert(node + usize::from(matches!(found.0, Event::Blind(..))), found);
        Some(())
    }
}

/// Whether the graph `executable` is still followed. Once tracking has stood down, one that changes is forgotten.
fn is_followed(executable: Handle) -> bool {
    let has_stood_down = switches::has_stood_down();
    if has_stood_down {
        lock(&EXECUTABLES).remove(&executable);
    }
    !has_stood_down
}

/// # Safety
/// The driver must have just made `executable` do what `graph` says.
unsafe fn follow(executable: Handle, graph: Handle) {
    if is_followed(executable) {
        // SAFETY: the caller vouches for it.
        let graph = unsafe { Graph::of(graph) };
        lock(&EXECUTABLES).insert(executable, graph);
    }
}

/// `cuGraphInstantiate(executable, graph, ...)` in all its forms.
pub unsafe fn instantiate(call: &Call) {
    if let [place @ 1..=u64::MAX, graph] = call.args() {
        // SAFETY: the call has succeeded.
        unsafe { follow(read(place), graph as Handle) }
    }
}

/// `cuGraphExecUpdate(executable, graph, ...)`.
pub unsafe fn update(call: &Call) {
    let [executable, graph] = call.args();
    // SAFETY: the call has succeeded.
    unsafe { follow(executable as Handle, graph as Handle) }
}

/// Replaces a node after a call that begins `(executable, node)`. Replays in the journal keep the graph as it was.
fn set(call: &Call, new: Node) {
    let [executable, node] = call.args();
    if let Some(graph) = lock(&EXECUTABLES).get_mut(&(executable as Handle)).map(Arc::make_mut) {
        graph.nodes.insert(node as Handle, new);
        graph.marked = Mutex::default();
    }
}

/// `cuGraphExecKernelNodeSetParams(executable, node, parameters)`.
pub unsafe fn set_kernel(call: &Call) {
    let [executable, _, params] = call.args();
    if !is_followed(executable as Handle) {
        return;
    }
    // SAFETY: the driver has accepted them, which without a function it does only in the version that has a kernel.
    unsafe {
        let mut launch: Launch = read(params);
        if launch.function == 0 {
            launch.function = read::<KernelNode>(params).kernel;
        }
        set(call, launch_node(launch));
    }
}

/// `cuGraphExecMemcpyNodeSetParams(executable, node, parameters, context)`.
pub unsafe fn set_copy(call: &Call) {
    // SAFETY: the driver has read them.
    set(call, (unsafe { read::<Copy3d>(call.args::<3>()[2]) }.event(), Vec::new()));
}

/// `cuGraphExecMemsetNodeSetParams(executable, node, parameters, context)`.
pub unsafe fn set_fill(call: &Call) {
    // SAFETY: the driver has read them.
    set(call, (unsafe { read::<Fill>(call.args::<3>()[2]) }.event(), Vec::new()));
}

/// Any other call that begins `(executable, node)` and may change what the node writes.
pub fn set_other(call: &Call) {
    set(call, blind("graph nodes changed by a call that gpunap does not follow"));
}

/// Before `cuGraphExecDestroy(executable)`.
pub fn destroy(call: &Call) {
    lock(&EXECUTABLES).remove(&(call.args::<1>()[0] as Handle));
}

/// `cuGraphLaunch(executable, stream)`.
pub fn launch(call: &Call) {
    let graph = lock(&EXECUTABLES).get(&(call.args::<1>()[0] as Handle)).cloned();
    journal::note(
        graph.map_or(Event::Blind("graphs whose making gpunap has not followed", Tier::Unknown), Event::Replay),
    );
}
