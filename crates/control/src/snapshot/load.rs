//! GPU memory for a job that is being restored, filled from the store with bounded host memory.

use std::os::fd::OwnedFd;

use gpunap_driver::{Physical, Primary, Properties};
use gpunap_engine::{CHUNK, Endpoint, Lane, Move, Window, host};
use gpunap_protocol::keeper::Order;
use gpunap_protocol::{Kind, Result, Transfer};
use gpunap_store::{BufferKey, Snapshot, ZERO_TAG};

use super::metadata::{Metadata, key};
use super::stores::store_failure;
use crate::room;

/// The buffers of every process, in the order in which it exported them.
pub struct Filled {
    pub descriptors: Vec<Vec<OwnedFd>>,
    pub transfer: Transfer,
}

/// Allocates and loads all buffers, each GPU's at the same time. `moved` gives the GPU that replaces a recorded one.
pub fn fill<'a>(
    snapshot: &Snapshot,
    metadata: &'a Metadata,
    moved: impl Fn(&'a str) -> &'a str + Sync,
) -> Result<Filled> {
    let orders = metadata
        .processes
        .iter()
        .enumerate()
        .flat_map(|(number, it)| it.orders.iter().map(move |order| (number, order)));
    let outcomes = host::in_parallel(orders.collect(), usize::MAX, |(number, order)| {
        fill_one(snapshot, number, order, moved(&order.gpu)).map(|filled| (number, filled))
    });
    let mut all =
        Filled { descriptors: metadata.processes.iter().map(|_| Vec::new()).collect(), transfer: Transfer::default() };
    for outcome in outcomes {
        let (number, (descriptors, transfer)) = outcome?;
        all.descriptors[number].extend(descriptors);
        all.transfer = all.transfer.beside(transfer);
    }
    Ok(all)
}

fn fill_one(snapshot: &Snapshot, number: usize, order: &Order, gpu: &str) -> Result<(Vec<OwnedFd>, Transfer)> {
    let keys: Vec<BufferKey> = order.items.iter().map(|item| key(number, item)).collect();
    let tags = keys.iter().map(|&key| snapshot.tags(key).map_err(store_failure)).collect::<Result<Vec<_>>>()?;
    if order.items.iter().zip(&tags).any(|(item, tags)| tags.len() as u64 * CHUNK != item.size) {
        return Err(Kind::Damaged.because("its buffers do not have the sizes that its metadata gives"));
    }
    let device = room::device(gpu)?;
    let primary = Primary::retain(device)?;
    let lane = Lane::open(device, primary.context())?;
    let (properties, mut descriptors) = (Properties::ordinary(device), Vec::new());
    let mut window = Window::new(device, &order.items, |index, address| {
        let physical = Physical::create(order.items[index].size, &properties)?;
        descriptors.push(physical.export()?);
        Ok(physical.map(address, order.items[index].size, 0)?)
    })?;
    let place = |item: u32, chunk: u32| {
        (tags[item as usize][chunk as usize] != ZERO_TAG).then_some(u64::from(item) << 32 | u64::from(chunk))
    };
    let transfer = gpunap_engine::stream_in(&lane, &mut window, Stored { snapshot, keys: &keys }, place, &|_| {})?;
    drop(window);
    Ok((descriptors, transfer))
}

/// Places that are an index into `keys` in their upper half, and a chunk in their lower.
struct Stored<'a> {
    snapshot: &'a Snapshot,
    keys: &'a [BufferKey],
}

impl Endpoint for Stored<'_> {
    fn put(&self, _: &[Move], _: &[u8]) -> Result<()> {
        Err(Kind::Failed.because("a snapshot cannot be changed"))
    }

    fn get(&self, moves: &[Move], mut data: &mut [u8]) -> Result<()> {
        moves.chunk_by(|a, b| a.place >> 32 == b.place >> 32).try_for_each(|run| {
            let out = data.split_off_mut(..run.len() * CHUNK as usize).unwrap_or_default();
            let chunks = run.iter().map(|chunk| chunk.place as u32);
            self.snapshot.read_chunks(self.keys[(run[0].place >> 32) as usize], chunks, out).map_err(store_failure)
        })
    }
}
