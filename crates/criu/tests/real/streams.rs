//! Standard streams on pipes, sockets and files.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use crate::harness::Job;

/// A job that shares its streams with a child, and has a duplicate of its output.
const TALKER: &str = "
child = subprocess.Popen(['sh', '-c', 'while read word; do echo child $word; done'], stdin=subprocess.PIPE, bufsize=0)
duplicate = os.dup(1)
def say(text, fd=1):
    os.write(fd, text.encode() + b'\\n')
";

fn line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line
}

/// Restores the job onto three pipes, and checks that each stream leads to its own.
fn check_on_pipes(job: &mut Job) {
    let snapshot = job.dump();
    job.kill();
    let ((input, mut feed), (output, out), (errors, err)) =
        (io::pipe().unwrap(), io::pipe().unwrap(), io::pipe().unwrap());
    job.restore_with(&snapshot, [input.as_fd(), out.as_fd(), err.as_fd()]);
    drop((out, err));
    let (mut output, mut errors) = (BufReader::new(output), BufReader::new(errors));
    feed.write_all(b"typed").unwrap();
    assert_eq!(job.ask("os.read(0, 9)"), "b'typed'");
    job.ask(r"say('out'), say('err', 2), say('again', duplicate), child.stdin.write(b'here\n')");
    assert_eq!([(); 3].map(|()| line(&mut output)), ["out\n", "again\n", "child here\n"]);
    assert_eq!(line(&mut errors), "err\n");
    let snapshot = job.dump();
    job.kill();
    assert_eq!(line(&mut output), "", "something else holds the job's output open");

    let (ours, theirs) = UnixStream::pair().unwrap();
    job.restore_with(&snapshot, [theirs.as_fd(); 3]);
    job.ask("say('next')");
    assert_eq!(line(&mut BufReader::new(ours)), "next\n");
}

#[test]
#[ignore = "needs CRIU"]
fn pipes_are_replaced() {
    let mut job = Job::new();
    job.launch(TALKER, |command| command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    check_on_pipes(&mut job);
}

#[test]
#[ignore = "needs CRIU"]
fn one_socket_for_all_streams_is_replaced() {
    let (_ours, theirs) = UnixStream::pair().unwrap();
    let end = || OwnedFd::from(theirs.try_clone().unwrap());
    let mut job = Job::new();
    job.launch(TALKER, |command| command.stdin(end()).stdout(end()).stderr(end()));
    check_on_pipes(&mut job);
}

#[test]
#[ignore = "needs CRIU"]
fn output_on_a_file_follows_the_restoring_commands_redirection() {
    let mut job = Job::new();
    let log = File::create(job.path("log")).unwrap();
    job.launch(TALKER, |command| command.stdout(log.try_clone().unwrap()).stderr(log));
    job.ask("say('0')");
    let snapshot = job.dump();
    let (_reader, pipe) = io::pipe().unwrap();
    let go_on = |job: &mut Job, output: &File| {
        job.ask("say('lost')");
        // The zombie forces a namespace, in which the restoring command's files are on unknown mounts.
        job.kill_original();
        job.restored.take().map(|mut restored| restored.kill());
        job.restore_with(&snapshot, [pipe.as_fd(), output.as_fd(), pipe.as_fd()]);
        job.ask("say('out'), say('err', 2)");
    };

    go_on(&mut job, &OwnedFd::from(pipe.try_clone().unwrap()).into());
    assert_eq!(job.read("log"), "0\nout\nerr\n", "not redirected");
    let same = File::options().append(true).open(job.path("log")).unwrap();
    go_on(&mut job, &same);
    assert_eq!(job.read("log"), "0\nout\nerr\n", "redirected to the same file");
    let other = File::create(job.path("other")).unwrap();
    go_on(&mut job, &other);
    assert_eq!([job.read("log"), job.read("other")], ["0\nerr\n", "out\n"], "redirected to another file");

    job.cycle();
    job.ask("say('more')");
    assert_eq!(job.read("other"), "out\nmore\n");
}

#[test]
#[ignore = "needs CRIU"]
fn input_continues_in_its_file_or_finished_pipe_and_null_stays_null() {
    let (pipe, mut writer) = io::pipe().unwrap();
    writer.write_all(b"abcdef").unwrap();
    drop(writer);
    let mut file = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
    file.write_all(b"abcdef").unwrap();
    for input in [Stdio::from(pipe), File::open(file.path()).unwrap().into()] {
        let mut job = Job::new();
        job.launch("os.read(0, 2)", |command| command.stdin(input));
        let snapshot = job.dump();
        job.kill();
        let (_ours, theirs) = UnixStream::pair().unwrap();
        job.restore_with(&snapshot, [theirs.as_fd(); 3]);
        assert_eq!(job.ask("os.read(0, 9), os.readlink('/proc/self/fd/1')"), "(b'cdef', '/dev/null')");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_job_that_captures_its_own_output_keeps_its_pipe_and_gets_the_new_output() {
    let mut job = Job::new();
    job.launch("real = os.dup(1); captured, w = os.pipe(); os.dup2(w, 1)", |command| command.stdout(Stdio::piped()));
    let snapshot = job.dump();
    job.kill();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    job.restore_with(&snapshot, [theirs.as_fd(); 3]);
    job.ask("os.write(1, b'abc'), os.write(real, os.read(captured, 9).upper())");
    let mut received = [0; 3];
    ours.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"ABC");
}

#[test]
#[ignore = "needs CRIU"]
fn a_thread_blocked_on_the_jobs_own_pipe_can_be_woken_from_outside() {
    let mut job = Job::start(
        "
import queue
woken = queue.Queue()
r, w = os.pipe()
def listen():
    while True:
        woken.put(os.read(r, 9))
threading.Thread(target=listen, daemon=True).start()",
    );
    let wake = |job: &Job, word: &str| {
        fs::write(format!("/proc/{}/fd/{}", job.pid(), job.ask("w")), word).unwrap();
        assert_eq!(job.ask("woken.get().decode()"), word);
    };
    let snapshot = job.dump();
    wake(&job, "dumped");
    job.kill_original();
    job.restore(&snapshot);
    wake(&job, "restored");
}
