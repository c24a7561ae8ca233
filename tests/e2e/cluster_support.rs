//! Nodes on one machine: each has an agent and devices of its own, and the case carries the lines.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, PipeWriter, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{Job, World, eventually};

/// A child with pipes for its streams. Dropping it kills it.
pub struct Piped {
    pub child: Child,
    input: Option<PipeWriter>,
}

impl Piped {
    fn start(command: &mut Command) -> (Self, impl Iterator<Item = String> + use<>) {
        let (reader, input) = std::io::pipe().unwrap();
        let mut child = command.stdin(reader).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output: Box<dyn Read + Send> = Box::new(child.stdout.take().unwrap());
        (Self { child, input: Some(input) }, BufReader::new(output).lines().map_while(Result::ok))
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        self.kill();
    }
}

fn send(to: Option<&PipeWriter>, line: &str) {
    let _ = to.map(|mut to| to.write_all(format!("{line}\n").as_bytes()));
}

/// The world of the node with this number.
pub fn node(world: &World, number: usize) -> World {
    let devices = world.path(&format!("devices-{number}"));
    std::fs::create_dir_all(&devices).unwrap();
    world.clone().with("GPUNAP_SIM_DIR", devices)
}

/// What the case does with a line of the coordinator.
#[derive(PartialEq)]
pub enum Then {
    Pass,
    /// Kills the coordinator, and loses the line.
    Kill,
    /// Kills it, and passes the line on.
    KillAfter,
}

/// Agents named n0, n1 and so on.
pub struct Cluster {
    world: World,
    pub agents: RefCell<Vec<Piped>>,
    coordinator: Arc<Mutex<Option<PipeWriter>>>,
}

impl Cluster {
    pub fn new(world: &World, count: usize) -> Self {
        let coordinator = Arc::new(Mutex::new(None));
        let start = |number| {
            let ((agent, lines), to) =
                (Piped::start(&mut world.command(&format!("agent --node n{number}"))), coordinator.clone());
            let last = json!({ "node": format!("n{number}"), "lost": "its agent has ended" }).to_string();
            std::thread::spawn(move || lines.chain([last]).for_each(|line| send(to.lock().unwrap().as_ref(), &line)));
            agent
        };
        Self { world: world.clone(), agents: RefCell::new((0..count).map(start).collect()), coordinator }
    }

    /// The coordinator's last line.
    pub fn run(&self, plan: &Value) -> Value {
        self.run_with(plan, |_| Then::Pass)
    }

    /// The same, or null if it is killed. `meddle` sees each step before the agents do.
    pub fn run_with(&self, plan: &Value, mut meddle: impl FnMut(&str) -> Then) -> Value {
        let (mut coordinator, lines) = Piped::start(&mut self.world.command("coordinate"));
        send(coordinator.input.as_ref(), &plan.to_string());
        *self.coordinator.lock().unwrap() = coordinator.input.take();
        for line in lines {
            self.world.diary().note(&line);
            let parsed: Value = serde_json::from_str(&line).unwrap();
            let Some(then) = parsed["step"].as_str().map(&mut meddle) else {
                assert_eq!(coordinator.child.wait().unwrap().success(), parsed["error"].is_null(), "{parsed}");
                return parsed;
            };
            if then != Then::Pass {
                coordinator.kill();
            }
            if then != Then::Kill {
                self.agents.borrow().iter().for_each(|agent| send(agent.input.as_ref(), &line));
            }
            if then != Then::Pass {
                return Value::Null;
            }
        }
        panic!("the coordinator has ended without an outcome")
    }

    /// The result of a plan that succeeds.
    #[track_caller]
    pub fn ok(&self, plan: &Value) -> Value {
        let mut last = self.run(plan);
        assert!(last["error"].is_null(), "{last}");
        last["result"].take()
    }

    /// Ends the agents' input, and waits until they have settled.
    pub fn hang_up(self) {
        let mut agents = self.agents.borrow_mut();
        agents.iter_mut().for_each(|agent| agent.input = None);
        eventually("the agents end", || agents.iter_mut().all(|agent| agent.child.try_wait().unwrap().is_some()));
    }
}

/// A plan for jobs that have one process on each node, from the first on. Its times outlast any load on the machine.
pub fn plan(verb: &str, out: &[Job], incoming: &[Job]) -> Value {
    let pids = |job: &[Job], number| Vec::from_iter(job.get(number).map(|it: &Job| it.pid));
    let node = |number| (format!("n{number}"), json!({ "out": pids(out, number), "in": pids(incoming, number) }));
    let nodes: serde_json::Map<_, _> = (0..out.len().max(incoming.len())).map(node).collect();
    json!({ "do": verb, "nodes": nodes, "options": { "lease": 40, "timeout": 180 } })
}

/// `tests/programs/lockstep.py`, with one rank on each node.
pub struct Ring {
    world: World,
    pub ranks: Vec<Job>,
}

impl Ring {
    pub fn start(world: &World, count: usize) -> Self {
        let (name, text) = source!("lockstep.py");
        std::fs::write(world.path(name), text).unwrap();
        let start = |index: usize| {
            let mut command = node(world, index).under("python3");
            command.arg(world.path(name)).arg("run").arg(world.path(""));
            world.start(command.args([&index.to_string(), &count.to_string(), "127.0.0.1"]))
        };
        let ring = Self { world: world.clone(), ranks: (0..count).map(start).collect() };
        ring.make_progress();
        ring
    }

    fn steps(&self) -> usize {
        let steps = |index| std::fs::read_to_string(self.world.path(&format!("steps-{index}"))).unwrap_or_default();
        (0..self.ranks.len()).map(|index| steps(index).lines().count()).min().unwrap()
    }

    /// Waits until every rank has made a step that needs new data from all.
    #[track_caller]
    pub fn make_progress(&self) {
        let before = self.steps();
        eventually("the ranks go on", || self.steps() > before + 2 * self.ranks.len());
    }

    /// Compares all steps with an undisturbed run's, up to one from now on that reads all of the memory.
    #[track_caller]
    pub fn verify(&self) {
        let before = self.steps();
        eventually("the ranks go on", || self.steps() > before + 20);
        let mut check = self.world.bare("python3");
        check.arg(self.world.path("lockstep.py")).arg("check").arg(self.world.path(""));
        self.world.run(check.arg(self.ranks.len().to_string())).ok();
    }
}

/// Waits until all are in this state, and whatever took them there has let go of them.
#[track_caller]
pub fn settle(world: &World, job: &[Job], state: &str) {
    eventually(&format!("all are {state}"), || job.iter().all(|process| process.state() == state));
    let cluster = Cluster::new(world, job.len());
    let needless = if state == "running" { plan("resume", &[], job) } else { plan("suspend", job, &[]) };
    let mut last = Value::Null;
    eventually("they are free", || {
        last = cluster.run(&needless);
        last["error"]["kind"] != "busy"
    });
    assert_eq!(last["error"]["kind"], "wrong_state", "{last}");
}
