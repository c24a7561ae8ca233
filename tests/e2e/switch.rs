//! `gpunap switch`, above all between jobs that do not fit on the GPU together.

use gpunap_simctl::{Armed, Fault};

use crate::support::{Job, MIB, PATIENCE, Pending, World, eventually, exit, number, programs, signal};

cases! {
    jobs_that_fit_together_take_turns: sim_both, gpu;
    jobs_that_do_not_fit_together_take_turns: sim_both, alone;
    the_incoming_job_is_loaded_before_the_other_has_left: sim;
    the_load_begins_beside_the_incoming_driver_and_leaves_it_room: sim;
    a_keeper_that_dies_halfway_loses_nothing: sim;
    a_command_that_dies_halfway_loses_nothing: sim;
    an_incoming_job_that_dies_gives_the_gpu_back: sim;
    keepers_that_were_released_take_their_room_again: sim;
    each_call_fails_in_the_outgoing_job: sim;
    each_call_fails_in_the_incoming_job: sim;
    each_call_fails_in_the_outgoing_keeper: sim;
    each_call_fails_in_the_incoming_keeper: sim;
    a_job_that_cannot_fit_leaves_both_as_they_were: sim_both;
    an_exclusive_gpu_takes_one_job_at_a_time: sim_both;
    launchers_take_turns: sim;
    the_wrong_order_is_refused: sim;
}

/// A running job and a suspended one.
struct Pair {
    world: World,
    out: Job,
    incoming: Job,
}

impl Pair {
    /// Two that do not fit into a small simulated GPU together, each with a keeper of its own.
    fn crowded(world: World) -> Self {
        let world = world.with("GPUNAP_SIM_MEMORY", (44 * MIB).to_string());
        let incoming = world.clone().with("GPUNAP_SIM_FRESH", "garbage").puppet("alloc 0 4M; vmm 1 4M; alloc 2 4M");
        incoming.suspend("");
        let out = world.puppet("alloc 0 4M; vmm 1 4M; alloc 2 6M; alloc 3 2M; alloc 4 2M; alloc 5 1000");
        Self { world, out, incoming }
    }

    fn begin(&self) -> Pending {
        self.world.begin(&mut self.world.command(&format!("switch --json {} {}", self.out.pid, self.incoming.pid)))
    }

    /// Begins a switch, and holds it up where the outgoing job has given up only some of its buffers.
    fn halfway(&self) -> (Pending, Armed) {
        // The last buffer has nothing to move, so it goes after the others.
        self.out.obey("fill 4 0 2M 0");
        let stuck = Fault::hang().call("cuMemUnmap").nth(2).arm(self.out.keeper()).unwrap();
        let command = self.begin();
        assert!(stuck.wait(PATIENCE).is_some());
        eventually("the incoming job is loaded", || self.incoming.state() == "paused");
        assert_eq!(self.out.state(), "suspending");
        (command, stuck)
    }

    fn states(&self) -> [String; 2] {
        [self.out.state(), self.incoming.state()]
    }

    fn swap(&mut self) {
        std::mem::swap(&mut self.out, &mut self.incoming);
    }

    /// Switches, and checks the job that runs now.
    fn turn(&mut self) -> serde_json::Value {
        let report = self.begin().finish().json();
        assert_eq!(self.states(), ["suspended", "running"]);
        assert!(!self.out.is_on_gpu());
        self.swap();
        self.out.verify();
        report
    }
}

fn jobs_that_fit_together_take_turns(world: World) {
    let (out, incoming) = (world.puppet("alloc 0 8M"), world.puppet("alloc 0 4M; vmm 1 2M"));
    incoming.suspend("");
    let mut pair = Pair { world, out, incoming };
    for (seed, bytes) in [(1, 8 * MIB), (2, 6 * MIB), (3, 8 * MIB)] {
        pair.out.obey(format!("fill 0 1M 2M {seed}"));
        assert_eq!(number(&pair.turn()["out"], "tracked_bytes"), bytes);
    }
}

fn jobs_that_do_not_fit_together_take_turns(world: World) {
    let (unit, world) = (if world.is_gpu { 256 } else { 2 }, world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string()));
    let buffers: String = (0..12).map(|buffer| format!("alloc {buffer} {unit}M;")).collect();
    let squatter = world.start(&mut world.plain(programs::puppet()));
    let _squatter = squatter.ready(&format!("alloc 0 {}M; hog; free 0", 23 * unit));
    let incoming = world.puppet(&buffers);
    incoming.suspend("");
    let out = world.puppet(&buffers);
    incoming.gpunap("resume").refused(exit::NO_GPU_MEMORY, "stays suspended");
    let mut pair = Pair { world, out, incoming };
    for seed in 1..=3 {
        (0..12).for_each(|buffer| _ = pair.out.obey(format!("fill {buffer} 0 {unit}M {}", seed * 12 + buffer)));
        let report = pair.turn();
        assert_eq!(number(&report["out"], "moved_bytes"), 12 * unit * MIB);
        assert!(!pair.world.is_gpu || report["overlapped"] == true, "{report}");
    }
}

