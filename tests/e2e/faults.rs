//! Driver calls that fail, and commands and keepers that die. The job must be left running or resumable.

use gpunap_simctl::{Fault, used_bytes};

use crate::support::{Job, MIB, PATIENCE, World, eventually, programs, signal};

cases! {
    each_call_of_suspend_fails_in_the_job: sim_both;
    each_call_of_resume_fails_in_the_job: sim_both;
    each_call_of_suspend_fails_in_the_keeper: sim;
    each_call_of_resume_fails_in_the_keeper: sim;
    each_call_fails_with_the_context_kept: sim_both;
    the_driver_stays_broken_for_a_while: sim_both;
    the_command_dies_at_each_stage: sim_both;
    the_keeper_dies_at_each_stage: sim;
    the_keeper_dies_when_some_buffers_have_gone: sim;
    the_keeper_dies_between_commands: sim, gpu;
    a_job_that_dies_takes_its_keeper_along: sim;
}

const UNKNOWN_ERROR: i32 = 999;
const BUFFERS: &str = "alloc 0 1100000; vmm 1 2M; fill 1 65536 2031616 0; alloc 2 1000";

fn each_call_of_suspend_fails_in_the_job(world: World) {
    let job = world.puppet(BUFFERS);
    fail_in_turn(&job, job.pid, "suspend", None);
}

fn each_call_of_resume_fails_in_the_job(world: World) {
    let job = world.puppet(BUFFERS);
    fail_in_turn(&job, job.pid, "resume", None);
}

fn each_call_of_suspend_fails_in_the_keeper(world: World) {
    let job = world.puppet(BUFFERS);
    fail_in_turn(&job, job.keeper(), "suspend", None);
}

fn each_call_of_resume_fails_in_the_keeper(world: World) {
    let job = world.puppet(BUFFERS);
    fail_in_turn(&job, job.keeper(), "resume", None);
}

fn each_call_fails_with_the_context_kept(world: World) {
    // Its managed memory keeps it there.
    let job = world.puppet(&format!("{BUFFERS}; managed 3 1000"));
    ["suspend", "resume"].into_iter().for_each(|verb| fail_in_turn(&job, job.pid, verb, None));
}

fn the_driver_stays_broken_for_a_while(world: World) {
    let job = world.puppet(BUFFERS);
    for verb in ["suspend", "resume"] {
        fail_in_turn(&job, job.pid, verb, Some(5));
    }
}

/// Fails each driver call that `victim` makes for a command, until the command makes no more. With `lasting`, only every
/// so many calls is tried, but all later ones fail too, and so does going back.
fn fail_in_turn(job: &Job, victim: u32, verb: &str, lasting: Option<usize>) {
    for nth in (1..).step_by(lasting.unwrap_or(1)) {
        // A scattered change and a long one, which take different ways.
        job.obey(format!("fill 0 0 1100000 {nth}; flip 1 {nth} 1; launch 2"));
        if verb == "resume" {
            job.suspend("");
        }
        let fault = Fault::fail(UNKNOWN_ERROR).nth(nth);
        let armed = if lasting.is_some() { fault.from_then_on() } else { fault }.arm(victim).unwrap();
        let outcome = job.gpunap(verb);
        let hit = armed.hit();
        drop(armed);

        let (state, context) = (job.state(), format!("call {nth}, {hit:?}: {outcome}"));
        let succeeded = outcome.status.success();
        let expected = if succeeded == (verb == "suspend") { "suspended" } else { "running" };
        assert!(succeeded || hit.is_some() && outcome.stderr.lines().count() == 1, "{context}");
        assert!(state == expected || lasting.is_some() && state == "suspended", "it is {state} after {context}");
        if state == "suspended" {
            let may_stay = lasting.is_some() || job.status()["context_stays"] == true;
            assert!(may_stay || !job.is_on_gpu(), "it is still on the GPU after {context}");
            let again = job.gpunap("resume");
            assert!(again.status.success(), "{again}\nafter {context}");
        }
        assert_eq!(job.ask("verify"), "ok", "after {context}");
        if hit.is_none() {
            assert!(nth > 10, "only {nth} calls");
            break;
        }
    }
    job.obey("handle 1");
}

