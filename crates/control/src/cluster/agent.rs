//! The agent: it takes one node's [`Part`] through the steps that it is told, and settles it when it is told no more.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpunap_os::process;
use gpunap_os::threads::catch;
use gpunap_protocol::{Kind, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::message::{self, Answer, Id, Reply, Step};
use super::part::{self, Part};
use super::plan::{Plan, Verb};
use super::slurm;
use crate::host::Host;
use crate::pause::Attempt;
use crate::{group, status};

/// Answers orders until they end. It serves any number of operations, one after another.
pub fn serve(host: &Arc<dyn Host>, node: &str, orders: impl Read + Send, answers: impl Write + Send) -> Result<()> {
    let answers = Mutex::new(answers);
    // If nobody listens, the orders end too, or the lease does.
    let answer = |id, reply| _ = message::write(&mut *answers.lock(), &Answer { node: node.into(), id, reply });
    let (sender, queue) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for line in message::lines(orders) {
                let id = serde_json::from_slice(&line).unwrap_or_default();
                match serde_json::from_slice(&line) {
                    Ok(step) => {
                        if let Step::Renew = step {
                            answer(id, done(()));
                        }
                        let _ = sender.send((id, step, Instant::now()));
                    }
                    Err(error) => {
                        let reason = format!("its gpunap cannot read an order ({error}); use the same on all nodes");
                        answer(id, Reply::Failed(Kind::Unsupported.because(reason)));
                    }
                }
            }
        });
        let mut agent = Agent { host, node, open: None, settled: None };
        loop {
            let left = agent.open.as_ref().map(|open| open.lease.saturating_sub(open.renewed.elapsed()));
            match queue.recv_timeout(left.unwrap_or(Duration::MAX)) {
                Ok((id, step, arrived)) => {
                    let reply = catch(|| agent.take(id, step, arrived)).unwrap_or_else(|it| Some(Reply::Failed(it)));
                    reply.into_iter().for_each(|reply| answer(id, reply));
                }
                Err(RecvTimeoutError::Timeout) => agent.settle().unwrap_or_else(|failure| host.note(&failure)),
                Err(RecvTimeoutError::Disconnected) => return agent.settle(),
            }
        }
    })
}

fn done(value: impl Serialize) -> Reply {
    Reply::Done(json!(value))
}

struct Agent<'a> {
    host: &'a Arc<dyn Host>,
    node: &'a str,
    open: Option<Open>,
    settled: Option<Settled>,
}

/// The last operation whose lease has run out. Its coordinator may only be late.
struct Settled {
    operation: u32,
    is_committed: bool,
    outcome: Result<()>,
}

/// An operation in progress.
struct Open {
    operation: u32,
    part: Part,
    lease: Duration,
    /// When its coordinator's last line arrived.
    renewed: Instant,
    /// How and when the last attempt at a standstill ended.
    paused: (Reply, Instant),
    /// Whether a step has failed, after which only an undo may follow.
    has_failed: bool,
}

impl Agent<'_> {
    fn take(&mut self, id: Id, step: Step, arrived: Instant) -> Result<Option<Reply>> {
        let open = self.open.take_if(|open| open.operation == id.operation);
        let settled = self.settled.as_ref().filter(|it| it.operation == id.operation);
        let (has_finished, outcome) = settled.map_or((false, Ok(())), |it| (it.is_committed, it.outcome.clone()));
        let reply = match (step, open) {
            (Step::Begin { plan }, open) => {
                // A second coordinator must not decide for the first, whose commit may be on its way.
                self.open = self.open.take().or(open);
                if self.open.is_some() {
                    return Err(Kind::Busy.because("its agent is at work on another operation; try again"));
                }
                self.settled = None;
                let [out, incoming] = self.pids(&plan)?;
                let part = Part::begin(self.host, plan.verb, &out, &incoming, &plan.options)?;
                let (reply, lease, paused) = (done(part.found()), plan.options.lease, (done(()), arrived));
                self.open =
                    Some(Open { operation: id.operation, part, lease, renewed: arrived, paused, has_failed: false });
                reply
            }
            (Step::Status { plan }, None) => {
                done(status::overview(part::members(&self.pids(&plan)?.concat())?.members))
            }
            (Step::Finish, Some(open)) => done(open.part.settle()?),
            (Step::Undo, Some(open)) => done(open.part.undo()?),
            (Step::Finish, None) if has_finished => done(outcome?),
            (Step::Undo, None) if has_finished => {
                return Err(Kind::Failed.because("its lease has run out after its commit, so it has finished"));
            }
            (Step::Undo, None) => done(outcome?),
            (Step::Renew, None) => return Ok(None),
            (step, Some(open)) => return Ok(self.open.insert(open).advance(step, arrived)),
            (_, None) => return Err(Kind::Failed.because("its lease has run out; a longer one allows for more delay")),
        };
        Ok(Some(reply))
    }

    /// All that may leave the GPU, and all that may come to it.
    fn pids(&self, plan: &Plan) -> Result<[Vec<u32>; 2]> {
        if let Some(job) = &plan.slurm {
            let all = slurm::pids(job, self.node)?;
            return Ok(if plan.verb == Verb::Resume { [Vec::new(), all] } else { [all, Vec::new()] });
        }
        let unknown = || Kind::Failed.because("the plan does not name this node");
        let roots = plan.nodes.get(self.node).ok_or_else(unknown)?;
        roots.out.iter().chain(&roots.incoming).try_for_each(|&root| group::check_owner(root).map(drop))?;
        Ok([&roots.out, &roots.incoming].map(|roots| roots.iter().copied().flat_map(process::tree).collect()))
    }

    fn settle(&mut self) -> Result<()> {
        let Some(Open { operation, part, .. }) = self.open.take() else { return Ok(()) };
        let (is_committed, outcome) = (part.is_committed(), catch(|| part.settle()));
        self.settled.insert(Settled { operation, is_committed, outcome }).outcome.clone()
    }
}

impl Open {
    /// Takes a step that leaves the operation open.
    fn advance(&mut self, step: Step, arrived: Instant) -> Option<Reply> {
        self.renewed = arrived;
        let of = |attempt| match attempt {
            Attempt::Paused(()) => done(()),
            Attempt::NotYet(failure) => Reply::NotYet(failure),
        };
        let outcome = match step {
            Step::Renew => return None,
            _ if self.has_failed => Err(Kind::Failed.because("an earlier step has failed")),
            Step::Pause { round, patience } => catch(|| self.part.pause(round, patience)).map(of),
            // The slice is for the nodes that stood still while this one was waiting for them.
            Step::Slice if arrived < self.paused.1 || !matches!(self.paused.0, Reply::Done(_)) => {
                return Some(self.paused.0.clone());
            }
            Step::Slice => catch(|| self.part.slice()).map(of),
            Step::Unpause => catch(|| self.part.unpause()).map(done),
            Step::Check { round, patience } => catch(|| self.part.check(round, patience)).map(of),
            Step::Move => catch(|| self.part.transfer()).map(done),
            Step::Commit => catch(|| self.part.commit()).map(done),
            _ => Err(Kind::Failed.because("that step is out of order")),
        };
        self.has_failed = outcome.is_err();
        let reply = outcome.unwrap_or_else(Reply::Failed);
        if matches!(step, Step::Pause { .. } | Step::Check { .. } | Step::Slice) {
            self.paused = (reply.clone(), Instant::now());
        }
        Some(reply)
    }
}
