//! The coordinator: it takes all nodes through the phases together, and has all undo if one fails.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use gpunap_protocol::job::Phase;
use gpunap_protocol::{Failure, Kind, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::message::{self, Answer, Reply, Step};
use super::nodes::Nodes;
use super::outcome::{Done, Moved, Refusal, Survey};
use super::part::{Found, Side};
use super::plan::{Plan, Verb};
use crate::pause;
use crate::report::phase;
use crate::status::Overview;

/// How often full GPUs are looked at.
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// How many nodes' failures a message spells out.
const SPELT_OUT: usize = 3;

/// Reads a plan and then the agents' lines, and writes the orders for all agents and then the outcome.
pub fn coordinate(input: impl Read + Send + 'static, mut output: impl Write) -> Result<()> {
    let mut lines = message::lines(input);
    let plan = serde_json::from_slice::<Plan>(&lines.next().unwrap_or_default()).map_err(|error| error.to_string());
    let (sender, answers) = mpsc::channel();
    std::thread::spawn(move || lines.flat_map(|line| serde_json::from_slice(&line)).try_for_each(|it| sender.send(it)));
    let outcome = match plan.and_then(|plan| plan.check().map(|()| plan)) {
        Err(reason) => Err(Kind::Failed.because(format_args!("the plan cannot be used: {reason}")).into()),
        Ok(plan) if plan.verb == Verb::Status => {
            survey(&plan, &mut output, answers).map(|it| json!(it)).map_err(Refusal::from)
        }
        Ok(plan) => operate(&plan, &mut output, answers).map(|it| json!(it)),
    };
    let last = outcome.as_ref().map_or_else(|refusal| json!({ "error": refusal }), |it| json!({ "result": it }));
    message::write(&mut output, &last)?;
    outcome.map(drop).map_err(|refusal| refusal.failure)
}

/// Asks every node for the state of its processes.
pub fn survey(plan: &Plan, orders: &mut dyn Write, answers: Receiver<Answer>) -> Result<Survey> {
    let mut all = Nodes::new(plan, orders, answers)?;
    all.send(&Step::Status { plan: plan.clone() });
    all.wait(Duration::MAX, |_| false);
    let nodes: BTreeMap<String, Overview> = values(&mut all);
    let states = nodes.values().flat_map(|overview| &overview.processes).map(|it| it.status.state.to_string());
    let mut states: BTreeSet<String> = states.collect();
    let state = match (states.pop_first(), all.failures.is_empty()) {
        (None, false) => return Err(describe(&all.failures)),
        (None, true) => return Err(no_cuda("job")),
        _ if !states.is_empty() => "mixed".into(),
        (_, false) => "unknown".into(),
        (Some(state), true) => state,
    };
    Ok(Survey { state, nodes, silent: all.failures.into_iter().map(|(node, it)| (node, it.message)).collect() })
}

/// Suspends, resumes or switches.
pub fn operate(plan: &Plan, orders: &mut dyn Write, answers: Receiver<Answer>) -> std::result::Result<Done, Refusal> {
    let started = Instant::now();
    let mut run = Run { plan, nodes: Nodes::new(plan, orders, answers)?, phases: Vec::new(), has_decided: false };
    let mut has_spilled = false;
    let moved = loop {
        run.phases.clear();
        let refusal = match run.up_to_commit() {
            Ok(moved) => break moved,
            Err(failure) => run.undo(failure),
        };
        let Nodes { failures, replies, lost, .. } = &run.nodes;
        let has_gone_back = lost.is_empty() && replies.values().all(|reply| matches!(reply, Reply::Done(_)));
        let may_pass = |(node, failure): &(String, Failure)| match failure.kind {
            Kind::NoGpuMemory => plan.verb == Verb::Resume && started.elapsed() < plan.options.wait,
            Kind::NoHostMemory => !has_spilled && matches!(replies.get(node), Some(Reply::Done(Value::Bool(true)))),
            _ => false,
        };
        if !has_gone_back || failures.is_empty() || !failures.iter().all(may_pass) {
            return Err(refusal);
        }
        has_spilled = true;
        run.nodes.failures.clear();
        std::thread::sleep(LOOK_AGAIN);
    };
    run.finish()?;
    let done = match plan.verb {
        Verb::Suspend => "suspended",
        Verb::Resume => "resumed",
        _ => "switched",
    };
    Ok(Done { done, seconds: started.elapsed().as_secs_f64(), phases: run.phases, nodes: moved })
}

struct Run<'a> {
    plan: &'a Plan,
    nodes: Nodes<'a>,
    phases: Vec<Phase>,
    /// Whether the order to commit has gone out.
    has_decided: bool,
}

