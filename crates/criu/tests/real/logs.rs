//! Files that the job writes, and that change after the snapshot.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::harness::{Job, Snapshot};

/// One log for each thing that may happen to it, each with the line `NAME 0` in it.
fn job_with_logs(mode: &str) -> Job {
    Job::start(&format!(
        "
logs = [open(name, '{mode}', buffering=1) for name in ('grown', 'emptied', 'rotated', 'copied.log', 'deleted', 'reused')]
def step(number):
    for log in logs:
        print(number, file=log)
for log in logs:
    print(log.name, end=' ', file=log)
step(0)"
    ))
}

fn disturb(job: &mut Job) {
    job.ask("step('lost')");
    job.kill();
    fs::rename(job.path("rotated"), job.path("old")).unwrap();
    fs::copy(job.path("copied.log"), job.path("copied.log.1")).unwrap();
    fs::remove_file(job.path("deleted")).unwrap();
    for (name, contents) in [("emptied", ""), ("copied.log", ""), ("rotated", "newer\n"), ("reused", "another run\n")] {
        fs::write(job.path(name), contents).unwrap();
    }
}

fn go_on(job: &mut Job, snapshot: &Snapshot) {
    job.restore(snapshot);
    job.ask("step(1)");
}

#[test]
#[ignore = "needs CRIU"]
fn overwritten_logs_go_back_to_the_snapshot_and_nothing_is_lost() {
    for mode in ["w", "w+"] {
        let mut job = job_with_logs(mode);
        let snapshot = job.dump();
        disturb(&mut job);
        go_on(&mut job, &snapshot);
        for name in ["grown", "emptied", "rotated", "copied.log", "deleted", "reused"] {
            assert_eq!(job.read(name), format!("{name} 0\n1\n"), "opened with {mode}");
        }
        for (name, contents) in [
            ("grown.after-snapshot", "grown 0\nlost\n"),
            ("rotated.after-snapshot", "newer\n"),
            ("old", "rotated 0\nlost\n"),
            ("reused.after-snapshot", "another run\n"),
        ] {
            assert_eq!(job.read(name), contents, "{name}, opened with {mode}");
            assert!(name == "old" || job.notes().contains(name), "{}", job.notes());
        }
    }
}

#[test]
#[ignore = "needs CRIU"]
fn logs_that_are_not_saved_are_cut_or_found_again_and_never_made_up() {
    for version_1 in [false, true] {
        let mut job = job_with_logs("w");
        let snapshot = if version_1 { job.dump_uncovered().in_version_1() } else { job.dump_uncovered() };
        disturb(&mut job);
        let lost = ["emptied", "deleted", "reused"];
        let refusal = job.refusal_of(&snapshot);
        assert!(lost.iter().any(|name| refusal.contains(name)) && refusal.contains("does not hold it"), "{refusal}");
        let restored = job.try_restore_leaving(&crate::harness::criu(), &snapshot, &lost.map(|name| job.path(name)));
        job.restored = Some(restored.unwrap());
        job.ask("step(1)");
        for (name, contents) in [
            ("grown", "grown 0\n1\n"),
            ("grown.after-snapshot", "lost\n"),
            ("rotated", "rotated 0\n1\n"),
            ("rotated.after-snapshot", "newer\n"),
            ("old", "rotated 0\nlost\n"),
            ("copied.log", "copied.log 0\n1\n"),
            ("emptied", "1\n"),
            ("deleted", "1\n"),
            ("reused", "another run\n1\n"),
        ] {
            assert_eq!(job.read(name), contents, "{name}");
        }
    }
}

#[test]
#[ignore = "needs CRIU"]
fn appended_logs_stay_as_they_are() {
    for mode in ["a", "a+"] {
        let mut job = job_with_logs(mode);
        let snapshot = job.dump_uncovered();
        disturb(&mut job);
        go_on(&mut job, &snapshot);
        for (name, contents) in [
            ("grown", "grown 0\nlost\n1\n"),
            ("rotated", "newer\n1\n"),
            ("emptied", "1\n"),
            ("deleted", "1\n"),
            ("reused", "another run\n1\n"),
        ] {
            assert_eq!(job.read(name), contents, "{name}, opened with {mode}");
        }
    }
}

#[test]
#[ignore = "needs CRIU"]
fn each_restore_keeps_its_own_copy_whatever_the_name() {
    let mut job = Job::start(r"log = open(b'\xff log', 'wb', buffering=0); log.write(b'start ')");
    let snapshot = job.dump();
    for word in ["first", "second"] {
        job.ask(&format!("log.write(b'{word}')"));
        job.kill();
        job.restore(&snapshot);
    }
    let read = |name: &[u8]| fs::read_to_string(job.path("").join(OsStr::from_bytes(name))).unwrap();
    assert_eq!(read(b"\xff log"), "start ");
    assert_eq!(read(b"\xff log.after-snapshot"), "start first");
    assert_eq!(read(b"\xff log.after-snapshot.2"), "start second");
}

#[test]
#[ignore = "needs CRIU"]
fn a_log_that_another_process_writes_too_is_never_cut() {
    // The other writer has ended by the restore, or begins after the snapshot.
    for before_snapshot in [true, false] {
        let mut job = Job::start("log = open('log', 'w', buffering=1); print('job 0', file=log)");
        let code = format!("log = open({:?}, 'a', buffering=1)", job.path("log"));
        let early = before_snapshot.then(|| Job::start(&code));
        let snapshot = job.dump();
        let other = early.unwrap_or_else(|| Job::start(&code));
        other.ask("print('other', file=log)");
        let (name, _other) = (format!("process {} (python3)", other.pid()), (!before_snapshot).then_some(other));
        job.kill();
        job.restore(&snapshot);
        job.ask("print('job 1', file=log)");
        assert_eq!(job.read("log"), "job 0\nother\njob 1\n");
        assert!(job.notes().contains("not rolled back") && job.notes().contains(&name), "{}", job.notes());
    }
}
