//! `gpunap run --to`.

use std::fs;
use std::process::Command;

use gpunap_os::process;

use crate::snapshot_support::{Site, flip, hear, is_alive, processes, reseal, restored, until};
use crate::support::{Job, MIB, World, eventually, exit, programs, signal};

cases! {
    snapshots_are_periodic_and_the_same_line_continues: criu;
    a_crashed_job_is_restored_with_its_children: criu;
    a_job_without_snapshots_restarts_from_the_beginning: criu;
    a_warning_saves_and_stops_the_job: criu;
    a_stop_by_hand_is_no_crash: criu;
    a_store_takes_no_other_job: criu;
    a_job_that_outlives_its_supervisor_is_not_started_twice: criu;
    a_warning_to_every_process_harms_none: criu;
    the_warning_s_signal_still_works_within_the_job: criu;
    a_warning_finds_the_job_suspended: criu;
    a_warning_comes_in_mid_snapshot: criu;
    a_dead_worker_costs_no_good_snapshot: criu;
    restarts_that_fail_alike_go_further_back: criu;
    a_job_that_was_told_to_stop_has_not_finished: criu;
    a_job_that_ends_as_it_is_restored_has_finished: criu;
    another_folder_is_another_job_and_a_changed_environment_is_named: criu;
    a_record_of_version_1_goes_on: criu;
    a_store_that_cannot_be_used_keeps_the_job_from_starting: criu;
    a_job_is_made_saveable_unless_it_spans_nodes: criu;
    neither_a_url_nor_a_tilde_names_a_folder: sim;
}

/// A supervised shell that runs each line of its input. A trap that lets it go on sets `trapped`.
fn shell(site: &Site, options: &str) -> Command {
    let mut command = site.command(&format!("run --to STORE {options} --sim -- sh -c"));
    command.arg(r#"while read -r line || [ "$trapped" ]; do trapped=; eval "$line"; done"#);
    command
}

/// Has such a shell run a line, and returns the value of a word after that.
#[track_caller]
fn tell(job: &Job, line: &str, word: &str) -> String {
    job.send(format_args!("{line}\necho \"answer={word}\""));
    hear(job, "answer=").split_once('=').unwrap().1.into()
}

/// Waits for a periodic snapshot that begins after this call, and returns its id.
#[track_caller]
fn next_snapshot(site: &Site, job: &Job) -> u64 {
    let id = site.ids().last().unwrap_or(&0) + 2;
    hear(job, &format!("gpunap: snapshot {id} "));
    id
}

/// Signals a supervisor and all below it, as a service manager does, but the supervisor last.
fn signal_all(job: &Job, number: i32) {
    // SAFETY: kill takes plain numbers. A helper may have ended since.
    process::tree(job.pid).into_iter().rev().for_each(|pid| _ = unsafe { libc::kill(pid as i32, number) });
}

fn snapshots_are_periodic_and_the_same_line_continues(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--every 200ms --to STORE --keep 2 --restart 5", "");
    let job = site.start(line());
    let step = site.spin(&job);
    (0..4).for_each(|_| _ = hear(&job, "gpunap: snapshot "));
    site.world.run(&mut line()).refused(exit::BUSY, "another `gpunap run`");
    // A request to end is no crash.
    signal(job.pid, libc::SIGTERM);
    assert_eq!(job.finish().code(), Some(128 + libc::SIGTERM));
    let ids = site.ids();
    assert!(ids.len() == 2 && ids[0] >= 3, "{ids:?}");

    site.world.run(&mut site.trainer("--to STORE", "worker")).refused(exit::WRONG_STATE, "another command");
    let job = site.start(line());
    hear(&job, "gpunap: continuing from ");
    assert_eq!(restored(&job), ids[1]);
    assert!(site.spin(&job) > step);
    hear(&job, &format!("gpunap: snapshot {} ", ids[1] + 1));
    site.order("exit 0");
    assert!(job.finish().success());

    site.world.run(&mut line()).refused(exit::WRONG_STATE, "has finished");
    assert_eq!(site.gpunap("inspect STORE --json").json()["finished"], true);
    assert!(site.gpunap("restore STORE").stderr.contains("has finished"));
    flip(&site.store.join("job"), 50, 0);
    site.world.run(&mut line()).refused(exit::DAMAGED, "if the job has not finished");
    fs::remove_file(site.store.join("job")).unwrap();
    assert!(site.world.run(&mut line()).stderr.contains("continuing from"));
}

fn a_crashed_job_is_restored_with_its_children(world: World) {
    let site = Site::new(world);
    let job = site.start(site.trainer("--to STORE --restart 3", "worker partner"));
    for restart in 1..=3 {
        site.run_to(&job, 10 * restart);
        site.snapshot(&job, "");
        let lost = site.run_to(&job, 10 * restart + 5);
        site.order("run 0");
        // The worker outlives its parent.
        signal(processes(&job)[0], libc::SIGKILL);
        hear(&job, &format!("restart {restart} of 3"));
        assert_eq!(restored(&job), u64::from(restart));
        assert_eq!(processes(&job).len(), 3);
        assert_eq!(site.run_to(&job, 10 * restart + 5), lost);
    }
    site.order("exit 3");
    assert_eq!(job.finish().code(), Some(3));
}

fn a_job_without_snapshots_restarts_from_the_beginning(world: World) {
    let site = Site::new(world);
    let run = |script| site.world.run(site.command("run --to STORE --restart 2 --sim -- sh -c").arg(script));
    let outcome = run("echo started; exit 4");
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(4), "started\nstarted\nstarted\n"));
    assert_eq!(run("echo mended").ok(), "mended\n");
    ["verify STORE", "restore STORE"].map(|words| site.gpunap(words)).into_iter().for_each(|outcome| {
        outcome.refused(exit::NO_JOB, "holds no snapshot");
    });
    site.gpunap("run --to STORE --sim -- no-such-program").refused(127, "cannot run");
}