impl Run<'_> {
    fn up_to_commit(&mut self) -> Result<BTreeMap<String, Moved>> {
        let found = self.phase("begin", &Step::Begin { plan: self.plan.clone() })?;
        check_found(self.plan.verb, &found)?;
        if self.plan.verb != Verb::Resume {
            self.in_rounds("pause", |round, patience| Step::Pause { round, patience })?;
        }
        self.in_rounds("check", |round, patience| Step::Check { round, patience })?;
        let moved = self.phase("move", &Step::Move)?;
        self.commit().map(|()| moved)
    }

    /// A node that is lost after it has confirmed will finish, so the others must too.
    fn commit(&mut self) -> Result<()> {
        self.has_decided = true;
        self.hear_all("commit", &Step::Commit);
        let is_confirmed = self.nodes.failures.iter().all(|(node, _)| self.nodes.has_done(node));
        if is_confirmed { Ok(()) } else { self.check() }
    }

    /// A phase that waits for all, whatever fails.
    fn hear_all(&mut self, name: &str, step: &Step) {
        let started = Instant::now();
        tracing::debug!(phase = name);
        self.nodes.send(step);
        self.nodes.wait(Duration::MAX, |_| false);
        self.phases.push(phase(name, started));
    }

    fn phase<T: DeserializeOwned>(&mut self, name: &str, step: &Step) -> Result<BTreeMap<String, T>> {
        let started = Instant::now();
        tracing::debug!(phase = name);
        self.nodes.send(step);
        self.wait(Duration::MAX)?;
        self.phases.push(phase(name, started));
        let values = values(&mut self.nodes);
        self.check().map(|()| values)
    }

    /// Waits for all to answer, and not beyond the first failure.
    fn wait(&mut self, limit: Duration) -> Result<()> {
        self.nodes.wait(limit, |nodes| !nodes.failures.is_empty());
        self.check()
    }

    fn check(&self) -> Result<()> {
        if self.nodes.failures.is_empty() { Ok(()) } else { Err(describe(&self.nodes.failures)) }
    }

    /// The rounds of [`pause::pause`], with nodes for processes. They stop the job, or its neighbours.
    fn in_rounds(&mut self, name: &str, step: fn(u64, Duration) -> Step) -> Result<()> {
        tracing::debug!(phase = name);
        let (started, mut busy) = (Instant::now(), Vec::new());
        let outcome = pause::in_rounds(self.plan.options.timeout, |round, patience| {
            match self.try_pause(&step(round, patience), round, patience) {
                Ok(still_at_work) if !still_at_work.is_empty() => busy = still_at_work,
                final_outcome => return Ok(final_outcome.map(drop)),
            }
            Err(describe(&busy))
        });
        if outcome.is_err() {
            busy.into_iter().for_each(|(node, failure)| self.nodes.blame(&node, failure));
        }
        self.phases.push(phase(name, started));
        outcome?
    }

    /// Returns the nodes that have not come to a standstill. If there are any, all run on.
    ///
    /// A node runs only when it is told to, so all stand still together once all have answered the same order.
    fn try_pause(&mut self, step: &Step, round: u64, patience: Duration) -> Result<Vec<(String, Failure)>> {
        let busy = |nodes: &Nodes| -> Vec<_> {
            let failure = |reply: &Reply| if let Reply::NotYet(it) = reply { Some(it.clone()) } else { None };
            nodes.replies.iter().filter_map(|(node, reply)| Some((node.clone(), failure(reply)?))).collect()
        };
        let (started, mut slices) = (Instant::now(), 0);
        self.nodes.send(step);
        while pause::has_slices(round) {
            let sent = Instant::now();
            self.nodes.wait(Duration::MAX, |nodes| !nodes.replies.is_empty() || !nodes.failures.is_empty());
            // The answers of nodes that stand still are further apart on a slow link.
            self.wait(sent.elapsed() + pause::GRACE * (1 << (slices % 4)))?;
            if self.nodes.have_answered() || !busy(&self.nodes).is_empty() || started.elapsed() >= patience {
                break;
            }
            self.nodes.send(&Step::Slice);
            slices += 1;
        }
        self.wait(Duration::MAX)?;
        let busy = busy(&self.nodes);
        if !busy.is_empty() {
            self.nodes.send(&Step::Unpause);
            self.wait(Duration::MAX)?;
        }
        Ok(busy)
    }

    /// A node that is lost now goes on by itself. In a suspend it has nothing left to do.
    fn finish(&mut self) -> std::result::Result<(), Refusal> {
        self.hear_all("finish", &Step::Finish);
        // An agent may end once it has answered.
        let failures = std::mem::take(&mut self.nodes.failures);
        self.nodes.failures = failures.into_iter().filter(|(node, _)| !self.nodes.has_done(node)).collect();
        match self.check() {
            Err(failure) if self.plan.verb != Verb::Suspend => {
                Err(self.refusal(failure.and("all nodes had committed, so the job runs wherever its processes can")))
            }
            _ => Ok(()),
        }
    }

    /// Has all go back, and says where the job is then.
    fn undo(&mut self, failure: Failure) -> Refusal {
        tracing::info!(%failure, "undoing");
        self.nodes.send(&Step::Undo);
        self.nodes.wait(Duration::MAX, |_| false);
        let Nodes { failures, replies, lost, .. } = &self.nodes;
        if failures.is_empty() {
            return failure.into();
        }
        let mut stuck = Vec::new();
        for (node, reply) in replies {
            if let Reply::Failed(failure) = reply {
                stuck.push((node.clone(), failure.clone()));
            }
        }
        let causes: Vec<_> = failures.iter().filter(|failure| !stuck.contains(failure)).cloned().collect();
        let failure = if causes.is_empty() { failure } else { describe(&causes) };
        let as_before = match self.plan.verb {
            Verb::Suspend => "the job is as it was",
            Verb::Resume => "the job stays suspended",
            _ => "both jobs are as they were",
        };
        let failure = match (stuck.is_empty(), lost.is_empty()) {
            (false, _) => failure
                .and(format_args!("the others have gone back, but not {}; a resume lets all run", describe(&stuck))),
            (true, false) if self.has_decided => failure.and(
                "nodes that answer have gone back, and so does a lost one unless its commit arrived or it has no \
                 keeper; a resume lets all run",
            ),
            (true, false) => failure.and(format_args!(
                "{as_before}, since a lost node goes back by itself; one without a keeper may need a resume"
            )),
            (true, true) => failure.and(as_before),
        };
        self.refusal(failure)
    }

    fn refusal(&self, failure: Failure) -> Refusal {
        Refusal { failure, nodes: self.nodes.failures.iter().map(|(node, _)| node.clone()).collect() }
    }
}

