//! The control sockets of a job and its keeper: rivals, nonsense and strangers.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpunap_protocol::job::{Request, Status};
use gpunap_protocol::socket;
use gpunap_simctl::Fault;

use crate::support::{Job, MIB, PATIENCE, Random, World, eventually, exit, programs, signal};

cases! {
    a_second_command_is_turned_away: sim_both;
    racing_commands_do_no_harm: sim_both;
    nonsense_does_no_harm: sim;
    idle_connections_do_no_harm: sim;
    a_job_that_is_polled_still_has_its_pool_prepared: sim;
    a_stopped_job_is_explained: sim;
    a_stopped_keeper_is_done_without: sim;
    a_name_that_is_cut_within_a_character: sim;
    another_network_namespace_is_named: root;
    another_user_gets_nowhere: root;
}

fn a_second_command_is_turned_away(world: World) {
    let job = world.puppet("alloc 0 4M");
    for (verb, call) in [("suspend", "cuCheckpointProcessLock"), ("resume", "cuCheckpointProcessRestore")] {
        let stuck = Fault::hang().call(call).arm(job.pid).unwrap();
        let first = world.begin(&mut world.command(&format!("{verb} {}", job.pid)));
        assert!(stuck.wait(PATIENCE).is_some());
        for second in ["suspend", "resume"] {
            job.gpunap(second).refused(exit::BUSY, "try again");
        }
        drop(stuck);
        first.finish().ok();
    }
    job.verify();
}

fn racing_commands_do_no_harm(world: World) {
    let job = world.puppet("alloc 0 4M; churn 2");
    let mut suspended = 0;
    for _ in 0..6 {
        let verbs = ["suspend", "resume", "suspend", "resume"];
        let racers = verbs.map(|verb| world.begin(&mut world.command(&format!("{verb} {}", job.pid))));
        for outcome in racers.map(|racer| racer.finish()) {
            assert!(matches!(outcome.status.code(), Some(0 | exit::WRONG_STATE | exit::BUSY)), "{outcome}");
            suspended += u32::from(outcome.stdout.starts_with("suspended"));
        }
    }
    assert!(suspended > 0);
    if job.state() == "suspended" {
        job.resume("");
    }
    job.make_progress();
    job.obey("calm; verify");
}

/// The names of the job's socket and its keeper's.
fn sockets(job: &Job) -> [String; 2] {
    let (_, own) = socket::job_names().into_iter().find(|(pid, _)| *pid == job.pid).unwrap();
    [own, job.status()["keeper"].as_str().unwrap().into()]
}

fn frame(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

/// Sends bytes, and returns all that comes back before the other side hangs up.
fn exchange(mut stream: UnixStream, bytes: &[u8]) -> String {
    stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.set_write_timeout(Some(PATIENCE))).unwrap();
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut answer = Vec::new();
    let ended = stream.read_to_end(&mut answer);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "it does not hang up");
    String::from_utf8_lossy(&answer).into_owned()
}

