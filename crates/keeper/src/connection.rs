//! Answering one request.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gpunap_control::keeper::Guard;
use gpunap_control::{Job, Resume};
use gpunap_os::process::ProcessId;
use gpunap_os::threads::{catch, worker};
use gpunap_protocol::keeper::{Event, Request};
use gpunap_protocol::{Channel, Failure, Kind, Result, socket};

use crate::allocate::Margins;
use crate::keeper::Keeper;
use crate::transfer;

/// How long a caller may take to send its request.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a process that has been told to end waits for room to do so.
const LAST_WAIT: Duration = Duration::from_secs(3);

/// A connection, which keeps the keeper alive.
pub struct Connection {
    keeper: &'static Keeper,
    channel: Channel,
}

impl Connection {
    pub fn new(keeper: &'static Keeper, channel: Channel) -> Self {
        keeper.connections.lock().0 += 1;
        Self { keeper, channel }
    }

    pub fn serve(self) {
        if let Err(failure) = catch(|| self.answer()) {
            if self.channel.is_closed() {
                tracing::debug!(caller = self.caller().ok(), "the caller has hung up");
            } else {
                tracing::warn!(caller = self.caller().ok(), %failure, "a request has failed");
            }
            let _ = self.channel.send(&Err::<(), _>(failure));
        }
    }

    fn answer(&self) -> Result<()> {
        let Self { keeper: keeper @ Keeper { gpus, processes, host, .. }, channel } = self;
        channel.set_timeout(Some(PATIENCE))?;
        let (request, descriptors) = channel.receive_with()?;
        channel.set_timeout(None)?;
        match request {
            Request::Status => return channel.send(&Ok::<_, Failure>(keeper.status())),
            Request::Save { pid, spec, streaming } => {
                let process = self.process(pid)?;
                let _span = tracing::info_span!("save", process.pid, spec.gpu).entered();
                let client = processes.client(process, &spec.gpu, spec.packed)?;
                processes.neighbours(&client).for_each(|neighbour| neighbour.offer());
                let outcome = client.using(gpus, Some(&spec), |copier, copy| {
                    transfer::save(copier, copy, &spec, pid.is_some(), streaming, channel)
                        .map(|transfer| client.note_save(&transfer, pid.is_some()))
                });
                processes.neighbours(&client).for_each(|neighbour| neighbour.unsettle());
                return outcome;
            }
            Request::Load { spec, headroom, mut reserve, check } => {
                let process = self.process(None)?;
                let _span = tracing::info_span!("load", process.pid, spec.gpu).entered();
                let client = processes.client(process, &spec.gpu, spec.packed)?;
                // A new context would take its memory without regard to the reserve.
                if reserve.take_if(|_| !client.is_on_gpu()).is_some() {
                    channel.receive::<()>()?;
                }
                let margins = Margins { headroom, reserve, vacating: descriptors.first().map(AsFd::as_fd) };
                let transfer = client.using(gpus, None, |copier, copy| {
                    transfer::load(copier, copy, &spec, margins, check, channel).inspect(|_| client.note_load())
                })?;
                return channel.send(&Ok::<_, Failure>(Event::Done(transfer)));
            }
            Request::Guard { pid, wake_pipe, generation, descriptors } => {
                let (process, descriptors) = (self.process(Some(pid))?, channel.receive_descriptors(descriptors)?);
                let guard = Guard::new(process, wake_pipe, generation, descriptors)?;
                let _ = channel.send(&Ok::<(), Failure>(()));
                return channel.receive::<()>().or_else(|_| {
                    tracing::warn!(pid, "the taker of a snapshot is gone; rolling back");
                    guard.roll_back(host).inspect_err(|failure| tracing::error!(pid, %failure, "cannot roll back"))
                });
            }
            Request::Attach => processes.add(self.process(None)?),
            Request::Prepare { gpu, bytes, packed } => {
                processes.client(self.process(None)?, &gpu, packed)?.expect(bytes.min(keeper.first_save));
            }
            Request::Seed => return channel.send(&Ok::<_, Failure>(keeper.seed)),
            Request::Watch => {
                let keeper = *keeper;
                keeper.watching.call_once(|| _ = worker().spawn(move || keeper.watch()));
            }
            Request::Open { pid } => {
                let clients = ProcessId::of(pid).map(|process| processes.clients_of(process)).unwrap_or_default();
                clients.first().ok_or_else(|| Kind::WrongState.because("the keeper does not know its GPUs yet"))?;
                clients.iter().try_for_each(|client| client.using(gpus, None, |_, _| Ok(())))?;
            }
            Request::Resume => {
                let (pid, how) =
                    (self.process(None)?.pid, Resume { wait: LAST_WAIT, timeout: LAST_WAIT, ..Resume::default() });
                tracing::info!(pid, "resuming a process at its own request");
                Job::new(host, pid)?.resume_with_peers(&how)?;
            }
            Request::Forget => {
                let clients = processes.clients_of(self.process(None)?);
                let saves: Vec<u64> = clients.iter().map(|client| client.saves()).collect();
                // A process that has given up waiting may have been saved again already.
                if !channel.has_hung_up() {
                    clients.iter().zip(saves).for_each(|(client, saves)| client.forget(saves));
                }
                clients.iter().flat_map(|client| processes.neighbours(client)).for_each(|it| it.unsettle());
            }
            Request::Release => processes.clients().iter().for_each(|(_, client)| client.leave_gpu()),
        }
        channel.send(&Ok::<(), Failure>(()))
    }

    fn caller(&self) -> Result<u32> {
        Ok(socket::peer(self.channel.stream())?.pid as u32)
    }

    /// The process that a request names, or else its caller.
    fn process(&self, pid: Option<u32>) -> Result<ProcessId> {
        let pid = pid.map_or_else(|| self.caller(), Ok)?;
        ProcessId::of(pid).ok_or_else(|| Kind::NoJob.because(format_args!("the keeper sees no process {pid}")))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (count, last) = &mut *self.keeper.connections.lock();
        (*count, *last) = (*count - 1, Instant::now());
        self.keeper.processes.wake();
    }
}
