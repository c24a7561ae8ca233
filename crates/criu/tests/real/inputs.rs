//! What the job only reads or watches.

use std::fs;
use std::io::Write;

use crate::harness::{Job, names_in};

fn reader() -> Job {
    Job::start(
        "
os.mkdir('in')
with open('in/put', 'w') as file:
    file.write('abcdef')
source = open('in/put', 'rb', buffering=0)
source.read(2)",
    )
}

#[test]
#[ignore = "needs CRIU"]
fn an_input_comes_back_if_it_is_gone_and_is_never_overwritten() {
    let mut job = reader();
    let snapshot = job.dump();
    job.kill();
    fs::remove_dir_all(job.path("in")).unwrap();
    job.restore(&snapshot);
    assert_eq!((job.ask("source.read()").as_str(), job.read("in/put").as_str()), ("b'cdef'", "abcdef"));
    for edited in ["ABCDEF", "ABCDEFGH", "A"] {
        job.kill();
        fs::write(job.path("in/put"), edited).unwrap();
        job.restore(&snapshot);
        assert_eq!((job.ask("source.read()").as_str(), job.read("in/put").as_str()), ("b'cdef'", edited));
        assert!(job.notes().contains("in/put has changed") && names_in(&job.path("in")) == ["put"], "{}", job.notes());
    }
}

#[test]
#[ignore = "needs CRIU"]
fn an_input_may_grow_and_one_that_is_not_saved_must_be_there() {
    let mut job = reader();
    let snapshots = [job.dump(), job.dump_uncovered(), job.dump_uncovered().in_version_1()];
    fs::File::options().append(true).open(job.path("in/put")).unwrap().write_all(b"gh").unwrap();
    for snapshot in &snapshots {
        job.kill();
        job.restore(snapshot);
        assert_eq!((job.ask("source.read()").as_str(), job.notes().as_str()), ("b'cdefgh'", ""));
    }
    job.kill();
    fs::write(job.path("in/put"), "ABCDEF").unwrap();
    assert!(job.refusal_of(&snapshots[1]).contains("(python3) reads, has changed"));
    fs::remove_file(job.path("in/put")).unwrap();
    for snapshot in &snapshots[1..] {
        let refusal = job.refusal_of(snapshot);
        assert!(refusal.contains("in/put, which") && refusal.contains("is gone"), "{refusal}");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn watched_and_working_folders_and_named_pipes_come_back() {
    let mut job = Job::start(
        "
import ctypes
libc, CREATE = ctypes.CDLL(None), 0x100
os.makedirs('all/watched'), os.mkdir('all/work'), open('all/file', 'w').close(), os.mkfifo('all/pipe')
watcher, pipe = libc.inotify_init(), os.open('all/pipe', os.O_RDWR)
libc.inotify_add_watch(watcher, b'all/file', 2), libc.inotify_add_watch(watcher, b'all/watched', CREATE)
os.mkdir('all/watched/unread'), os.write(pipe, b'queued'), os.chdir('all/work')",
    );
    let snapshot = job.dump();
    job.kill();
    fs::remove_dir_all(job.path("all")).unwrap();
    job.restore(&snapshot);
    let check = r"os.mkdir('../watched/new'), os.read(watcher, 99)[16:].strip(b'\0'), os.read(pipe, 9)";
    assert_eq!(job.ask(check), "(None, b'new', b'queued')");
    assert!(
        job.notes().contains("file is gone") && job.notes().contains("events that it had not read"),
        "{}",
        job.notes()
    );
}