fn a_warning_saves_and_stops_the_job(world: World) {
    let site = Site::new(world);
    for round in 0..3 {
        let job = site.start(site.trainer("--to STORE --on-signal USR1 --restart 1", "worker"));
        if round > 0 {
            assert_eq!(restored(&job), u64::from(round));
        } else {
            hear(&job, "so that the job can be saved");
        }
        let steps = site.run_to(&job, 5 * round + 5);
        assert_eq!(steps.len(), 5, "{steps:?}");
        // A scheduler may warn every process.
        let all = processes(&job);
        all.iter().chain([&job.pid]).for_each(|&pid| signal(pid, libc::SIGUSR1));
        assert_eq!(until(&job, "the job is stopped").len(), 1);
        assert_eq!(job.finish().code(), Some(75));
        assert!(all.len() == 2 && !all.into_iter().any(is_alive));
    }
}

fn a_stop_by_hand_is_no_crash(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--to STORE --restart 1", "");
    let job = site.start(line());
    site.spin(&job);
    site.snapshot(&job, "--stop");
    assert_eq!(job.finish().code(), Some(75));
    let job = site.start(line());
    site.spin(&job);
    signal(processes(&job)[0], libc::SIGKILL);
    hear(&job, "restart 1 of 1");
    site.spin(&job);
}

fn a_store_takes_no_other_job(world: World) {
    let site = Site::new(world);
    let owner = site.start(site.trainer("--to STORE", ""));
    site.spin(&owner);
    let other = site.world.start(&mut site.world.under_with("--snapshots", programs::puppet())).ready("alloc 0 2M");
    let intrude = || site.gpunap(&format!("snapshot {} --to STORE --keep 1", other.pid));
    intrude().refused(exit::WRONG_STATE, "another command");
    site.snapshot(&owner, "--stop");
    fs::remove_file(site.store.join("job")).unwrap();
    intrude().refused(exit::WRONG_STATE, "another command");
    assert_eq!(site.ids(), [1]);
    other.verify();
}

