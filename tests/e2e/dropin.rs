//! The command under the name `cuda-checkpoint`.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use gpunap_simctl::{Fault, used_bytes};

use crate::support::{Job, MIB, Outcome, PATIENCE, World, eventually, exit, number, programs};

cases! {
    overlapping_toggles_all_end: sim;
    a_toggle_does_not_resume_half_of_those_that_share: sim;
    launch_job_becomes_the_program_under_gpunap: sim;
    takes_the_four_steps: sim_both, gpu;
    follows_criu_with_frozen_threads: sim, gpu;
    toggles_with_and_without_the_preload: sim, gpu;
    a_real_dump_finds_the_data_in_the_process: criu;
    failures_read_as_the_original_s: sim;
    a_lock_that_times_out_leaves_it_running: sim, gpu;
    an_interrupted_lock_leaves_it_running: sim;
    a_failed_lock_loses_nothing: sim;
    shared_and_managed_memory_are_refused: sim;
    the_state_is_known_in_mid_copy: sim;
    a_full_gpu_only_delays_it: sim;
    gpunap_s_commands_and_these_steps_do_not_mix: sim;
}

const ILLEGAL: &str = "the operation cannot be performed in the present state";

fn command(world: &World, words: &str) -> Command {
    let link = world.path("cuda-checkpoint");
    let _ = std::os::unix::fs::symlink(World::binary(), &link);
    let mut command = world.bare(link);
    command.args(words.split_whitespace());
    command
}

pub fn call(world: &World, words: &str, pid: u32) -> Outcome {
    world.run(&mut command(world, &format!("{words} --pid {pid}")))
}

/// Takes steps, each of which has to succeed without a word.
#[track_caller]
fn act(world: &World, actions: &str, pid: u32) {
    for action in actions.split(' ') {
        let outcome = call(world, &format!("--action {action}"), pid);
        assert!(outcome.status.success() && outcome.stdout.is_empty() && outcome.stderr.is_empty(), "{outcome}");
    }
}

#[track_caller]
fn state(world: &World, pid: u32) -> String {
    call(world, "--get-state", pid).ok().strip_suffix('\n').unwrap().to_owned()
}

/// Demands status 1, this first line, and `reason` in what follows.
#[track_caller]
fn fails(outcome: Outcome, line: &str, reason: &str) {
    let (first, rest) = outcome.stderr.split_once('\n').unwrap_or_default();
    let as_wanted = first == line && rest.contains(reason) && outcome.stdout.is_empty();
    assert!(outcome.status.code() == Some(1) && as_wanted, "expected '{line}' and '{reason}', but {outcome}");
}

#[track_caller]
fn action_fails(world: &World, action: &str, pid: u32, error: &str, reason: &str) {
    let outcome = call(world, &format!("--timeout 300 --action {action}"), pid);
    fails(outcome, &format!("Could not {action} on process ID {pid}: \"{error}\""), reason);
}

/// Threads that this one has stopped as CRIU does. Dropping it lets them go.
struct Frozen(Vec<i32>);

impl Frozen {
    fn all_but(pid: u32, awake: u32) -> Self {
        let mut frozen = Self(Vec::new());
        for task in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
            let thread: i32 = task.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: these requests take no pointers, and the thread belongs to a child of the case.
            let stopped = thread != awake as i32
                && unsafe {
                    libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize) == 0
                        && libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize) == 0
                        && libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL) == thread
                };
            frozen.0.extend(stopped.then_some(thread));
        }
        assert!(frozen.0.contains(&(pid as i32)), "cannot trace process {pid}");
        frozen
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for &thread in &self.0 {
            // SAFETY: the request takes no pointers.
            unsafe { libc::ptrace(libc::PTRACE_DETACH, thread, 0usize, 0usize) };
        }
    }
}

fn takes_the_four_steps(world: World) {
    let job = world.puppet("alloc 0 8M; vmm 1 4M; alloc 2 1000; stack 2048; record 0; launch 1");
    assert_eq!(state(&world, job.pid), "running");
    act(&world, "lock", job.pid);
    assert_eq!((state(&world, job.pid), job.state()), ("locked".into(), "locked".into()));
    assert!(number(&job.status(), "host_bytes") >= 12 * MIB);
    act(&world, "checkpoint", job.pid);
    assert_eq!(state(&world, job.pid), "checkpointed");
    assert!(!job.is_on_gpu());
    job.send("verify");
    act(&world, "restore", job.pid);
    assert_eq!(state(&world, job.pid), "locked");
    act(&world, "unlock", job.pid);
    assert_eq!(job.line(), "ok");
    assert_eq!((state(&world, job.pid), job.obey("replay 0; stack")), ("running".into(), "2048".into()));

    // The second lock may come before the buffers are back.
    act(&world, "lock unlock lock unlock", job.pid);
    job.obey("verify; launch 0");
    job.cycle();
    job.verify();
    assert!(job.finish().success());
}

