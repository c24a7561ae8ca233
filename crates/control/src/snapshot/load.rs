//! GPU memory for a job that is being restored, loaded from the store with bounded host memory.

use std::os::fd::OwnedFd;

use gpunap_driver::{Device, Physical, Primary, Properties};
use gpunap_engine::{Error, GpuCopier, Window};
use gpunap_os::threads::in_parallel;
use gpunap_protocol::{Failure, Result, SaveSpec, Transfer};
use gpunap_store::Snapshot;

use super::metadata::Metadata;
use crate::room;

/// The buffers of every process, in the order in which it exported them.
pub struct Loaded {
    pub descriptors: Vec<Vec<OwnedFd>>,
    pub transfer: Transfer,
}

/// Allocates and loads all buffers, each GPU's at the same time. `moved` gives the GPU that replaces a recorded one.
pub fn load<'a>(
    snapshot: &Snapshot,
    metadata: &'a Metadata,
    moved: impl Fn(&'a str) -> &'a str + Sync,
) -> Result<Loaded> {
    let specs = (0..).zip(&metadata.processes).flat_map(|(number, it)| it.specs.iter().map(move |spec| (number, spec)));
    let outcomes = in_parallel(specs.collect(), usize::MAX, |(number, spec)| {
        let loaded = load_gpu(snapshot, number, spec, room::device(moved(&spec.gpu))?);
        loaded.map(|loaded| (number, loaded)).map_err(Error::cast::<Failure>)
    });
    let mut all =
        Loaded { descriptors: metadata.processes.iter().map(|_| Vec::new()).collect(), transfer: Transfer::default() };
    for outcome in outcomes {
        let (number, (descriptors, transfer)) = outcome?;
        all.descriptors[number as usize].extend(descriptors);
        all.transfer = all.transfer.beside(transfer);
    }
    Ok(all)
}

fn load_gpu(
    snapshot: &Snapshot,
    process: u32,
    spec: &SaveSpec,
    device: Device,
) -> gpunap_engine::Result<(Vec<OwnedFd>, Transfer)> {
    // Before the window takes addresses for sizes that the metadata may have wrong.
    let index = snapshot.chunk_index(process);
    spec.buffers.iter().try_for_each(|buffer| index.chunks(buffer).map(drop))?;
    let primary = Primary::retain(device)?;
    let copier = GpuCopier::open_for_loading(device, primary.context())?;
    let (properties, mut descriptors) = (Properties::ordinary(device), Vec::new());
    let mut window = Window::new(device, &spec.buffers, |buffer, address| {
        let size = spec.buffers[buffer].size;
        let physical = Physical::create(size, &properties)?;
        descriptors.push(physical.export()?);
        Ok(physical.map(address, size, 0)?)
    })?;
    let transfer = gpunap_engine::load(&copier, index, snapshot, &mut window, &|_| {})?;
    drop(window);
    Ok((descriptors, transfer))
}
