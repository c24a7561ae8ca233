//! What a process holds for as long as its gate is closed.

use std::collections::BTreeSet;

use gpunap_driver::{Context, Device, Primary, Uuid};
use gpunap_protocol::Result;

use crate::gate::Closed;
use crate::memory::memory;
use crate::sharing::held;

/// See the module.
pub struct Drained {
    pub gate: Closed,
    /// The application's contexts, all idle.
    pub contexts: Vec<(Context, Device)>,
    pub gpus: Vec<Gpu>,
    /// The processes that share its memory.
    pub peers: BTreeSet<u32>,
    /// Whether imported memory has been mapped again since the process last began to leave.
    pub reshared: bool,
}

/// A GPU that the process uses.
pub struct Gpu {
    pub device: Device,
    pub uuid: Uuid,
    pub model: String,
    pub context: Context,
    /// A context made for the purpose, where the application has memory but no context.
    _primary: Option<Primary>,
    /// Its free memory when the process paused.
    pub free_bytes: u64,
}

impl Drained {
    pub fn new(gate: Closed, contexts: Vec<(Context, Device)>) -> Self {
        Self { gate, contexts, gpus: Vec::new(), peers: BTreeSet::new(), reshared: false }
    }

    /// Finds its GPUs and peers, and takes the descriptors of shared memory from the application.
    pub fn take_stock(&mut self) -> Result<()> {
        let memory = memory();
        self.peers = memory.sharers();
        let with_context = self.contexts.iter().map(|&(_, device)| device);
        let buffers = memory.buffers.values().filter(|buffer| !buffer.imported);
        for device in with_context.chain(buffers.map(|buffer| buffer.device)).collect::<BTreeSet<_>>() {
            let context = self.contexts.iter().find(|(_, on)| *on == device).map(|&(context, _)| context);
            let gpu = Gpu::new(device, context)?;
            self.contexts.extend(context.is_none().then_some((gpu.context, device)));
            self.gpus.push(gpu);
        }
        drop(memory);
        self.peers.extend(held::set_aside()?);
        Ok(())
    }
}

impl Gpu {
    fn new(device: Device, context: Option<Context>) -> Result<Self> {
        let (context, primary) = match context {
            Some(context) => (context, None),
            None => Primary::retain(device).map(|primary| (primary.context(), Some(primary)))?,
        };
        let (uuid, model, free_bytes) = (device.uuid()?, device.name()?, context.enter()?.free_memory()?);
        Ok(Self { device, uuid, model, context, _primary: primary, free_bytes })
    }
}