fn a_job_that_outlives_its_supervisor_is_not_started_twice(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--every 200ms --to STORE", "");
    let first = site.start(line());
    let (step, root) = (site.spin(&first), processes(&first)[0]);
    (0..2).for_each(|_| _ = hear(&first, "gpunap: snapshot "));
    signal(first.pid, libc::SIGKILL);
    eventually("the supervisor has ended", || !is_alive(first.pid));
    site.spin(&first);
    site.world.run(&mut line()).refused(exit::WRONG_STATE, &format!("still runs as process {root}"));
    site.gpunap("restore STORE").refused(exit::WRONG_STATE, "still runs");
    signal(root, libc::SIGKILL);
    eventually("the job has ended", || !is_alive(root));
    let second = site.start(line());
    restored(&second);
    assert!(site.spin(&second) > step);
}

fn a_warning_to_every_process_harms_none(world: World) {
    let site = Site::new(world);
    for (round, number) in [libc::SIGTERM, libc::SIGUSR1, libc::SIGHUP, libc::SIGTERM].into_iter().enumerate() {
        let job = site.start(shell(&site, "--on-signal TERM,USR1 --on-signal HUP"));
        if round == 0 {
            // The shell shuts down on a signal, as torchrun does. The trainer has no handler.
            let trainer = programs::linked(source!("trainer.c"), &[]);
            let (trainer, order) = (trainer.display(), site.world.path("order"));
            tell(&job, &format!("trap 'kill -9 $!; exit' TERM HUP; {trainer} {} worker &", order.display()), "");
        } else {
            assert_eq!(restored(&job), round as u64);
        }
        site.spin(&job);
        signal_all(&job, number);
        hear(&job, "the job is stopped");
        assert_eq!(job.finish().code(), Some(75));
    }
}

fn the_warning_s_signal_still_works_within_the_job(world: World) {
    let site = Site::new(world);
    let job = site.start(shell(&site, "--on-signal TERM"));
    let start_worker = || {
        let worker = tell(&job, "sleep 600 &", "$!").parse().unwrap();
        eventually("the worker runs", || process::name(worker) == "sleep");
        worker
    };
    start_worker();
    assert_eq!(tell(&job, "kill $!; wait $!; status=$?", "$status"), "143");
    // One that goes to a single process from outside is no warning either.
    signal(start_worker(), libc::SIGTERM);
    assert_eq!(tell(&job, "wait $!; status=$?", "$status"), "143");
    signal(tell(&job, "trap 'trapped=1; echo caught' TERM", "$$").parse().unwrap(), libc::SIGTERM);
    hear(&job, "caught");
    assert!(job.finish().success() && site.ids().is_empty());
}

fn a_warning_finds_the_job_suspended(world: World) {
    let site = Site::new(world.with("GPUNAP_SIM_MEMORY", (96 * MIB).to_string()));
    let line = || site.trainer("--to STORE --on-signal USR1 --timeout 1s --keep 1", "");
    let job = site.start(line());
    site.spin(&job);
    site.snapshot(&job, "");
    let step = site.spin(&job);
    job.suspend("");
    let rival = site.world.start(&mut site.world.plain(programs::puppet())).ready("hog");
    signal(job.pid, libc::SIGUSR1);
    assert!(hear(&job, "gpunap: no snapshot").contains("stays suspended"));
    assert_eq!((job.state(), site.ids()), ("suspended".into(), vec![1]));

    assert!(rival.finish().success());
    signal_all(&job, libc::SIGUSR1);
    assert_eq!((job.finish().code(), site.ids()), (Some(75), vec![2]));
    assert!(site.spin(&site.start(line())) > step);
}

fn a_warning_comes_in_mid_snapshot(world: World) {
    let site = Site::new(world);
    let (line, mut step) = (|| site.trainer("--to STORE --every 1ms --on-signal TERM", "worker"), 0);
    for _ in 0..3 {
        let job = site.start(line());
        let before = std::mem::replace(&mut step, site.spin(&job));
        assert!(step > before);
        let root = processes(&job)[0];
        let is_frozen = || process::threads(root).iter().any(|thread| thread.state == 't');
        eventually("CRIU holds the job", is_frozen);
        signal_all(&job, libc::SIGTERM);
        hear(&job, "the job is stopped");
        assert_eq!(job.finish().code(), Some(75));
    }
}