fn follows_criu_with_frozen_threads(world: World) {
    let help = world.run(&mut command(&world, "-h")).ok();
    assert!(help.find("--action").is_some_and(|at| at < 2000));
    let job = world.puppet("alloc 0 8M; alloc 1 1000; launch 0; churn 2");
    job.make_progress();
    let awake: u32 = call(&world, "--get-restore-tid", job.pid).ok().trim_end().parse().unwrap();
    assert!(awake != job.pid && Path::new(&format!("/proc/{}/task/{awake}", job.pid)).exists());
    assert_eq!(state(&world, awake), "running");
    assert_eq!(call(&world, "--action lock --timeout 10000", job.pid).ok(), "");

    let frozen = Frozen::all_but(job.pid, awake);
    act(&world, "checkpoint", job.pid);
    assert_eq!((state(&world, awake), job.state()), ("checkpointed".into(), "locked".into()));
    assert!(!job.is_on_gpu());
    act(&world, "restore unlock", job.pid);
    assert_eq!(state(&world, awake), "running");
    drop(frozen);

    job.make_progress();
    job.obey("calm; verify");
    assert_eq!(job.state(), "running");
}

fn toggles_with_and_without_the_preload(world: World) {
    let script = "alloc 0 4M; launch 0";
    for job in [world.puppet(script), world.start(&mut world.plain(programs::puppet())).ready(script)] {
        assert_eq!(call(&world, "--toggle", job.pid).ok(), "");
        assert_eq!(state(&world, job.pid), "checkpointed");
        assert!(!job.is_on_gpu());
        assert_eq!(call(&world, "--toggle", job.pid).ok(), "");
        assert_eq!(state(&world, job.pid), "running");
        job.verify();
    }
}

