//! Failures name their cause, and cost the job nothing.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use gpunap_criu::{Criu, Error, Pid};

use crate::harness::{Job, criu, descendants, names_in, signal, state};

#[test]
fn a_missing_old_or_wrong_program_is_refused() {
    let job = Job::new();
    let refusal = |name: &str| Criu::at(job.path(name)).unwrap_err().to_string();
    assert!(refusal("absent").contains("No such file"));
    // Another process writes the scripts, since a fork of this one could inherit them open and make them busy.
    let write = "echo '#!/bin/sh' | tee old >other; echo 'echo Version: 3.17.1' >>old; chmod +x old other";
    assert!(std::process::Command::new("sh").args(["-c", write]).current_dir(job.path("")).status().unwrap().success());
    assert!(refusal("old").contains("CRIU 3.17.1, which is too old"));
    assert!(refusal("other").contains("does not report a CRIU version"));
}

#[test]
#[ignore = "needs CRIU"]
fn the_check_passes_and_bad_arguments_are_refused() {
    criu().check().unwrap();
    let job = Job::start("");
    let refusal = |pid, images: &str| criu().dump(pid, &job.path(images), &job.work()).unwrap_err().to_string();
    assert!(refusal(Pid::MAX, "images").contains("no such process"));
    fs::write(job.path("precious"), "kept").unwrap();
    assert!(refusal(job.pid(), "").contains("must be empty"));
    assert_eq!(job.read("precious"), "kept");
}

#[test]
#[ignore = "needs CRIU"]
fn a_failed_dump_quotes_criu_and_leaves_the_job_running() {
    // CRIU cannot save a socket that holds an unfinished datagram.
    let job = Job::start(
        "
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.bind(('127.0.0.1', 0)), udp.sendto(b'x', socket.MSG_MORE, udp.getsockname())
udp.setsockopt(socket.IPPROTO_UDP, 1, 1)",
    );
    let images = job.new_images();
    let error = criu().dump(job.pid(), &images, &job.work()).unwrap_err().to_string();
    assert!(error.contains(&format!("in process {} (python3), a UDP socket", job.pid())), "{error}");
    assert!(error.contains("dump.log") && fs::read_to_string(job.work().join("dump.log")).unwrap().contains("corked"));
    assert_eq!(names_in(&images), [""; 0]);
    job.ask("udp.close()");
    job.dump();
}

#[test]
#[ignore = "needs CRIU"]
fn a_connection_that_is_not_accepted_yet_asks_for_a_retry() {
    let job = Job::start(
        "server = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(server.getsockname())",
    );
    let error = criu().dump(job.pid(), &job.new_images(), &job.work()).unwrap_err();
    assert!(matches!(error, Error::Transient(_)), "{error}");
    assert_eq!(job.ask("client.send(b'x'), (accepted := server.accept()[0]).recv(1)"), "(1, b'x')");
    job.dump();
}

#[test]
#[ignore = "needs CRIU"]
fn criu_stands_apart_and_a_cancelled_dump_does_no_harm() {
    let job = Job::start("");
    let stray = File::open(job.path("")).unwrap();
    // SAFETY: the descriptor is open; clearing its flags makes it inheritable.
    let set_flags = |flags: i32| unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&stray), libc::F_SETFD, flags) };
    let images = job.new_images();
    set_flags(0);
    let prepared = criu().prepare_dump(job.pid(), &images, &job.work()).unwrap();
    set_flags(libc::FD_CLOEXEC);
    let dumps_here = |pid: &Pid| fs::read_link(format!("/proc/{pid}/fd/4")).is_ok_and(|folder| folder == images);
    let worker = descendants(std::process::id() as Pid).into_iter().find(dumps_here).unwrap();
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::getsid(worker) }, worker);
    let mut open = fs::read_dir(format!("/proc/{worker}/fd")).unwrap().flat_map(|fd| fs::read_link(fd.unwrap().path()));
    assert!(open.all(|path| path != job.path("")));
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().for_each(|number| signal(worker, number));
    prepared.run().unwrap();

    let images = job.new_images();
    drop(criu().prepare_dump(job.pid(), &images, &job.work()).unwrap());
    assert_eq!((names_in(&images).len(), job.ask("6 * 7").as_str()), (0, "42"));
}