fn the_incoming_job_is_loaded_before_the_other_has_left(world: World) {
    let mut pair = Pair::crowded(world);
    pair.incoming.gpunap("resume").refused(exit::NO_GPU_MEMORY, "stays suspended");
    let (command, stuck) = pair.halfway();
    drop(stuck);
    assert_eq!(command.finish().json()["overlapped"], true);
    pair.swap();
    pair.out.verify();
    pair.turn();
}

fn the_load_begins_beside_the_incoming_driver_and_leaves_it_room(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let buffers: String = (0..24).map(|buffer| format!("alloc {buffer} 2M;")).collect();
    let incoming = world.puppet(&format!("{buffers} alloc 24 1000000"));
    incoming.suspend("");
    let mut pair = Pair { out: world.puppet(&buffers), incoming, world };
    // With the other job's memory still taken, the load fills all the room that it may.
    let stuck = [(&pair.incoming, "cuCheckpointProcessRestore"), (&pair.out, "cuCheckpointProcessCheckpoint")]
        .map(|(job, call)| Fault::hang().call(call).arm(job.pid).unwrap());
    let (_, keeper) = (pair.out.keeper(), pair.incoming.keeper());
    let loading = Fault::hang().call("cuMemCreate").arm(keeper).unwrap();
    let command = pair.begin();
    assert!(stuck.iter().chain([&loading]).all(|fault| fault.wait(PATIENCE).is_some()));
    drop(loading);
    assert!(Fault::hang().call("cuMemGetInfo").nth(30).arm(keeper).unwrap().wait(PATIENCE).is_some());
    let [restore, checkpoint] = stuck;
    drop(restore);
    eventually("the driver is back", || pair.incoming.state() == "resuming");
    drop(checkpoint);
    assert_eq!(command.finish().json()["overlapped"], true);
    pair.swap();
    pair.out.verify();
    pair.turn();
}

fn a_keeper_that_dies_halfway_loses_nothing(world: World) {
    let mut pair = Pair::crowded(world);
    let keeper = pair.out.keeper();
    let (command, _stuck) = pair.halfway();
    signal(keeper, libc::SIGKILL);
    let outcome = command.finish();
    assert!(!outcome.status.success() && outcome.stderr.contains("runs again"), "{outcome}");
    assert_eq!(pair.states(), ["running", "suspended"]);
    pair.out.verify();
    pair.turn();
    pair.turn();
}

fn a_command_that_dies_halfway_loses_nothing(world: World) {
    let mut pair = Pair::crowded(world);
    // Where the incoming job has its driver back and no buffer.
    let stuck = [(&pair.incoming, "cuCheckpointProcessUnlock"), (&pair.out, "cuCheckpointProcessCheckpoint")]
        .map(|(job, call)| Fault::hang().call(call).arm(job.pid).unwrap());
    let command = pair.begin();
    assert!(stuck.iter().all(|fault| fault.wait(PATIENCE).is_some()));
    signal(command.pid(), libc::SIGKILL);
    assert!(!command.finish().status.success());
    drop(stuck);
    eventually("both have left", || pair.states() == ["suspended"; 2] && !pair.incoming.is_on_gpu());
    pair.out.resume("");

    pair.out.obey("verify; fill 0 0 4M 7; fill 1 0 4M 8; fill 2 0 6M 9; fill 3 0 2M 10");
    let (command, stuck) = pair.halfway();
    signal(command.pid(), libc::SIGKILL);
    assert!(!command.finish().status.success());
    drop(stuck);
    eventually("the switch has ended", || pair.states() == ["suspended", "running"]);
    pair.swap();
    pair.out.verify();
    pair.turn();
}

fn an_incoming_job_that_dies_gives_the_gpu_back(world: World) {
    let pair = Pair::crowded(world);
    let keeper = pair.incoming.keeper();
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(pair.out.pid).unwrap();
    let coming = Fault::hang().call("cuMemGetInfo").arm(keeper).unwrap();
    let command = pair.begin();
    assert!(coming.wait(PATIENCE).is_some());
    signal(pair.incoming.pid, libc::SIGKILL);
    drop((coming, leaving));
    let outcome = command.finish();
    assert!(!outcome.status.success() && outcome.stderr.contains("runs again"), "{outcome}");
    pair.out.verify();
}

