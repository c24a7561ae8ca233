//! One process's steps in a snapshot's stall.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpunap_os::process::ProcessId;
use gpunap_protocol::job::{self, Attach, Exported, MemoryRequirement, State};
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Channel, Feature, Result};

use super::host_copy::HostCopies;
use crate::detached;
use crate::job::DEFAULT_TIMEOUT;
use crate::kept_open::KeptOpen;
use crate::member::Member;
use crate::notice::{self, Notice};
use crate::room::Gpus;

/// What the snapshot holds of one process.
pub struct SnapshotMember {
    pub process: ProcessId,
    /// The keeper that copies for it, and its user.
    pub keeper: (String, u32),
    /// While this is open, the keeper has a pool ready for its first save.
    preparation: Option<Channel>,
    pub exported: Option<Exported>,
    pub descriptors: Vec<OwnedFd>,
    /// While this is open, the keeper holds the descriptors too.
    guard: Option<(Channel, Notice)>,
    /// The connection to the process, from its return until the copies have ended.
    kept_open: KeptOpen,
    pub copies: HostCopies,
    pub may_be_detached: bool,
    pub needs: Vec<MemoryRequirement>,
    pub report: job::Report,
}

impl SnapshotMember {
    pub fn new(process: ProcessId, keeper: (String, u32)) -> Self {
        Self {
            process,
            keeper,
            preparation: None,
            exported: None,
            descriptors: Vec::new(),
            guard: None,
            kept_open: KeptOpen::default(),
            copies: HostCopies::default(),
            may_be_detached: false,
            needs: Vec::new(),
            report: job::Report::default(),
        }
    }

    fn connect((name, user): &(String, u32)) -> Result<Channel> {
        let channel = keeper::connect_for(name, *user)?;
        // A keeper that is silent for this long counts as dead.
        channel.set_timeout(Some(DEFAULT_TIMEOUT)).map(|()| channel)
    }

    /// Has the keeper pin memory for a first save. In the stall, threads would copy into fresh pages, which is slow.
    /// Returns whether the save will find its pool ready.
    pub fn prepare_pool(&mut self, member: &Member) -> Result<bool> {
        // The status has no size for each GPU, and the library of a version-1 store needs a pool of another kind.
        match (&member.status.gpus[..], member.status.tracked_bytes, member.has(Feature::Tiers)) {
            ([gpu], bytes @ 1.., true) => {
                let request = Request::Prepare { pid: Some(member.pid), gpu: gpu.clone(), bytes, packed: true };
                self.preparation.insert(Self::connect(&self.keeper)?).ask(&request)
            }
            (_, bytes, _) => Ok(bytes == 0 || member.status.checkpoints > 0),
        }
    }

    /// Takes the process's buffers and has the keeper get ready to copy them, or takes its host copies.
    pub fn export(
        &mut self,
        member: &mut Member,
        job: &BTreeSet<u32>,
        is_suspended: bool,
        copies_late: bool,
    ) -> Result<()> {
        let connect = || Self::connect(&self.keeper);
        let (pid, exported) = (member.pid, self.exported.insert(member.ask(&job::Request::Export)?));
        let count = if is_suspended { 2 * exported.specs.len() } else { exported.buffers().count() };
        let received = member.channel()?.receive_descriptors(count);
        self.descriptors = received.map_err(|failure| member.name_in(failure))?;
        let all: Vec<BorrowedFd> = self.descriptors.iter().map(AsFd::as_fd).collect();
        let mut hand_over = || {
            let (guard, _) = self.guard.insert((connect()?, notice::hold_memory_of(Some(pid))?));
            let Exported { wake_pipe, generation, .. } = *exported;
            let job = job.iter().copied().collect();
            guard.send(&Request::Guard { pid, job, wake_pipe, generation, descriptors: all.len() })?;
            guard.send_descriptors(&all)?;
            guard.receive::<Result<()>>()??;
            if is_suspended {
                return HostCopies::lent(&exported.specs, &all).map(|copies| self.copies = copies);
            }
            self.copies.announce(pid, &exported.specs, connect)?;
            if copies_late { Ok(()) } else { self.copies.start(&self.descriptors) }
        };
        hand_over().map_err(|failure| failure.during(format_args!("the keeper of process {pid}")))
    }

    /// Has the process leave the GPU and close its sockets. All must have exported by now, since that asks exporters.
    pub fn detach(&mut self, member: &mut Member) -> Result<()> {
        self.may_be_detached = true;
        let detached: job::Detached = member.ask(&job::Request::Detach)?;
        (self.report, self.needs) = (detached.report, detached.needs);
        // This connection is the last that it closes.
        member.channel()?.set_timeout(Some(member.patience))?;
        let _ = member.channel()?.receive::<()>();
        Ok(())
    }

    /// Brings the process back, paused. `job` has the pids of all that are being copied.
    pub fn attach(&mut self, member: &mut Member, gpus: &Gpus, job: &BTreeSet<u32>, room_checked: bool) -> Result<()> {
        let Some(exported) = self.exported.as_ref().filter(|_| self.may_be_detached) else { return Ok(()) };
        // A process that refused to detach still has this connection, and takes orders from no other.
        let status = member.channel().and_then(|channel| channel.ask::<job::Status>(&job::Request::Status));
        if status.is_ok_and(|status| status.state != State::Snapshotting) {
            self.may_be_detached = false;
            return Ok(());
        }
        let keeper = member.status.keeper.is_some().then(|| self.keeper.0.clone());
        *member = detached::wake(self.process, exported.wake_pipe, member.patience)?;
        // Its answer to the detach may have been lost, and with it its needs.
        let has_own_room = || detached::has_room(gpus, &detached::driver_needs(&member.status.needs));
        let room_checked = room_checked && (!self.needs.is_empty() || has_own_room());
        let request = Attach { generation: exported.generation, keeper, room_checked, ..Attach::default() };
        detached::send_buffers(member, request, &self.descriptors)?;
        self.kept_open = KeptOpen::new(&[self.keeper.clone()].into(), job, member.channel().into_iter());
        self.report.phases.extend(member.answer::<job::Report>(member.patience_with_driver())?.phases);
        self.may_be_detached = false;
        Ok(())
    }

    pub fn stand_down(&mut self) {
        self.descriptors.clear();
        self.kept_open = KeptOpen::default();
        let _ = self.guard.take().map(|(guard, _)| guard.send(&()));
    }
}