#[test]
#[ignore = "needs CRIU"]
fn taken_ports_and_locks_are_named_before_any_file_is_touched() {
    let mut job = Job::start(
        "
import fcntl
server, log = socket.create_server(('127.0.0.1', 0)), open('log', 'w')
fcntl.flock(log, fcntl.LOCK_EX)",
    );
    let address = format!("127.0.0.1:{}", job.ask("server.getsockname()[1]"));
    let snapshot = job.dump();
    job.ask("print('later', file=log, flush=True)");
    let refusal =
        |job: &Job| job.try_restore(&criu().with_patience(Duration::ZERO), &snapshot).unwrap_err().to_string();
    job.kill();
    let holder = File::open(job.path("log")).unwrap();
    holder.lock().unwrap();
    assert!(refusal(&job).contains(&format!("log is taken by process {}", std::process::id())));
    holder.unlock().unwrap();
    let squatter = TcpListener::bind(&address).unwrap();
    assert!(refusal(&job).contains(&format!("{address} is in use")));
    assert_eq!(job.read("log"), "later\n");
    drop(squatter);
    job.restore(&snapshot);
}

#[test]
#[ignore = "needs CRIU"]
fn a_port_that_is_meant_to_be_shared_is_no_obstacle() {
    let mut job = Job::start("server = socket.create_server(('127.0.0.1', 0), reuse_port=True)");
    let port = job.ask("server.getsockname()[1]");
    let snapshot = job.dump();
    job.kill();
    let _other = Job::start(&format!("server = socket.create_server(('127.0.0.1', {port}), reuse_port=True)"));
    job.restore(&snapshot);
    assert_eq!(job.ask("server.getsockname()[1]"), port);
}

#[test]
#[ignore = "needs CRIU"]
fn a_failed_restore_leaves_no_process_and_the_files_as_it_found_them() {
    let mut job = Job::start(
        "
import sqlite3
os.mkdir('folder')
files = [open(name, 'wb', buffering=0) for name in ('changed', 'linked', 'folder/gone')]
db = sqlite3.connect('db')
db.execute('create table t (x)')
def write():
    [file.write(b'data') for file in files], db.execute('insert into t values (1)')",
    );
    let pid = job.pid();
    let snapshot = job.dump();
    job.ask("write()");
    job.kill_original();
    fs::hard_link(job.path("linked"), job.path("backup")).unwrap();
    fs::remove_dir_all(job.path("folder")).unwrap();
    let (before, core) = (job.contents(), snapshot.images.join(format!("mm-{pid}.img")));
    fs::rename(&core, job.work().with_file_name("away")).unwrap();
    for _in_namespace in [true, false] {
        let error = job.try_restore(&criu(), &snapshot).unwrap_err().to_string();
        assert!(error.starts_with("CRIU could not restore") && error.contains("restore.log"), "{error}");
        job.kill();
        assert_eq!((state(pid), job.contents()), (None, before.clone()));
        let children = fs::read_to_string("/proc/thread-self/children").unwrap();
        assert!(children.split_whitespace().count() <= 1, "only a namespace's init may still be ending: {children}");
    }
    fs::rename(job.work().with_file_name("away"), &core).unwrap();
    job.try_restore(&criu(), &snapshot).unwrap().roll_back().unwrap();
    assert_eq!(job.contents(), before);

    let files = snapshot.images.join("files.img");
    File::options().write(true).open(&files).unwrap().set_len(fs::metadata(&files).unwrap().len() - 1).unwrap();
    assert!(matches!(job.try_restore(&criu(), &snapshot), Err(Error::Damaged(path)) if path == files));
}