/// What the nodes have answered that have done the last order.
fn values<T: DeserializeOwned>(nodes: &mut Nodes) -> BTreeMap<String, T> {
    let mut values = BTreeMap::new();
    for (node, reply) in std::mem::take(&mut nodes.replies) {
        let Reply::Done(value) = reply else { continue };
        match serde_json::from_value(value) {
            Ok(value) => _ = values.insert(node, value),
            Err(error) => {
                nodes.blame(&node, Kind::Unsupported.because(format_args!("its answer cannot be read: {error}")))
            }
        }
    }
    values
}

/// The failures of some nodes as one.
fn describe(failures: &[(String, Failure)]) -> Failure {
    let (first, rest) = failures.split_at(failures.len().min(SPELT_OUT));
    let mut parts: Vec<String> = first.iter().map(|(node, failure)| format!("node {node}: {failure}")).collect();
    parts.extend((!rest.is_empty()).then(|| format!("and {} more", rest.len())));
    first.first().map_or(Kind::Failed, |(_, failure)| failure.kind).because(parts.join("; "))
}

fn no_cuda(job: &str) -> Failure {
    Kind::NoJob.because(format_args!(
        "no process of the {job} uses CUDA under gpunap on any node; start it with `gpunap run -- COMMAND`, or try \
         again once it has initialised CUDA"
    ))
}

