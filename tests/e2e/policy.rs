//! Guards, deadlines, room and undo, which every command shares.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use gpunap_control::{Installed, Resume, Suspend};
use gpunap_protocol::socket::DETACHED_THREAD;
use gpunap_simctl::Fault;

use crate::snapshot_support::Site;
use crate::support::{Job, MIB, PATIENCE, World, eventually, exit, number, programs, signal};

cases! {
    several_processes_come_back_to_the_gpu_that_they_filled: sim_both;
    several_processes_that_fill_their_gpu_are_snapshotted: criu;
    two_resumes_do_not_count_on_the_same_room: sim_both;
    a_command_that_loses_the_race_leaves_the_job_alone: sim;
    a_rollback_without_room_lets_no_process_run_alone: sim;
    room_that_cannot_be_measured_is_no_room: sim;
    a_process_whose_main_thread_has_exited_lives: sim;
    the_timeout_binds_the_command: sim;
    a_server_at_its_limit_on_open_files_is_resumed: sim_both;
    failed_snapshots_leak_no_descriptors: criu;
    a_failed_resume_leaves_a_copy_on_disk_there: sim;
    a_loss_is_not_called_none: sim;
    a_job_that_exits_is_said_to_have_ended: sim;
    status_answers_at_every_moment_of_a_snapshot: criu;
    a_lost_job_is_shown_as_lost: criu;
    a_constructor_that_waits_at_the_gate_holds_nothing_up: criu;
    the_library_alone_suspends_and_resumes: sim;
}

fn six_that_fill_the_gpu(world: World, options: &str) -> (World, Job) {
    let world = world.with("GPUNAP_SIM_MEMORY", (384 * MIB).to_string());
    let script = "for n in 1 2 3 4 5 6; do \"$0\" fill & done; wait";
    let job = world.start(world.under_with(options, "sh").args(["-c", script]).arg(tenant()));
    (0..6).for_each(|_| assert_eq!(job.line(), "full"));
    (world, job)
}

fn tenant() -> std::path::PathBuf {
    programs::linked(source!("tenant.c"), &[])
}

fn states(job: &Job) -> Vec<String> {
    let status = job.gpunap("status --json").json();
    status["processes"].as_array().unwrap().iter().map(|it| it["state"].as_str().unwrap().into()).collect()
}

fn several_processes_come_back_to_the_gpu_that_they_filled(world: World) {
    let (_world, job) = six_that_fill_the_gpu(world, "");
    job.cycle();
    assert_eq!(states(&job), ["running"; 6]);
}

fn several_processes_that_fill_their_gpu_are_snapshotted(world: World) {
    let (world, job) = six_that_fill_the_gpu(world, "--snapshots");
    Site::new(world).snapshot(&job, "");
    assert_eq!(states(&job), ["running"; 6]);
}

