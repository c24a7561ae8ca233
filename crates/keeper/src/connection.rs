//! Answering one request.

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use gpunap_control::keeper::Guard;
use gpunap_control::{DEFAULT_TIMEOUT, Job, Resume, kept_open};
use gpunap_os::process::ProcessId;
use gpunap_os::threads::{catch, worker};
use gpunap_protocol::keeper::{Event, Request};
use gpunap_protocol::{Channel, Failure, Kind, Result, socket};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::allocate::Margins;
use crate::keeper::Keeper;
use crate::transfer;

/// How long a caller may take to send its request.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a process that has been told to end waits for room to do so.
const LAST_WAIT: Duration = Duration::from_secs(3);
/// How long a snapshot waits for its pool.
const PREPARING: Duration = Duration::from_secs(3);
/// How often work is looked at whose command has died.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// A connection, which keeps the keeper alive.
pub struct Connection {
    keeper: &'static Keeper,
    channel: Channel,
}

impl Connection {
    /// Waits for a caller, and serves it from a thread of its own.
    pub fn accept(keeper: &'static Keeper, listener: &UnixListener) {
        let served = listener.accept().and_then(|(stream, _)| {
            let connection = socket::is_trusted(&stream).then(|| Self::new(keeper, stream.into()));
            connection.map(|connection| worker().spawn(move || connection.serve())).transpose()
        });
        if let Err(error) = served {
            tracing::warn!(%error, "cannot take a connection");
            // A lack of descriptors leaves the caller waiting, and would come back at once.
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn new(keeper: &'static Keeper, channel: Channel) -> Self {
        keeper.connections.lock().0 += 1;
        Self { keeper, channel }
    }

    fn serve(self) {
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
                    transfer::save(copier, copy, &spec, pid.is_some(), streaming, channel, keeper.copying())
                        .map(|transfer| client.note_save(&transfer, pid.is_some()))
                });
                processes.unsettle();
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
                    let _copying = keeper.copying();
                    transfer::load(copier, copy, &spec, margins, check, channel).inspect(|_| client.note_load())
                })?;
                return channel.send(&Ok::<_, Failure>(Event::Done(transfer)));
            }
            Request::Guard { pid, job, wake_pipe, generation, descriptors } => {
                let (process, descriptors) = (self.process(Some(pid))?, channel.receive_descriptors(descriptors)?);
                let guard = Guard::new(process, wake_pipe, generation, descriptors)?;
                let _ = channel.send(&Ok::<(), Failure>(()));
                return channel.receive::<()>().or_else(|_| {
                    tracing::warn!(pid, "the taker of a snapshot is gone; rolling back");
                    // After its driver restore, it must not run beside its own save.
                    processes.clients_of(process).iter().for_each(|client| client.await_transfer());
                    let outcome = guard.roll_back(host, || self.await_work(&job));
                    outcome.inspect_err(|failure| tracing::error!(pid, %failure, "cannot roll back"))
                });
            }
            Request::KeepOpen { pids, descriptors } => {
                let _open = channel.receive_descriptors(descriptors)?;
                channel.receive::<()>().unwrap_or_else(|_| self.await_work(&pids));
                return Ok(());
            }
            Request::Listen { pid } => {
                let socket =
                    descriptors.into_iter().next().ok_or_else(|| Kind::Failed.because("no socket has come"))?;
                return self.serve_network(&socket.into(), self.process(Some(pid))?);
            }
            Request::Attach => processes.add(self.process(None)?),
            Request::Prepare { pid: None, gpu, bytes, packed } => {
                processes.client(self.process(None)?, &gpu, packed)?.expect(bytes.min(keeper.first_save));
            }
            Request::Prepare { pid, gpu, bytes, packed } => {
                let (client, started) = (processes.client(self.process(pid)?, &gpu, packed)?, Instant::now());
                client.expect_snapshot(bytes);
                processes.wake();
                while client.is_preparing() && started.elapsed() < PREPARING {
                    std::thread::sleep(Duration::from_millis(5));
                }
                let _ =
                    channel.send(&Ok::<_, Failure>(client.is_ready_for(bytes))).and_then(|()| channel.receive::<()>());
                client.expect_snapshot(0);
                return Ok(());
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
                processes.unsettle();
            }
            Request::Release => processes.clients().iter().for_each(|(_, client)| client.leave_gpu()),
        }
        channel.send(&Ok::<(), Failure>(()))
    }

    fn await_work(&self, pids: &[u32]) {
        let is_at_work = |&pid: &u32| {
            let clients = ProcessId::of(pid).map(|it| self.keeper.processes.clients_of(it)).unwrap_or_default();
            clients.iter().any(|client| client.has_transfer()) || kept_open::is_moving(pid)
        };
        let started = Instant::now();
        // Also before the first look, since a request may still be on its way.
        std::thread::sleep(LOOK_AGAIN);
        while pids.iter().any(is_at_work) && started.elapsed() < DEFAULT_TIMEOUT {
            std::thread::sleep(LOOK_AGAIN);
        }
    }

    fn serve_network(&self, listener: &UnixListener, until: ProcessId) -> Result<()> {
        let pid = Pid::from_raw(until.pid as i32).ok_or(Errno::SRCH);
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty())).map_err(std::io::Error::from)?;
        rustix::net::listen(listener, -1).map_err(std::io::Error::from)?;
        self.channel.send(&Ok::<(), Failure>(()))?;
        loop {
            let mut watched = [PollFd::new(listener, PollFlags::IN), PollFd::new(&process, PollFlags::IN)];
            let _ = rustix::event::poll(&mut watched, None);
            match watched.map(|it| !it.revents().is_empty()) {
                [_, true] => return Ok(()),
                [true, _] => Self::accept(self.keeper, listener),
                _ => {}
            }
        }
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
