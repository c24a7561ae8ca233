//! The two ends of a switch, in which one job takes the GPU's memory as another gives it up.
//!
//! A driver restore that lacks memory fails for good. So the job that comes leaves room for its driver until that is
//! back, and the job that leaves takes nothing back of its own accord.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};

use gpunap_engine::host;
use gpunap_protocol::descriptors::{Guarded, RaisedLimit};
use gpunap_protocol::job::State;
use gpunap_protocol::keeper::{Order, Request};
use gpunap_protocol::{Channel, Result};

use super::{Machine, expect, residence, status};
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

    /// Has the driver bring a suspended process back, without its buffers. See [`gpunap_protocol::job::Request::RestoreContext`].
    pub fn enter(&mut self, reserve: u64, vacating: Option<BorrowedFd>) -> Result<()> {
        if expect(&[State::Suspended, State::Paused])? == State::Suspended {
            let _limit = RaisedLimit::raise();
            self.entered = Some(vacating.map(|pipe| self.load_ahead(reserve, pipe)).unwrap_or_default());
            host::catch(|| self.control.come_back()).inspect_err(|_| self.withdraw())?;
        }
        Ok(())
    }

    /// Starts the loads that the resume would start. It makes up for any that fail here.
    fn load_ahead(&self, reserve: u64, vacating: BorrowedFd) -> BTreeMap<usize, Channel> {
        let keeper = status::board().keeper.clone();
        let memory = &mut *memory();
        let start = |(index, gpu): (usize, &super::Gpu)| {
            let (order, headroom) = (gpu.loadable(memory)?, gpu.stack_bytes);
            let request = Request::Load { order, headroom, reserve: Some(reserve), check: self.check_due };
            Some((index, gpu.ask_to_load(keeper.as_ref()?, memory, &request, Some(vacating)).ok()?))
        };
        self.gpus.iter().enumerate().filter_map(start).collect()
    }

    /// Undoes [`Self::enter`], unless a resume has followed.
    pub fn withdraw(&mut self) {
        if self.entered.take().is_some() {
            let _limit = RaisedLimit::raise();
            self.retreat(&mut memory());
        }
    }
}