/// A node may have nothing to do, but not all of them.
fn check_found(verb: Verb, nodes: &BTreeMap<String, Found>) -> Result<()> {
    let check = |side: fn(&Found) -> Side, job: &str, state: &str| {
        if nodes.values().map(side).all(|side| side.found == 0) {
            Err(no_cuda(job))
        } else if nodes.values().map(side).all(|side| side.moving == 0) {
            Err(Kind::WrongState.because(format_args!("the {job} is {state} already, on every node")))
        } else {
            Ok(())
        }
    };
    match verb {
        Verb::Suspend => check(|it| it.out, "job", "suspended"),
        Verb::Resume => check(|it| it.incoming, "job", "running"),
        _ => check(|it| it.out, "outgoing job", "suspended").and(check(|it| it.incoming, "incoming job", "running")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Agents that give the answers of a function of the step, each a node and its reply.
    struct Scripted<F>(F, mpsc::Sender<Answer>);

    impl<F: Fn(&str) -> Vec<(&'static str, Reply)>> Write for Scripted<F> {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            let (order, id): (Value, _) = (serde_json::from_slice(line)?, serde_json::from_slice(line)?);
            for (node, reply) in self.0(order["step"].as_str().unwrap()) {
                self.1.send(Answer { node: node.into(), id, reply }).unwrap();
            }
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    fn suspend(lease: f64, script: impl Fn(&str) -> Vec<(&'static str, Reply)>) -> std::result::Result<Done, Refusal> {
        let options = json!({ "lease": lease, "timeout": lease });
        let plan = json!({ "do": "suspend", "nodes": { "a": {}, "b": {} }, "options": options });
        let (sender, answers) = mpsc::channel();
        operate(&serde_json::from_value(plan).unwrap(), &mut Scripted(script, sender), answers)
    }

    #[test]
    fn a_node_that_is_lost_after_its_commit_is_followed_and_one_before_is_not() {
        let with_commit = |answers: &[(&'static str, Reply)]| {
            suspend(600.0, |step| {
                let value = match step {
                    "commit" => return answers.into(),
                    "begin" => json!(Found { out: Side { found: 1, moving: 1 }, ..Found::default() }),
                    "move" => json!(Moved::default()),
                    _ => Value::Null,
                };
                vec![("a", Reply::Done(value.clone())), ("b", Reply::Done(value))]
            })
        };
        let (done, lost) = (|node| (node, Reply::Done(Value::Null)), ("a", Reply::Lost("gone".into())));
        assert_eq!(with_commit(&[done("a"), lost.clone(), done("b")]).unwrap().done, "suspended");
        assert_eq!(with_commit(&[lost, done("b")]).unwrap_err().nodes, ["a".to_string()].into());
    }

    #[test]
    fn only_the_node_that_was_not_reached_is_blamed_for_orders_that_are_held_back() {
        let blamed = |reached: &[&'static str]| {
            let greetings = |_: &str| reached.iter().map(|&node| (node, Reply::Reached(()))).collect();
            Vec::from_iter(suspend(0.1, greetings).unwrap_err().nodes)
        };
        assert_eq!(blamed(&["a"]), ["b"]);
        assert_eq!(blamed(&["a", "b"]), ["a", "b"]);
    }
}