fn nonsense_does_no_harm(world: World) {
    let job = world.puppet("alloc 0 4M");
    let (keeper, names, mut random) = (job.keeper(), sockets(&job), Random(7));
    let noise: Vec<u8> = (0..100_000).map(|_| random.below(256) as u8).collect();
    let mut messages = vec![vec![], vec![1], vec![0xff; 64], frame("\"status\"")[..7].to_vec(), noise];
    messages.push([&(65u32 << 20).to_le_bytes()[..], &vec![b' '; 4 << 20]].concat());
    let texts = [
        "",
        "{}",
        "\"no_such_request\"",
        &"[".repeat(100_000),
        r#"{"pause":{"timeout_ms":-1}}"#,
        // Well formed, but out of turn.
        r#"{"suspend":{}}"#,
        r#"{"resume":{}}"#,
        "\"export\"",
        "\"park\"",
        r#"{"unpark":{"descriptors":18446744073709551615}}"#,
        r#"{"borrow":{"id":999}}"#,
    ];
    messages.extend(texts.map(frame));
    for name in &names {
        for message in &messages {
            let answer = exchange(socket::connect(name).unwrap(), message);
            assert!(!answer.contains("\"Ok\""), "{name} answered {answer}");
        }
    }
    job.verify();

    // Whoever pauses the job and goes away leaves it running.
    let answer =
        exchange(socket::connect(&names[0]).unwrap(), &frame(r#"{"pause":{"timeout_ms":18446744073709551615}}"#));
    assert!(answer.contains("\"Ok\""), "{answer}");
    job.verify();
    assert_eq!((&job.cycle()["keeper"], job.keeper()), (&true.into(), keeper));
    job.verify();
}

fn idle_connections_do_no_harm(world: World) {
    let job = world.puppet("alloc 0 4M");
    let names = sockets(&job);
    let connect = |count| (0..count).map(|index| socket::connect(&names[index % 2]).unwrap()).collect::<Vec<_>>();
    let few = connect(16);
    job.cycle();
    let flood = connect(400);
    job.obey("launch 0; verify");
    drop((few, flood));
    eventually("it answers again", || job.gpunap("status").status.success());
    job.cycle();
    job.verify();
}

fn a_job_that_is_polled_still_has_its_pool_prepared(world: World) {
    let job = world.puppet("alloc 0 4M");
    job.keeper();
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let began = Instant::now();
            while !is_over.load(Ordering::Relaxed) && began.elapsed() < 2 * PATIENCE {
                socket::connect_to_job(job.pid).unwrap().ask::<Status>(&Request::Status).unwrap();
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        job.obey("alloc 1 64M");
        eventually("the pool has grown", || {
            job.gpunap("status --json").json()["keeper"]["host_bytes"][0][1].as_u64() >= Some(68 * MIB)
        });
        is_over.store(true, Ordering::Relaxed);
    });
}

fn a_stopped_job_is_explained(world: World) {
    let job = world.puppet("alloc 0 4M");
    signal(job.pid, libc::SIGSTOP);
    let status = world.begin(&mut world.command("status --json"));
    job.gpunap("suspend").refused(exit::TIMEOUT, "kill -CONT");
    assert!(status.finish().json()["silent"].as_array().unwrap().contains(&job.pid.into()));
    signal(job.pid, libc::SIGCONT);
    job.verify();
}

fn a_stopped_keeper_is_done_without(world: World) {
    let job = world.puppet("alloc 0 4M");
    let keeper = job.keeper();
    assert_eq!(job.suspend("")["keeper"], true);
    signal(keeper, libc::SIGSTOP);
    let stat = || std::fs::read_to_string(format!("/proc/{keeper}/stat")).unwrap();
    eventually("the keeper has stopped", || stat().contains(") T"));
    assert_eq!(job.resume("")["keeper"], false);
    job.obey("verify; fill 0 0 1M 7");
    assert_eq!(job.cycle()["keeper"], false);
    signal(keeper, libc::SIGCONT);
    job.obey("verify; fill 0 2M 1M 8");
    assert_eq!(job.cycle()["keeper"], true);
    job.verify();
}

fn a_name_that_is_cut_within_a_character(world: World) {
    let link = world.path("run_训练模型");
    std::os::unix::fs::symlink(programs::puppet(), &link).unwrap();
    let job = world.start(&mut world.under(link)).ready("alloc 0 4M");
    job.cycle();
    job.verify();
}

fn another_network_namespace_is_named(world: World) {
    let job = world.start(world.under("unshare").arg("--net").arg(programs::puppet())).ready("alloc 0 4M");
    job.gpunap("suspend").refused(exit::NO_JOB, "another network namespace");
    let everyone = world.gpunap("status --json").json();
    assert!(everyone["unreachable"].as_array().unwrap().contains(&job.pid.into()), "{everyone}");
    let pid = job.pid.to_string();
    for verb in ["suspend", "resume"] {
        world.run(world.bare("nsenter").args(["--net", "-t", &pid]).arg(World::binary()).args([verb, &pid])).ok();
    }
    job.verify();
}

fn another_user_gets_nowhere(world: World) {
    const NOBODY: u32 = 65534;
    let job = world.puppet("alloc 0 4M");
    let copy = world.path("gpunap");
    world.run(world.bare("install").arg(World::binary()).arg(&copy)).ok();
    std::fs::set_permissions(world.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = world.bare(copy);
    world.run(command.args(["suspend", &job.pid.to_string()]).uid(NOBODY)).refused(exit::NO_JOB, "another user");

    for name in sockets(&job) {
        let ask = || exchange(socket::connect(&name).unwrap(), &frame("\"status\""));
        assert!(ask().contains("\"Ok\""));
        let as_stranger = || {
            // SAFETY: the bare system call changes the user of this thread only, which then ends.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, NOBODY, -1) }, 0);
            ask()
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(as_stranger).join().unwrap()), "");
    }
    job.cycle();
    job.verify();
}