fn a_dead_worker_costs_no_good_snapshot(world: World) {
    let site = Site::new(world);
    let line = || shell(&site, "--every 100ms --keep 1");
    let job = site.start(line());
    let worker = tell(&job, "sleep 600 &", "$!").parse().unwrap();
    next_snapshot(&site, &job);
    // It stays a zombie, since the shell waits for its input.
    signal(worker, libc::SIGKILL);
    next_snapshot(&site, &job);
    next_snapshot(&site, &job);
    job.send("exit 1");
    assert_eq!(job.finish().code(), Some(1));
    let ids = site.ids();
    assert_eq!(ids.len(), 2, "{ids:?}");

    // The next supervisor knows too.
    let job = site.start(line());
    assert_eq!(restored(&job), ids[0]);
    assert_eq!(tell(&job, "kill $!; wait $!; status=$?", "$status"), "143");
}

fn restarts_that_fail_alike_go_further_back(world: World) {
    let site = Site::new(world);
    let job = site.start(shell(&site, "--restart 2"));
    for state in ["sound", "doomed"] {
        tell(&job, &format!("state={state}"), "");
        site.snapshot(&job, "");
    }
    // The second waits in the pipe for the restored job.
    job.send("exit 7\nexit 7");
    assert!(hear(&job, "restart 1 of 2").ends_with("of 2"));
    assert!(hear(&job, "restart 2 of 2").ends_with("in 1 s"));
    assert_eq!((restored(&job), tell(&job, "", "$state")), (1, "sound".into()));
    assert!(job.finish().success());
}

fn a_job_that_was_told_to_stop_has_not_finished(world: World) {
    let site = Site::new(world);
    let line = || shell(&site, "--restart 1");
    let job = site.start(line());
    tell(&job, "trap 'exit $status' TERM; status=0", "");
    site.snapshot(&job, "");
    signal(job.pid, libc::SIGTERM);
    hear(&job, "has not finished");
    assert_eq!(job.finish().code(), Some(75));

    // Nor has it crashed, whatever its status.
    let job = site.start(line());
    restored(&job);
    tell(&job, "status=1", "");
    site.snapshot(&job, "");
    signal(job.pid, libc::SIGTERM);
    eventually("the supervisor has ended", || !is_alive(job.pid));
    assert_eq!(job.finish().code(), Some(1));
}

fn a_job_that_ends_as_it_is_restored_has_finished(world: World) {
    let site = Site::new(world);
    let line = || site.trainer("--to STORE --restart 1", "");
    let job = site.start(line());
    site.run_to(&job, 3);
    site.snapshot(&job, "--stop");
    assert_eq!(job.finish().code(), Some(75));
    site.order("exit 0");
    site.gpunap("restore STORE").ok();
    site.world.run(&mut line()).ok();
    site.world.run(&mut line()).refused(exit::WRONG_STATE, "has finished");
}

/// The shell's command line in a folder of its own.
fn shell_in(site: &Site, folder: &str) -> Command {
    fs::create_dir_all(site.world.path(folder)).unwrap();
    let mut command = shell(site, "");
    command.current_dir(site.world.path(folder));
    command
}

fn save_a_shell(site: &Site, command: &mut Command) {
    let job = site.world.start(command);
    tell(&job, "", "");
    site.snapshot(&job, "--stop");
    assert_eq!(job.finish().code(), Some(75));
}

fn another_folder_is_another_job_and_a_changed_environment_is_named(world: World) {
    let site = Site::new(world);
    save_a_shell(&site, shell_in(&site, "first").env("RATE", "slow"));
    site.world.run(&mut shell_in(&site, "second")).refused(exit::WRONG_STATE, "/first; use another folder");
    let outcome = site.world.run(shell_in(&site, "first").env("RATE", "fast").env("SLURM_JOB_ID", "2"));
    assert!(outcome.stderr.contains("environment has changed (RATE)") && !outcome.stderr.contains("fast"), "{outcome}");
    outcome.ok();
}