fn two_resumes_do_not_count_on_the_same_room(world: World) {
    // Nearly all that they need is the driver's to take, and its restore fails for good without room.
    let world = world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let [first, second] = [(); 2].map(|()| {
        let job = world.puppet("alloc 0 2M; pool 1 50M");
        job.suspend("");
        job
    });
    let stuck = Fault::hang().call("cuCheckpointProcessRestore").arm(first.pid).unwrap();
    let resume = world.begin(&mut world.command(&format!("resume {}", first.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    second.gpunap("resume --timeout 300ms").refused(exit::BUSY, &format!("process {}, is about to take", resume.pid()));
    let rival = world.begin(&mut world.command(&format!("resume {}", second.pid)));
    drop(stuck);
    resume.finish().ok();
    rival.finish().refused(exit::NO_GPU_MEMORY, "stays suspended");
    first.verify();
    first.suspend("");
    second.resume("");
    second.verify();
}

fn a_command_that_loses_the_race_leaves_the_job_alone(world: World) {
    let (job, ranks) = world.launcher::<2>();
    ranks.iter().for_each(|rank| _ = rank.obey("alloc 0 4M"));
    // The loser has found the first process running, and waits for the second one's status.
    let stuck = Fault::hang().call("cuDeviceGetCount").arm(ranks.iter().map(|rank| rank.pid).max().unwrap()).unwrap();
    let loser = world.begin(&mut world.command(&format!("suspend {}", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    let first = ranks.iter().min_by_key(|rank| rank.pid).unwrap();
    first.suspend("");
    drop(stuck);
    assert!(!loser.finish().status.success());
    assert_eq!(first.state(), "suspended");
}

fn a_rollback_without_room_lets_no_process_run_alone(world: World) {
    let world = world.without_keeper().with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string());
    let (job, [leaving, failing]) = world.launcher();
    [&leaving, &failing].iter().for_each(|rank| _ = rank.obey("alloc 0 16M"));
    let squatter = world.start(&mut world.plain(programs::puppet())).ready("");
    let faults = [Fault::hang().call("cuMemUnmap"), Fault::fail(999).call("cuCheckpointProcessLock")];
    let [stuck, _failing] = faults.map(|fault| fault.arm(failing.pid).unwrap());
    let command = world.begin(&mut world.command(&format!("suspend {}", job.pid)));
    eventually("one has left", || stuck.hit().is_some() && leaving.state() == "suspended");
    squatter.obey("alloc 0 16M; hog; free 0");
    drop(stuck);
    command.finish().refused(exit::FAILED, "nothing is lost");
    assert_eq!(states(&job), ["suspended"; 2]);
    squatter.obey("unhog");
    job.resume("");
    [leaving, failing].iter().for_each(Job::verify);
}

fn room_that_cannot_be_measured_is_no_room(world: World) {
    let job = world.clone().without_keeper().puppet("alloc 0 4M");
    job.suspend("");
    let mut resume = world.command(&format!("resume {}", job.pid));
    world.run(resume.env("GPUNAP_HOME", "/proc/nowhere")).refused(exit::FAILED, "cannot tell how much");
    assert_eq!(job.state(), "suspended");
    job.resume("");
    job.verify();
}

fn a_process_whose_main_thread_has_exited_lives(world: World) {
    let exporter = world.puppet("alloc 0 4M");
    let importer = world.start(world.under(tenant()).args(["headless", &exporter.obey("export 0")]));
    assert_eq!(importer.line(), "open");
    let status = || std::fs::read_to_string(format!("/proc/{}/status", importer.pid)).unwrap();
    eventually("its main thread has exited", || status().contains("\nState:\tZ"));
    exporter.gpunap("suspend").refused(exit::UNSUPPORTED, &format!("with process {}", importer.pid));
    assert_eq!(importer.state(), "running");
    importer.suspend("--keep-context");
    importer.resume("");
}

fn the_timeout_binds_the_command(world: World) {
    let (stopped, stuck) = (world.puppet("alloc 0 4M; block"), world.puppet("alloc 0 4M"));
    let calls = [(&stopped, "cuCtxSynchronize"), (&stuck, "cuCheckpointProcessCheckpoint")];
    let faults = calls.map(|(job, call)| Fault::hang().call(call).arm(job.pid).unwrap());
    let commands = calls.map(|(job, _)| world.begin(&mut world.command(&format!("suspend --timeout 2s {}", job.pid))));
    assert!(faults.iter().all(|fault| fault.wait(PATIENCE).is_some()));
    signal(stopped.pid, libc::SIGSTOP);
    let [first, second] = commands.map(|command| command.finish());
    first.refused(exit::TIMEOUT, "does not answer");
    second.refused(exit::TIMEOUT, "has made no progress");
    signal(stopped.pid, libc::SIGCONT);
    drop(faults);
    stopped.obey("unblock; verify");
    eventually("the suspend has ended", || stuck.state() == "suspended");
    stuck.resume("");
    stuck.verify();
}

fn a_server_at_its_limit_on_open_files_is_resumed(world: World) {
    for limits in ["-Sn", "-n"] {
        let script = format!("ulimit {limits} 96 && exec \"$0\" serve");
        let job = world.start(world.under("sh").args(["-c", &script]).arg(tenant()));
        let address = format!("127.0.0.1:{}", job.line());
        job.suspend("");
        let clients: Vec<_> = (0..120).map(|_| TcpStream::connect(&address).unwrap()).collect();
        assert_eq!(job.line(), "no more descriptors");
        drop(clients);
        job.resume("");
        let client = TcpStream::connect(&address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(BufReader::new(client).lines().next().unwrap().unwrap(), "intact", "with ulimit {limits}");
    }
}

fn failed_snapshots_leak_no_descriptors(world: World) {
    let job = world.puppet("alloc 0 4M; alloc 1 2M");
    let (keeper, site) = (job.keeper(), Site::new(world));
    let open = || [job.pid, keeper].map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count());
    let fail = || {
        let snapshot = site.command(&format!("snapshot {} --to STORE", job.pid));
        let outcome = site.world.run(&mut site.in_shell("ulimit -f 1000 && exec \"$@\"", snapshot));
        assert!(!outcome.status.success() && outcome.stderr.contains("the job runs on"), "{outcome}");
    };
    fail();
    job.verify();
    let before = open();
    (0..4).for_each(|_| fail());
    eventually("they are closed", || open().iter().zip(before).all(|(now, before)| *now <= before));
    job.verify();
}

fn a_failed_resume_leaves_a_copy_on_disk_there(world: World) {
    let (job, ranks) = world.launcher::<2>();
    ranks.iter().for_each(|rank| _ = rank.obey("alloc 0 4M"));
    job.suspend(&format!("--to {}", world.path("disk").display()));
    let fault = Fault::fail(999).call("cuCheckpointProcessRestore").arm(ranks[1].pid).unwrap();
    job.gpunap("resume").refused(exit::FAILED, "nothing is lost");
    drop(fault);
    let open = std::fs::read_dir(format!("/proc/{}/fd", ranks[0].pid)).unwrap().flatten();
    assert!(open.flat_map(|link| link.path().read_link()).any(|file| file.starts_with(world.path("disk"))));
    assert!(states(&job) == ["suspended"; 2] && !ranks[0].is_on_gpu());
    let report = job.resume("");
    assert_eq!((number(&report, "checked_bytes"), &report["keeper"]), (8 * MIB, &false.into()));
    ranks.iter().for_each(Job::verify);
}

fn a_loss_is_not_called_none(world: World) {
    let (job, [exporter, importer]) = world.launcher();
    exporter.obey("alloc 0 4M");
    importer.obey(format!("open 0 4M {}", exporter.obey("export 0")));
    job.suspend("");
    signal(exporter.pid, libc::SIGKILL);
    eventually("it has ended", || states(&job).len() == 1);
    let outcome = job.gpunap("resume");
    assert!(!outcome.stderr.contains("nothing is lost"), "{outcome}");
    outcome.refused(exit::DAMAGED, "the only copy");
}

fn a_job_that_exits_is_said_to_have_ended(world: World) {
    let job = world.puppet("alloc 0 4M");
    let stuck = Fault::hang().call("cuCtxSynchronize").arm(job.pid).unwrap();
    let command = world.begin(&mut world.command(&format!("suspend {}", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    signal(job.pid, libc::SIGTERM);
    command.finish().refused(exit::NO_JOB, &format!("process {} has ended", job.pid));

    // A driver that has been shut down answers with 4.
    let job = world.puppet("alloc 0 4M");
    let _exiting = Fault::fail(4).call("cuCtxSynchronize").arm(job.pid).unwrap();
    job.gpunap("suspend").refused(exit::NO_JOB, "it is exiting");
}

fn status_answers_at_every_moment_of_a_snapshot(world: World) {
    let (job, site) = (world.puppet("alloc 0 2M"), Site::new(world));
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..8 {
        let mut command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE", job.pid)));
        while !command.has_ended() {
            seen.insert(job.state());
        }
        command.finish().ok();
    }
    assert!(seen.contains("snapshotting") && !seen.contains("failed"), "{seen:?}");
}

fn a_lost_job_is_shown_as_lost(world: World) {
    let job = world.puppet("alloc 0 4M");
    let (keeper, site) = (job.keeper(), Site::new(world));
    // The job comes back from CRIU only after the keeper's copy has begun, and the command waits for that.
    let stuck = Fault::hang().call("cuLaunchKernel").arm(keeper).unwrap();
    let command = site.world.begin(&mut site.command(&format!("snapshot {} --to STORE --stop", job.pid)));
    assert!(stuck.wait(PATIENCE).is_some());
    // Until it has closed its sockets, it still has its buffers and could go back by itself.
    let is_detached = || gpunap_os::process::threads(job.pid).iter().any(|it| it.comm == DETACHED_THREAD);
    eventually("it has left", || job.state() == "snapshotting" && is_detached());
    [keeper, command.pid()].into_iter().for_each(|pid| signal(pid, libc::SIGKILL));
    assert!(!command.finish().status.success());
    eventually("it is shown as lost", || job.state() == "failed");
    job.gpunap("resume").refused(exit::FAILED, "has lost its GPU state");
}

/// It holds the dynamic loader's lock meanwhile.
fn a_constructor_that_waits_at_the_gate_holds_nothing_up(world: World) {
    let source = r#"#include "driver.h"
        __attribute__((constructor)) static void spin(void) {
            for (puts("in"); access(getenv("STOP"), F_OK); usleep(1000)) cuCtxSynchronize();
        }"#;
    let (library, stop) = (programs::linked(("spinner.c", source), &["-shared"]), world.path("stop"));
    let job = world.clone().with("STOP", &stop).puppet("alloc 0 4M");
    job.send(format!("dlopen {}", library.display()));
    assert!([job.line(), job.line()].contains(&"in".into()));
    job.cycle();
    job.suspend("--keep-context");
    job.resume("");
    Site::new(world).snapshot(&job, "");
    std::fs::write(stop, "").unwrap();
    job.obey("calm; verify");
}

fn the_library_alone_suspends_and_resumes(world: World) {
    let puppet = world.puppet("alloc 0 4M");
    let job = gpunap_control::Job::new(&Installed::at(World::binary()), puppet.pid).unwrap();
    assert_eq!(job.suspend(&Suspend::default()).unwrap().transfer().moved_bytes, 4 * MIB);
    assert!(!puppet.is_on_gpu());
    job.resume(&Resume::default()).unwrap();
    puppet.verify();
    let pid = puppet.pid;
    assert!(puppet.finish().success());
    assert_eq!(job.status().unwrap_err().message, format!("process {pid} has ended"));
}
