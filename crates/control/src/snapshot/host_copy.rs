//! The way of a snapshot's GPU data: into the keeper's host copy, and from there into the store.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpunap_engine::{Error, HostCopy};
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Channel, Failure, Result, SaveSpec, Transfer};
use gpunap_store::{Buffers, Pending};

use super::stores::store_failure;

/// The host copies of one process's buffers, one for each GPU.
#[derive(Default)]
pub struct HostCopies {
    /// The keeper leaves a host copy alone for as long as its connection is open.
    saves: Vec<Channel>,
    specs: Vec<SaveSpec>,
    /// Whether the keeper has been started and not waited for.
    is_copying: bool,
    /// The files of each, once the keeper has finished. They are read only after the stall.
    files: Vec<Vec<OwnedFd>>,
}

impl HostCopies {
    /// The copies that a suspended process has already. They stay as they are while it lives and stays suspended.
    pub fn lent(specs: &[SaveSpec], descriptors: &[BorrowedFd]) -> Result<Self> {
        let own = |files: &[BorrowedFd]| files.iter().map(BorrowedFd::try_clone_to_owned).collect();
        let files = descriptors.chunks(2).map(own).collect::<std::io::Result<_>>()?;
        Ok(Self { specs: specs.to_vec(), files, ..Self::default() })
    }

    /// Has the keeper get ready.
    pub fn announce(&mut self, pid: u32, specs: &[SaveSpec], connect: impl Fn() -> Result<Channel>) -> Result<()> {
        for spec in specs {
            let save = connect()?;
            save.ask::<()>(&Request::Save { pid: Some(pid), spec: spec.clone(), streaming: false })?;
            self.saves.push(save);
            self.specs.push(spec.clone());
        }
        Ok(())
    }

    /// Has it start to copy. `descriptors` has those of all the specs' buffers.
    pub fn start(&mut self, descriptors: &[OwnedFd]) -> Result<()> {
        let mut rest = descriptors.iter().map(AsFd::as_fd);
        let buffers = self.specs.iter().map(|spec| rest.by_ref().take(spec.buffers.len()).collect::<Vec<_>>());
        self.saves.iter().zip(buffers).try_for_each(|(save, buffers)| save.send_descriptors(&buffers))?;
        self.is_copying = true;
        Ok(())
    }

    /// Waits until the keeper has no more work on the GPU, and gives what has become of each save.
    pub fn await_end(&mut self) -> Vec<Result<(Transfer, Vec<OwnedFd>)>> {
        let is_copying = std::mem::take(&mut self.is_copying);
        self.saves.iter().filter(|_| is_copying).map(|save| keeper::finish(save, &|_| {})).collect()
    }

    /// Waits for the keeper, and confirms its saves. The process must not have run since it was paused.
    pub fn collect(&mut self) -> Result<Transfer> {
        let mut all = Transfer::default();
        for (outcome, save) in self.await_end().into_iter().zip(&self.saves) {
            let (transfer, descriptors) = outcome?;
            save.send(&())?;
            self.files.push(descriptors);
            all = all.beside(transfer);
        }
        Ok(all)
    }
}

/// Writes the chunks that the store lacks, straight from the keeper's pool. A process's number is its place in the list.
pub fn write(pending: &Pending, processes: &[&HostCopies]) -> Result<()> {
    let mut copies = Vec::new();
    for (process, HostCopies { specs, files, .. }) in (0..).zip(processes) {
        for (spec, files) in specs.iter().zip(files) {
            let copy = HostCopy::adopt(files, spec.seed).map_err(Error::cast::<Failure>)?;
            spec.buffers.iter().try_for_each(|buffer| copy.index().chunks(buffer).map(drop))?;
            copies.push((process, copy));
        }
    }
    let sources: Vec<_> = copies.iter().map(|(_, copy)| copy.checked()).collect();
    let all = copies.iter().zip(&sources);
    let all = all.map(|((process, copy), source)| Buffers { process: *process, index: copy.index(), source });
    pending.write_buffers(&all.collect::<Vec<_>>()).map_err(store_failure)
}
