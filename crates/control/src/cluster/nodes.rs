//! The coordinator's view of the agents: what each has answered, and which are lost.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpunap_protocol::{Failure, Kind, Result, socket};

use super::message::{self, Answer, Id, Order, Reply, Step};
use super::plan::Plan;

/// How often a lease is renewed in the time that it lasts.
const RENEWALS: u32 = 4;

/// See the module.
pub struct Nodes<'a> {
    orders: &'a mut dyn Write,
    answers: Receiver<Answer>,
    id: Id,
    lease: Duration,
    /// How long an agent may take to say its first word.
    start_up: Duration,
    started: Instant,
    renewed: Instant,
    /// Those that are not lost. Each has the number of renewals since its last word, if it has said any.
    live: BTreeMap<String, Option<u32>>,
    /// Those of which the carrier has said that it has reached them.
    reached: BTreeSet<String>,
    /// Those that have yet to answer the last order.
    awaited: BTreeSet<String>,
    /// The answers to the last order.
    pub replies: BTreeMap<String, Reply>,
    /// The first failure of each node that has had one, in the order in which they came.
    pub failures: Vec<(String, Failure)>,
    /// Those whose agent has ended or fallen silent.
    pub lost: BTreeSet<String>,
}

impl<'a> Nodes<'a> {
    pub fn new(plan: &Plan, orders: &'a mut dyn Write, answers: Receiver<Answer>) -> Result<Self> {
        let mut lot = [0; 4];
        socket::random(&mut lot)?;
        Ok(Self {
            orders,
            answers,
            id: Id { operation: u32::from_ne_bytes(lot) | 1, number: 0 },
            lease: plan.options.lease,
            start_up: plan.options.timeout.max(plan.options.lease),
            started: Instant::now(),
            renewed: Instant::now(),
            live: plan.nodes.keys().map(|node| (node.clone(), None)).collect(),
            reached: BTreeSet::new(),
            awaited: BTreeSet::new(),
            replies: BTreeMap::new(),
            failures: Vec::new(),
            lost: BTreeSet::new(),
        })
    }

    /// Gives all an order. Answers to earlier ones count from now on only if they are failures.
    pub fn send(&mut self, step: &Step) {
        self.id.number += 1;
        (self.awaited, self.replies) = (self.live.keys().cloned().collect(), BTreeMap::new());
        self.write(step, self.id);
    }

    fn write(&mut self, step: &Step, id: Id) {
        // If the carrier has gone, its answers end too, after those that say why.
        let _ = message::write(&mut self.orders, &Order { step, id });
    }

    /// Whether every node that is not lost has answered the last order.
    pub fn have_answered(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Whether a node has done the last order, even if it is lost by now.
    pub fn has_done(&self, node: &str) -> bool {
        matches!(self.replies.get(node), Some(Reply::Done(_)))
    }

    /// Listens until all have answered, `limit` has passed, or `enough` holds. The lease is renewed meanwhile.
    pub fn wait(&mut self, limit: Duration, enough: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !self.have_answered() && !enough(self) && started.elapsed() < limit {
            let until_renewal = (self.lease / RENEWALS).saturating_sub(self.renewed.elapsed());
            match self.answers.recv_timeout(until_renewal.min(limit.saturating_sub(started.elapsed()))) {
                Ok(answer) => self.hear(answer),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    self.lose_all(|_| Some("the link to its agent has ended".into()))
                }
            }
            if self.renewed.elapsed() >= self.lease / RENEWALS {
                // No node is blamed for an answer that has not been read.
                while let Ok(answer) = self.answers.try_recv() {
                    self.hear(answer);
                }
                self.renew();
            }
        }
    }

    /// Silence is counted in renewals, so that no node is blamed for the time in which this process was stopped.
    fn renew(&mut self) {
        let (lease, start_up, is_late) = (self.lease, self.start_up, self.started.elapsed() > self.start_up);
        self.lose_all(|unanswered| match unanswered {
            Some(count) => (count >= RENEWALS).then(|| format!("it has not answered for {lease:?}")),
            None => is_late.then(|| format!("its agent has not started within {start_up:?}")),
        });
        self.live.values_mut().flatten().for_each(|count| *count += 1);
        self.renewed = Instant::now();
        self.write(&Step::Renew, Id { number: 0, ..self.id });
    }

    fn hear(&mut self, Answer { node, id, reply }: Answer) {
        let Some(unanswered) = self.live.get_mut(&node) else { return };
        match reply {
            Reply::Lost(why) => return self.lose(node, why),
            Reply::Reached(()) => return self.reached.extend([node]),
            _ if id.operation != self.id.operation => return,
            _ => *unanswered = Some(0),
        }
        if let Reply::Failed(failure) = &reply {
            self.blame(&node, failure.clone());
        }
        if id == self.id && self.awaited.remove(&node) {
            self.replies.insert(node, reply);
        }
    }

    /// Notes a node's failure, unless it has had one.
    pub fn blame(&mut self, node: &str, failure: Failure) {
        if self.failures.iter().all(|(other, _)| other != node) {
            self.failures.push((node.into(), failure));
        }
    }

    fn lose(&mut self, node: String, why: String) {
        self.live.remove(&node);
        self.awaited.remove(&node);
        self.blame(&node, Kind::Failed.because(why));
        self.lost.insert(node);
    }

    fn lose_all(&mut self, why: impl Fn(Option<u32>) -> Option<String>) {
        let gone: Vec<_> = self.live.iter().filter_map(|(node, &count)| Some((node.clone(), why(count)?))).collect();
        // The carrier may hold all orders back until it has reached every node, which is no fault of the others.
        let is_held_back =
            self.live.values().all(Option::is_none) && gone.iter().any(|(node, _)| !self.reached.contains(node));
        for (node, why) in gone {
            if is_held_back && self.reached.contains(&node) {
                self.live.remove(&node);
                self.awaited.remove(&node);
            } else {
                self.lose(node, why);
            }
        }
    }
}