fn keepers_that_were_released_take_their_room_again(world: World) {
    let mut pair = Pair::crowded(world);
    for _ in 0..2 {
        pair.out.keeper();
        [&pair.out, &pair.incoming].iter().for_each(|job| _ = job.gpunap("keeper release").ok());
        assert_eq!(pair.turn()["out"]["keeper"], true);
    }
}

fn each_call_fails_in_the_outgoing_job(world: World) {
    fail_in_turn(world, |pair| pair.out.pid);
}

fn each_call_fails_in_the_incoming_job(world: World) {
    fail_in_turn(world, |pair| pair.incoming.pid);
}

fn each_call_fails_in_the_outgoing_keeper(world: World) {
    fail_in_turn(world, |pair| pair.out.keeper());
}

fn each_call_fails_in_the_incoming_keeper(world: World) {
    fail_in_turn(world, |pair| pair.incoming.keeper());
}

/// Fails each driver call that `victim` makes for a switch, until the switch makes no more.
fn fail_in_turn(world: World, victim: impl Fn(&Pair) -> u32) {
    let mut pair = Pair::crowded(world);
    let victim = victim(&pair);
    for nth in 1.. {
        pair.out.obey(format!("fill 0 0 1M {nth}; flip 3 {nth} 1"));
        let armed = Fault::fail(999).nth(nth).arm(victim).unwrap();
        let outcome = pair.begin().finish();
        let hit = armed.hit();
        drop(armed);
        let context = format!("call {nth}, {hit:?}: {outcome}");
        if outcome.status.success() {
            pair.swap();
            assert_eq!(pair.out.ask("verify"), "ok", "after {context}");
            pair.turn();
        } else {
            assert!(hit.is_some() && outcome.stderr.lines().count() == 1, "{context}");
            assert_eq!(pair.states(), ["running", "suspended"], "after {context}");
            assert_eq!(pair.out.ask("verify"), "ok", "after {context}");
        }
        if hit.is_none() {
            return assert!(nth > 10, "only {nth} calls");
        }
    }
}

fn a_job_that_cannot_fit_leaves_both_as_they_were(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let incoming = world.puppet("alloc 0 16M; alloc 1 16M; alloc 2 16M; alloc 3 16M");
    incoming.suspend("");
    let out = world.puppet("alloc 0 4M");
    let squatter = world.start(&mut world.plain(programs::puppet())).ready("alloc 0 40M");
    let words = format!("switch {} {}", out.pid, incoming.pid);
    world.gpunap(&words).refused(exit::NO_GPU_MEMORY, "runs again");
    assert_eq!((out.state(), incoming.state(), incoming.is_on_gpu()), ("running".into(), "suspended".into(), false));
    out.verify();
    squatter.obey("free 0");
    world.gpunap(&words).ok();
    incoming.verify();
}

fn an_exclusive_gpu_takes_one_job_at_a_time(world: World) {
    let world = world.with("GPUNAP_SIM_EXCLUSIVE", "1");
    let incoming = world.puppet("alloc 0 4M");
    incoming.suspend("");
    let mut pair = Pair { out: world.puppet("alloc 0 4M"), incoming, world };
    for words in ["resume", "resume --wait=300ms"] {
        pair.incoming.gpunap(words).refused(exit::NO_GPU_MEMORY, "exclusive compute mode");
        assert_eq!(pair.states(), ["running", "suspended"]);
    }
    (0..3).for_each(|_| _ = pair.turn());
}

fn launchers_take_turns(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    let start = || {
        let (launcher, ranks) = world.launcher::<2>();
        ranks.iter().for_each(|rank| _ = rank.obey("alloc 0 6M; alloc 1 6M; alloc 2 4M"));
        (launcher, ranks)
    };
    let mut incoming = start();
    incoming.0.suspend("");
    let mut out = start();
    for seed in 1..=3 {
        out.1.iter().for_each(|rank| _ = rank.obey(format!("fill 1 0 6M {seed}")));
        let words = format!("switch {} {}", out.0.pid, incoming.0.pid);
        let fault = Fault::fail(999).call("cuCheckpointProcessCheckpoint").arm(out.1[1].pid).unwrap();
        world.gpunap(&words).refused(exit::FAILED, "runs again");
        drop(fault);
        out.1.iter().for_each(Job::verify);
        world.gpunap(&words).ok();
        std::mem::swap(&mut out, &mut incoming);
        out.1.iter().for_each(Job::verify);
    }
}

fn the_wrong_order_is_refused(world: World) {
    let pair = Pair::crowded(world);
    let words = format!("switch {} {}", pair.incoming.pid, pair.out.pid);
    pair.world.gpunap(&words).refused(exit::WRONG_STATE, "name the running job first");
    assert_eq!(pair.states(), ["running", "suspended"]);
}