#[test]
#[ignore = "needs CRIU"]
fn io_uring_is_named_or_kept_away() {
    let code = "
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
def ring():
    return libc.syscall(425, 4, ctypes.create_string_buffer(120)) >= 0 or ctypes.get_errno()";
    let job = Job::start(code);
    // A kernel may have none to give.
    if job.ask("ring()") == "True" {
        let error = criu().dump(job.pid(), &job.new_images(), &job.work()).unwrap_err().to_string();
        assert!(error.contains("uses io_uring"), "{error}");
    }
    let mut job = Job::new();
    // SAFETY: the function makes one system call.
    job.launch(code, |command| unsafe { command.pre_exec(gpunap_criu::forbid_io_uring) });
    for _ in 0..2 {
        assert_eq!(job.ask("ring()"), libc::ENOSYS.to_string());
        job.cycle();
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_restore_that_makes_no_progress_is_ended() {
    let mut job = Job::start("");
    let snapshot = job.dump();
    job.kill();
    let write = "printf '#!/bin/sh\\n[ $2 = --version ] && echo Version: 4.2 || sleep 1000' >stuck; chmod +x stuck";
    assert!(std::process::Command::new("sh").args(["-c", write]).current_dir(job.path("")).status().unwrap().success());
    let stuck = Criu::at(job.path("stuck")).unwrap().with_patience(Duration::ZERO);
    let error = job.try_restore(&stuck, &snapshot).unwrap_err().to_string();
    assert!(error.contains("made no progress") && error.contains("(sleep) waits"), "{error}");
}

#[test]
#[ignore = "needs CRIU"]
fn a_restore_beside_the_original_or_a_copy_is_refused() {
    let mut job = Job::start("log = open('log', 'w', buffering=1)");
    let snapshot = job.dump();
    for _original in [true, false] {
        // It would open the file again, for all that a restore can know.
        job.ask("print('later', file=log), log.close(), os.close(2)");
        let refusal = job.refusal_of(&snapshot);
        assert!(refusal.contains(&format!("still runs as process {}", job.pid())), "{refusal}");
        job.kill();
        job.restore(&snapshot);
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_socket_s_path_is_not_taken_from_another() {
    let mut job = Job::start("server = socket.socket(socket.AF_UNIX); server.bind('job.sock'); server.listen()");
    let snapshot = job.dump();
    job.kill();
    fs::remove_file(job.path("job.sock")).unwrap();
    let other = std::os::unix::net::UnixListener::bind(job.path("job.sock")).unwrap();
    assert!(job.refusal_of(&snapshot).contains("job.sock is in use"));
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err(), "the check has called it");
    drop(other);
    job.restore(&snapshot);
}

#[test]
#[ignore = "needs CRIU"]
fn what_cannot_be_saved_is_named_with_its_process() {
    let job = Job::start("import ctypes; libc = ctypes.CDLL(None); name = b'/gpunap-test-%d' % os.getpid()");
    for (make, remove, words) in [
        (
            "[s := libc.semget(0, 2, 0o600), libc.semctl(s, 1, 16, 7)][0]",
            "libc.semctl(it, 0, 0)",
            "System V semaphore set",
        ),
        (
            "[q := libc.msgget(0, 0o600), libc.msgsnd(q, b'typetypex', 1, 0)][0]",
            "libc.msgctl(it, 0, None)",
            "System V message queue",
        ),
        ("libc.shmget(0, 4096, 0o600)", "libc.shmctl(it, 0, None)", "System V shared memory"),
        (
            "libc.mq_open(name, os.O_RDWR | os.O_CREAT, 0o600, None)",
            "os.close(it), libc.mq_unlink(name)",
            "POSIX message queue",
        ),
        ("libc.syscall(323, 1)", "os.close(it)", "a userfaultfd object open"),
    ] {
        // A kernel may lack any of them.
        if job.ask(&format!("(it := {make}) < 0")) == "True" {
            continue;
        }
        let refusal = job.refusal();
        job.ask(remove);
        assert!(refusal.contains(words) && refusal.contains(&format!("process {} (python3)", job.pid())), "{refusal}");
    }
    job.dump();
}
