//! One process during a snapshot: off the GPU, while this command and the keeper both hold its memory.
//!
//! If either of the two dies, the other gives the memory back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use gpunap_engine::Shelf;
use gpunap_protocol::job::{self, Exported, Need, Report, State, Unpark};
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Channel, Kind, Result, Transfer};

use super::Process;
use crate::job::{Member, park};
use crate::process::Life;

/// A keeper that is silent for this long counts as dead.
const KEEPER_SILENCE: Duration = Duration::from_secs(60);

/// See the module.
pub struct Lodger {
    pub member: Member,
    life: Life,
    keeper: Keeper,
    exported: Option<Exported>,
    descriptors: Vec<OwnedFd>,
    guard: Option<Channel>,
    /// One for each order. The keeper leaves a host copy alone for as long as its connection is open.
    saves: Vec<Channel>,
    may_be_parked: bool,
    needs: Vec<Need>,
    pub report: Report,
    /// One for each order, once the keeper has finished.
    pub shelves: Vec<Shelf>,
}

/// The keeper that copies for a process.
struct Keeper {
    name: String,
    user: u32,
}

impl Keeper {
    fn connect(&self) -> Result<Channel> {
        let channel = keeper::connect_for(&self.name, self.user)?;
        channel.set_timeout(Some(KEEPER_SILENCE)).map(|()| channel)
    }
}

/// The name of a running keeper for a process: its own, or else one that is started now.
pub fn keeper_for(member: &Member) -> Result<String> {
    match member.status.keeper.clone().filter(|_| member.keeper_status().is_some()) {
        Some(name) => Ok(name),
        None => crate::keeper::attach(&member.status.driver, None),
    }
}

impl Lodger {
    /// Takes over a paused process.
    pub fn new(member: Member, keeper: String) -> Result<Self> {
        let ended = || Kind::NoJob.because(format_args!("process {} has ended", member.pid));
        let (life, user) = Life::of(member.pid).zip(crate::process::user(member.pid)).ok_or_else(ended)?;
        Ok(Self {
            member,
            life,
            keeper: Keeper { name: keeper, user },
            exported: None,
            descriptors: Vec::new(),
            guard: None,
            saves: Vec::new(),
            may_be_parked: false,
            needs: Vec::new(),
            report: Report::default(),
            shelves: Vec::new(),
        })
    }

    /// Takes the process's buffers, and has the keeper start copying them.
    pub fn export(&mut self) -> Result<()> {
        let pid = self.member.pid;
        let exported = self.exported.insert(self.member.ask(&job::Request::Export)?);
        self.descriptors = self.member.channel()?.receive_descriptors(exported.items().count())?;
        let all: Vec<BorrowedFd> = self.descriptors.iter().map(AsFd::as_fd).collect();

        let guard = self.guard.insert(self.keeper.connect()?);
        guard.send(&Request::Guard {
            pid,
            doorbell: exported.doorbell,
            generation: exported.generation,
            descriptors: all.len(),
        })?;
        guard.send_descriptors(&all)?;
        guard.receive::<Result<()>>()?.map_err(|failure| failure.during("the keeper"))?;
        let mut rest = &all[..];
        for order in &exported.orders {
            let save = self.keeper.connect()?;
            save.ask::<()>(&Request::Save { pid: Some(pid), order: order.clone(), piecemeal: false })
                .map_err(|failure| failure.during("the keeper"))?;
            save.send_descriptors(rest.split_off(..order.items.len()).unwrap_or_default())?;
            self.saves.push(save);
        }
        Ok(())
    }

    /// Has the process leave the GPU and close its sockets. All must have exported by now, since exporting asks lenders.
    pub fn park(&mut self) -> Result<()> {
        self.may_be_parked = true;
        let parked: job::Parked = self.member.ask(&job::Request::Park)?;
        (self.report, self.needs) = (parked.report, parked.needs);
        // This connection is the last that it closes.
        let _ = self.member.channel()?.receive::<()>();
        Ok(())
    }

    /// Brings the process back to the GPU, if it has left. It stays paused.
    pub fn unpark(&mut self) -> Result<()> {
        let Some(exported) = self.exported.as_ref().filter(|_| self.may_be_parked) else { return Ok(()) };
        // A process that refused to park still has this connection, and takes orders from no other.
        if self.member.ask::<job::Status>(&job::Request::Status).is_ok_and(|status| status.state != State::Snapshotting)
        {
            return Ok(());
        }
        let keeper = self.member.status.keeper.is_some().then(|| self.keeper.name.clone());
        self.member = park::wake(self.life, exported.doorbell)?;
        let report = self
            .member
            .unpark(Unpark { generation: exported.generation, keeper, ..Unpark::default() }, &self.descriptors)?;
        self.report.phases.extend(report.phases);
        self.may_be_parked = false;
        Ok(())
    }

    /// Waits for the keeper's copy. The process must not have run since it was paused.
    pub fn collect(&mut self) -> Result<()> {
        for (save, order) in self.saves.iter().zip(self.exported.iter().flat_map(|exported| &exported.orders)) {
            let (transfer, descriptors): (Transfer, _) = keeper::finish(save, &|_| {})?;
            save.send(&())?;
            self.shelves.push(Shelf::adopt(&descriptors, order.seed)?);
            self.report.transfer = self.report.transfer.beside(transfer);
            self.report.keeper = true;
        }
        Ok(())
    }

    /// Lets the process run, and lets go of its GPU memory.
    pub fn release(&mut self) -> Result<()> {
        self.member.ask::<()>(&job::Request::Proceed)?;
        self.member.hang_up();
        self.stand_down();
        Ok(())
    }

    /// Tells the keeper that nothing needs giving back.
    pub fn stand_down(&mut self) {
        self.descriptors.clear();
        let _ = self.guard.take().map(|guard| guard.send(&()));
    }

    /// What a restore needs to know.
    pub fn describe(&self) -> Option<Process> {
        let exported = self.exported.as_ref()?;
        let mut orders = exported.orders.clone();
        orders.iter_mut().flat_map(|order| &mut order.items).for_each(|item| item.forecast = None);
        Some(Process {
            pid: self.member.pid,
            doorbell: exported.doorbell,
            generation: exported.generation,
            has_keeper: self.member.status.keeper.is_some(),
            orders,
            needs: self.needs.clone(),
        })
    }
}