fn a_real_dump_finds_the_data_in_the_process(world: World) {
    let [input, output, images] = ["input", "output", "images"].map(|name| world.path(name));
    world.run(world.bare("mkfifo").arg(&input)).ok();
    std::fs::create_dir(&images).unwrap();
    let mut start = world.under("sh");
    start.args(["-c", r#"exec "$0" <>"$1" >"$2" 2>&1"#]).args([&programs::puppet(), &input, &output]);
    let job = world.begin(&mut start);
    let obey = |script: &str, lines: usize| {
        std::fs::File::options().write(true).open(&input).unwrap().write_all(script.as_bytes()).unwrap();
        let answers = || std::fs::read_to_string(&output).unwrap_or_default();
        eventually("it has answered", || answers().lines().count() == lines);
        assert!(answers().lines().skip(1).all(|line| line.starts_with("ok")), "{}", answers());
    };
    let criu = |words: String| {
        let program = std::env::var_os("GPUNAP_CRIU").unwrap_or("criu".into());
        world.run(world.bare(program).args(words.split(' ')).args(["--shell-job", "-v1", "-D"]).arg(&images)).ok();
    };
    obey("alloc 0 8388608\nlaunch 0\n", 3);
    let pid = job.pid();
    act(&world, "lock checkpoint", pid);
    criu(format!("dump --tree {pid}"));
    assert!(!job.finish().status.success());

    criu("restore --restore-detached".into());
    act(&world, "restore unlock", pid);
    obey("verify\nquit\n", 4);
}

fn failures_read_as_the_original_s(world: World) {
    let (own, absent) = (std::process::id(), i32::MAX as u32);
    for pid in [own, absent] {
        let error = format!("process ID {pid}: \"initialization error\"");
        fails(call(&world, "--get-state", pid), &format!("Error getting process state for {error}"), "");
        fails(call(&world, "--toggle", pid), &format!("Error toggling CUDA in {error}"), "");
        fails(call(&world, "--action lock", pid), &format!("Could not lock on {error}"), "");
        let line = format!("Could not find restore thread for process ID {pid}");
        fails(call(&world, "--get-restore-tid", pid), &line, "");
    }
    call(&world, "--action nap", own).refused(1, "'nap' is not an action");

    let job = world.puppet("alloc 0 4M");
    for (wrong, right) in [
        ("checkpoint restore unlock", "lock"),
        ("lock restore", "checkpoint"),
        ("lock checkpoint unlock", "restore unlock"),
    ] {
        wrong.split(' ').for_each(|action| action_fails(&world, action, job.pid, ILLEGAL, ""));
        act(&world, right, job.pid);
    }
    job.verify();
}

fn overlapping_toggles_all_end(world: World) {
    let job = world.puppet("alloc 0 8M");
    for _ in 0..4 {
        let toggles = [(); 3].map(|()| world.begin(&mut command(&world, &format!("--toggle -p {}", job.pid))));
        assert!(toggles.map(|toggle| toggle.finish().status.success()).contains(&true));
    }
    if state(&world, job.pid) != "running" {
        call(&world, "--toggle", job.pid).ok();
    }
    job.verify();
}

fn a_toggle_does_not_resume_half_of_those_that_share(world: World) {
    let (job, [exporter, importer]) = world.launcher();
    exporter.obey("alloc 0 4M");
    importer.obey(format!("open 0 4M {}", exporter.obey("export 0")));
    job.suspend("");
    let line = format!("Error toggling CUDA in process ID {}: \"operation not supported\"", exporter.pid);
    fails(call(&world, "--toggle", exporter.pid), &line, &format!("with process {}", importer.pid));
    job.resume("");
    exporter.verify();
}

fn launch_job_becomes_the_program_under_gpunap(world: World) {
    let mut launcher = command(&world, "--launch-job");
    launcher.arg(programs::puppet()).env("LD_LIBRARY_PATH", World::simulator().parent().unwrap());
    let job = world.start(&mut launcher).ready("alloc 0 4M");
    assert_eq!(job.status()["tracked_bytes"], 4 * MIB);
    act(&world, "lock checkpoint restore unlock", job.pid);
    job.verify();
    world.run(&mut command(&world, "--launch-job")).refused(exit::FAILED, "needs a program");
}

fn a_lock_that_times_out_leaves_it_running(world: World) {
    let job = world.puppet("alloc 0 4M; block");
    action_fails(&world, "lock", job.pid, "device not ready", "work on the GPU has not ended");
    assert_eq!(state(&world, job.pid), "running");
    job.obey("unblock; verify");
}

fn an_interrupted_lock_leaves_it_running(world: World) {
    let job = world.puppet("alloc 0 4M; block");
    let waiting = Fault::hang().call("cuCtxSynchronize").arm(job.pid).unwrap();
    let lock = world.begin(&mut command(&world, &format!("--action lock --pid {}", job.pid)));
    assert!(waiting.wait(PATIENCE).is_some());
    drop((lock, waiting));
    job.obey("launch 0; unblock; verify");
    assert_eq!(state(&world, job.pid), "running");
    job.cycle();
}

fn a_failed_lock_loses_nothing(world: World) {
    let job = world.puppet("alloc 0 4M; alloc 1 2M");
    for name in ["cuMemUnmap", "cuCheckpointProcessLock"] {
        let fault = Fault::fail(999).call(name).from_then_on().arm(job.pid).unwrap();
        let outcome = call(&world, "--action lock", job.pid);
        drop(fault);
        fails(outcome, &format!("Could not lock on process ID {}: \"unknown error\"", job.pid), name);
        assert_eq!((state(&world, job.pid), job.state()), ("running".into(), "running".into()));
        job.obey("verify; launch 0");
    }
    act(&world, "lock checkpoint restore unlock", job.pid);
    job.verify();
}

fn shared_and_managed_memory_are_refused(world: World) {
    let lender = world.puppet("alloc 0 4M");
    let borrower = world.puppet(&format!("open 0 4M {}", lender.obey("export 0")));
    action_fails(&world, "lock", lender.pid, "operation not supported", &format!("with process {}", borrower.pid));
    borrower.obey("free 0; managed 1 1M");
    action_fails(&world, "lock", borrower.pid, "operation not supported", "managed memory");
    [lender, borrower].iter().for_each(Job::verify);
}

fn the_state_is_known_in_mid_copy(world: World) {
    let job = world.puppet("alloc 0 8M");
    let stuck = Fault::hang().call("cuMemcpyDtoHAsync").arm(job.pid).unwrap();
    let lock = world.begin(&mut command(&world, &format!("--action lock -p {}", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    assert_eq!(state(&world, job.pid), "running");
    action_fails(&world, "checkpoint", job.pid, ILLEGAL, "");
    drop(stuck);
    lock.finish().ok();
    act(&world, "unlock", job.pid);
    job.verify();
}

fn a_full_gpu_only_delays_it(world: World) {
    let world = world.without_keeper().with("GPUNAP_SIM_MEMORY", (128 * MIB).to_string());
    let job = world.puppet("alloc 0 16M");
    act(&world, "lock checkpoint", job.pid);
    assert_eq!(used_bytes(&world.devices(), 0).unwrap(), 0);
    let hog = world.start(&mut world.plain(programs::puppet())).ready("hog");
    action_fails(&world, "restore", job.pid, "out of memory", "the job needs");
    hog.obey("unhog");
    act(&world, "restore", job.pid);

    hog.obey("hog");
    act(&world, "unlock", job.pid);
    job.send("verify");
    eventually("it has tried", || job.status()["stalled"]["kind"] == "no_gpu_memory");
    assert!(job.gpunap("status").ok().contains("keeps trying to load its buffers"));
    hog.obey("unhog");
    assert_eq!(job.line(), "ok");
}

fn gpunap_s_commands_and_these_steps_do_not_mix(world: World) {
    let job = world.puppet("alloc 0 4M");
    act(&world, "lock checkpoint", job.pid);
    assert!(job.gpunap("status").ok().contains("held by cuda-checkpoint"));
    job.gpunap("suspend").refused(exit::WRONG_STATE, "cuda-checkpoint has locked");
    job.gpunap("resume").refused(exit::WRONG_STATE, "cuda-checkpoint has locked");
    call(&world, "--toggle", job.pid).ok();

    job.suspend("");
    assert_eq!(state(&world, job.pid), "checkpointed");
    action_fails(&world, "restore", job.pid, ILLEGAL, "gpunap has suspended it");
    call(&world, "--toggle", job.pid).ok();
    job.verify();
}