/// The command, a call that it leads to, and whether the process that copies makes that call, as opposed to the job.
const STAGES: [(&str, &str, bool); 13] = [
    ("suspend", "cuCtxSynchronize", false),
    ("suspend", "cuCtxSetLimit", false),
    ("suspend", "cuMemMap", true),
    ("suspend", "cuLaunchKernel", true),
    ("suspend", "cuMemUnmap", false),
    ("suspend", "cuCheckpointProcessLock", false),
    ("suspend", "cuCheckpointProcessCheckpoint", false),
    ("resume", "cuMemCreate", true),
    ("resume", "cuCheckpointProcessRestore", false),
    ("resume", "cuCheckpointProcessUnlock", false),
    ("resume", "cuMemMap", false),
    ("resume", "cuLaunchKernel", true),
    ("resume", "cuCtxSetLimit", false),
];

/// Holds a command up at a stage, kills the process that `choose` names given the command's pid, and checks the job.
fn kill_at(world: &World, job: &Job, (verb, call, copier): (&str, &str, bool), choose: impl FnOnce(u32) -> u32) {
    let caller = if copier && world.has_keeper { job.keeper() } else { job.pid };
    job.obey("launch 0; flip 1 9 1");
    if verb == "resume" {
        job.suspend("");
    }
    let stuck = Fault::hang().call(call).arm(caller).unwrap();
    let command = world.begin(&mut world.command(&format!("{verb} --check {}", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some(), "{verb} does not call {call}");
    let victim = choose(command.pid());
    signal(victim, libc::SIGKILL);
    eventually("the victim is gone", || has_ended(victim));
    drop(stuck);
    let outcome = command.finish();

    let mut state = String::new();
    eventually("the job settles", || {
        state = job.state();
        ["running", "suspended"].contains(&&*state)
    });
    if state == "suspended" {
        job.resume("");
    }
    assert_eq!(job.ask("verify"), "ok", "at {call}: {outcome}");
}

fn has_ended(pid: u32) -> bool {
    std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(true, |mut open| open.next().is_none())
}

fn the_command_dies_at_each_stage(world: World) {
    let job = world.puppet(BUFFERS);
    STAGES.into_iter().for_each(|stage| kill_at(&world, &job, stage, |command| command));
}

fn the_keeper_dies_at_each_stage(world: World) {
    for stage in STAGES {
        let job = world.puppet(BUFFERS);
        let keeper = job.keeper();
        kill_at(&world, &job, stage, |_| keeper);
        job.cycle();
        job.verify();
    }
}

fn the_keeper_dies_when_some_buffers_have_gone(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    for is_room_taken in [false, true] {
        // The last buffer has nothing to move, so it goes after the others.
        let job = world.puppet("alloc 0 16M; alloc 1 16M; alloc 2 2M; fill 2 0 2M 0");
        let (keeper, squatter) = (job.keeper(), world.start(&mut world.plain(programs::puppet())).ready("alloc 0 2M"));
        let stuck = Fault::hang().call("cuMemUnmap").nth(2).arm(keeper).unwrap();
        let before = used_bytes(&world.devices(), 0).unwrap();
        let command = world.begin(&mut world.command(&format!("suspend {}", job.pid)));
        assert!(stuck.wait(PATIENCE).is_some());
        eventually("two buffers have gone", || used_bytes(&world.devices(), 0).unwrap() + 32 * MIB <= before);
        if is_room_taken {
            squatter.obey("hog");
        }
        signal(keeper, libc::SIGKILL);
        let outcome = command.finish();
        let (words, state) =
            if is_room_taken { ("nothing is lost", "suspended") } else { ("the job runs on", "running") };
        assert!(!outcome.status.success() && outcome.stderr.contains(words), "{outcome}");
        assert_eq!(job.state(), state);
        drop(squatter);
        if is_room_taken {
            job.resume("--wait");
        }
        job.verify();
        job.cycle();
        job.verify();
    }
}

fn the_keeper_dies_between_commands(world: World) {
    let job = world.puppet(BUFFERS);
    let keeper = job.keeper();
    assert_eq!(job.suspend("")["keeper"], true);
    signal(keeper, libc::SIGKILL);
    eventually("the keeper is gone", || has_ended(keeper));
    job.resume("--check");
    job.obey("verify; launch 0");
    job.cycle();
    job.verify();
}

fn a_job_that_dies_takes_its_keeper_along(world: World) {
    let job = world.puppet(BUFFERS);
    let keeper = job.keeper();
    let stuck = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(job.pid).unwrap();
    let command = world.begin(&mut world.command(&format!("suspend {}", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    signal(job.pid, libc::SIGKILL);
    let outcome = command.finish();
    assert!(!outcome.status.success() && outcome.stderr.lines().count() == 1, "{outcome}");
    eventually("nothing is left", || has_ended(keeper) && used_bytes(&world.devices(), 0).unwrap() == 0);
}