fn a_record_of_version_1_goes_on(world: World) {
    let site = Site::new(world);
    save_a_shell(&site, &mut shell_in(&site, "first"));
    reseal(&site.store.join("job"), 1, |payload| {
        let mut record: serde_json::Map<_, _> = serde_json::from_slice(payload).unwrap();
        record.retain(|name, _| ["command", "finished", "running"].contains(&name.as_str()));
        *payload = serde_json::to_vec(&record).unwrap();
    });
    let job = site.world.start(site.in_shell("exec \"$@\" 2>&1", shell(&site, "")).current_dir(site.world.path("")));
    let said = until(&job, "/first, not in this folder");
    assert!(!said.concat().contains("environment"), "{said:?}");
    assert!(job.finish().success());
    site.world.run(&mut shell_in(&site, "second")).refused(exit::WRONG_STATE, "has finished");
}

fn a_store_that_cannot_be_used_keeps_the_job_from_starting(world: World) {
    let site = Site::new(world);
    let line = || site.command("run --to STORE --sim -- echo started");
    fs::create_dir(&site.store).unwrap();
    for (options, cause) in [("ro", "Read-only"), ("size=16k", "space")] {
        let script =
            format!(r#"exec unshare -m sh -c 'mount -t tmpfs -o mode=700,{options} none STORE && exec "$@"' sh "$@""#);
        let outcome = site.world.run(&mut site.in_shell(&script, line()));
        assert_eq!(outcome.stdout, "");
        outcome.refused(exit::FAILED, cause);
    }
    assert_eq!(site.world.run(&mut line()).ok(), "started\n");
}

fn a_job_is_made_saveable_unless_it_spans_nodes(world: World) {
    let site = Site::new(world);
    let run = |options: &str, name, value| {
        let mut command = site.command(&format!("run {options} --sim -- sh -c"));
        command.arg(r#"echo "$GPUNAP_HIDE|$NCCL_IB_DISABLE|$GLOO_SOCKET_IFNAME""#);
        let outcome =
            site.world.run(&mut site.in_shell(&format!("exec env {name}={value} setsid --wait \"$@\""), command));
        (outcome.stderr.clone(), outcome.ok())
    };
    assert_eq!(run("", "OTHER", ""), (String::new(), "||\n".into()));
    for options in ["--snapshots", "--to STORE"] {
        let (said, found) = run(options, "NCCL_IB_DISABLE", "");
        assert_eq!((said.lines().count(), &*found), (1, "multicast,fabric||lo\n"));
        assert!(said.contains(" GLOO_SOCKET_IFNAME=lo") && !said.contains("NCCL_IB_DISABLE"), "{said}");
    }
    let (said, found) = run("--snapshots", "SLURM_NNODES", "2");
    assert!(said.contains("span nodes (SLURM_NNODES=2)") && found == "||\n", "{said}{found}");
}

fn neither_a_url_nor_a_tilde_names_a_folder(world: World) {
    let (here, home, job) = (world.path("here"), world.path("home"), world.puppet("alloc 0 2M"));
    [&here, &home].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let run = |words: &str| {
        world.run(world.command(&words.replace("PID", &job.pid.to_string())).current_dir(&here).env("HOME", &home))
    };
    for words in ["run --to X true", "snapshot PID --to X", "suspend PID --to X", "restore X", "inspect X", "verify X"]
    {
        for (folder, cause) in [("gs://bucket/x", "URL"), ("~somebody/x", "full path")] {
            let outcome = run(&words.replace('X', folder));
            assert!(outcome.status.code() == Some(exit::USAGE) && outcome.stderr.contains(cause), "{outcome}");
        }
    }
    run("suspend PID --to=~/x").ok();
    assert!(home.join("x").is_dir() && fs::read_dir(&here).unwrap().next().is_none());
}
