//! The way of a snapshot's GPU data: into the keeper's host copy, and from there into the store.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use gpunap_engine::Shelf;
use gpunap_protocol::keeper::{self, Order, Request};
use gpunap_protocol::{Channel, Kind, Result, Transfer};
use gpunap_store::{CHUNK, Pending};

use super::metadata::key;
use super::stores::store_failure;

/// The keeper's copies of one process's buffers, one for each GPU.
#[derive(Default)]
pub struct HostCopies {
    /// The keeper leaves a host copy alone for as long as its connection is open.
    saves: Vec<(Order, Channel)>,
    /// One for each of those, once the keeper has finished.
    shelves: Vec<Shelf>,
}

impl HostCopies {
    /// Has the keeper start. `descriptors` has those of all the orders' buffers.
    pub fn start(
        &mut self,
        pid: u32,
        orders: &[Order],
        mut descriptors: &[BorrowedFd],
        connect: impl Fn() -> Result<Channel>,
    ) -> Result<()> {
        for order in orders {
            let save = connect()?;
            save.ask::<()>(&Request::Save { pid: Some(pid), order: order.clone(), piecemeal: false })?;
            save.send_descriptors(descriptors.split_off(..order.items.len()).unwrap_or_default())?;
            self.saves.push((order.clone(), save));
        }
        Ok(())
    }

    /// Waits for the keeper. The process must not have run since it was paused.
    pub fn collect(&mut self) -> Result<Transfer> {
        let mut all = Transfer::default();
        for (order, save) in &self.saves {
            let (transfer, descriptors) = keeper::finish(save, &|_| {})?;
            save.send(&())?;
            self.shelves.push(Shelf::adopt(&descriptors, order.seed)?);
            all = all.beside(transfer);
        }
        Ok(all)
    }
}

/// Writes the chunks that the store lacks, straight from the keeper's pool. A process's number is its place in the list.
pub fn write(pending: &mut Pending, processes: &[&HostCopies]) -> Result<()> {
    let mut shelves = HashMap::new();
    for (number, copies) in processes.iter().enumerate() {
        for (shelf, (order, _)) in copies.shelves.iter().zip(&copies.saves) {
            for item in &order.items {
                let tags = shelf.prints(item)?.iter().map(|print| print.to_bytes()).collect();
                let needed = pending.add_buffer(key(number, item), tags).map_err(store_failure)?;
                let is_missing = |&chunk: &u32| shelf.chunk(item.id, chunk as usize).is_none_or(|it| it.len() != CHUNK);
                if needed.iter().any(is_missing) {
                    return Err(
                        Kind::Damaged.because(format_args!("the host copy of buffer {} is incomplete", item.id))
                    );
                }
                shelves.insert(key(number, item), shelf);
            }
        }
    }
    pending
        .write_from_memory(|key, chunk| shelves[&key].chunk(key.id, chunk as usize).unwrap_or_default())
        .map_err(store_failure)
}
