//! Files that the job writes, and that change after the snapshot.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::harness::Job;

/// One log for each thing that may happen to it, each with the line `NAME 0` in it.
fn job_with_logs(mode: &str) -> Job {
    Job::start(&format!(
        "
logs = [open(name, '{mode}', buffering=1) for name in ('grown', 'emptied', 'rotated', 'copied', 'deleted', 'reused')]
def step(number):
    for log in logs:
        print(number, file=log)
for log in logs:
    print(log.name, end=' ', file=log)
step(0)"
    ))
}

fn disturb_and_restore(job: &mut Job) {
    let snapshot = job.dump();
    job.ask("step('lost')");
    job.kill();
    fs::rename(job.path("rotated"), job.path("old")).unwrap();
    fs::copy(job.path("copied"), job.path("copied.1")).unwrap();
    fs::remove_file(job.path("deleted")).unwrap();
    for (name, contents) in [("emptied", ""), ("copied", ""), ("rotated", "newer\n"), ("reused", "another run\n")] {
        fs::write(job.path(name), contents).unwrap();
    }
    job.restore(&snapshot);
    job.ask("step(1)");
}

#[test]
#[ignore = "needs CRIU"]
fn overwritten_logs_go_back_to_the_snapshot_and_nothing_is_lost() {
    for mode in ["w", "w+"] {
        let mut job = job_with_logs(mode);
        disturb_and_restore(&mut job);
        for (name, contents) in [
            ("grown", "grown 0\n1\n"),
            ("grown.after-snapshot", "lost\n"),
            ("rotated", "rotated 0\n1\n"),
            ("rotated.after-snapshot", "newer\n"),
            ("old", "rotated 0\nlost\n"),
            ("copied", "copied 0\n1\n"),
            ("emptied", "1\n"),
            ("deleted", "1\n"),
            ("reused", "1\n"),
            ("reused.after-snapshot", "another run\n"),
        ] {
            assert_eq!(job.read(name), contents, "{name}, opened with {mode}");
        }
        let notes = job.restored.as_ref().unwrap().notes().join("\n");
        assert!(notes.contains("grown.after-snapshot") && notes.contains("deleted was emptied or removed"), "{notes}");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn appended_logs_stay_as_they_are() {
    for mode in ["a", "a+"] {
        let mut job = job_with_logs(mode);
        disturb_and_restore(&mut job);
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
fn each_restore_keeps_its_own_tail_whatever_the_name() {
    let mut job = Job::start(r"log = open(b'\xff log', 'wb', buffering=0); log.write(b'start ')");
    let snapshot = job.dump();
    for word in ["first", "second"] {
        job.ask(&format!("log.write(b'{word}')"));
        job.kill();
        job.restore(&snapshot);
    }
    let read = |name: &[u8]| fs::read_to_string(job.path("").join(OsStr::from_bytes(name))).unwrap();
    assert_eq!(read(b"\xff log"), "start ");
    assert_eq!(read(b"\xff log.after-snapshot"), "first");
    assert_eq!(read(b"\xff log.after-snapshot.2"), "second");
}

#[test]
#[ignore = "needs CRIU"]
fn a_file_updated_in_place_is_not_cut() {
    let mut job = Job::start("data = os.open('data', os.O_RDWR | os.O_CREAT); os.pwrite(data, b'one', 0)");
    let snapshot = job.dump();
    job.ask("os.pwrite(data, b'two', 3)");
    job.kill();
    assert!(job.restore(&snapshot).notes()[0].contains("is not rolled back"));
    assert_eq!(job.ask("os.pread(data, 9, 0)"), "b'onetwo'");
}
