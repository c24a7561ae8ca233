//! The two ends of a switch, in which one job takes the GPU's memory as another gives it up.
//!
//! A driver restore that lacks memory fails for good. So the job that comes has its driver back before it takes any
//! buffer, and the job that leaves takes nothing back of its own accord.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use gpunap_engine::host;
use gpunap_protocol::Result;
use gpunap_protocol::descriptors::{Guarded, RaisedLimit};
use gpunap_protocol::job::State;
use gpunap_protocol::keeper::Order;

use super::{Machine, expect, residence};
use crate::memory::{Memory, memory};

/// A keeper's word that it has saved the first `count` buffers of the GPU with this index.
pub(super) struct Saved {
    pub gpu: usize,
    pub count: usize,
    /// The host copy's descriptors.
    pub shelf: Vec<OwnedFd>,
}

impl Machine {
    /// Gives the buffers of `orders` up as they are saved. Those that remain stay behind their descriptors, so a
    /// keeper that fails halfway loses nothing.
    pub(super) fn release(
        &mut self,
        memory: &mut Memory,
        orders: &BTreeMap<usize, Order>,
        news: impl IntoIterator<Item = Saved>,
    ) {
        for Saved { gpu, count, shelf } in news.into_iter().filter(|saved| saved.shelf.len() == 2) {
            let Some(mut order) = orders.get(&gpu).cloned() else { continue };
            order.items.truncate(count);
            self.gpus[gpu].kept = Some(shelf.into_iter().map(Guarded::high).collect());
            self.gpus[gpu].shelved = Some(order);
            residence::let_go(memory, self.shelved());
        }
    }

    /// After a failure when others may have taken its room: waits for a resume from wherever it has got to.
    pub(super) fn stand_still(&mut self, memory: &Memory) {
        if !self.control.is_checkpointed() {
            let _ = self.control.come_back();
        }
        self.settle_suspended(memory);
    }

    /// Has the driver bring a suspended process back, without its buffers.
    pub fn enter(&mut self) -> Result<()> {
        if expect(&[State::Suspended, State::Paused])? == State::Suspended {
            let _limit = RaisedLimit::raise();
            self.entered = true;
            host::catch(|| self.control.come_back()).inspect_err(|_| self.withdraw())?;
        }
        Ok(())
    }

    /// Undoes [`Self::enter`], unless a resume has followed.
    pub fn withdraw(&mut self) {
        if std::mem::take(&mut self.entered) {
            let _limit = RaisedLimit::raise();
            self.retreat(&mut memory());
        }
    }
}
