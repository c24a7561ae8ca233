//! A job on a terminal, restored by a command on another terminal.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, process};

use gpunap_criu::Pid;

use crate::harness::{Job, criu, eventually, signal, state};

/// Makes a copy of the test program act as the restoring command, on the files in this directory.
const RESTORE_IN: &str = "GPUNAP_TEST_RESTORE_IN";

/// Returns the master and slave sides of a new terminal.
fn terminal() -> (File, File) {
    let master = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx").unwrap();
    // SAFETY: the master is open, and the new descriptor has no other owner.
    unsafe {
        assert_eq!(libc::unlockpt(master.as_raw_fd()), 0);
        let slave = libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        assert!(slave >= 0);
        (master, File::from_raw_fd(slave))
    }
}

fn on_terminal<'a>(command: &'a mut Command, slave: &File) -> &'a mut Command {
    command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave.try_clone().unwrap())
}

fn restoring_command(home: &Path) -> ! {
    let tree = serde_json::from_slice(&fs::read(home.join("tree")).unwrap()).unwrap();
    let mut job = criu().restore(&home.join("images"), &home.join("work"), &tree).unwrap();
    let _forwarding = job.forward_signals(&[]).unwrap();
    println!("restored {} {}", job.in_namespace(), job.root());
    process::exit(job.wait().unwrap().code().unwrap())
}

#[test]
#[ignore = "needs CRIU"]
fn reads_and_keys_reach_the_job_on_the_new_terminal() {
    if let Some(home) = env::var_os(RESTORE_IN) {
        restoring_command(home.as_ref());
    }
    for in_namespace in [false, true] {
        let mut job = Job::new();
        let (_old_master, old_slave) = terminal();
        let code = "seen = []\nfor s in (signal.SIGINT, signal.SIGTERM): signal.signal(s, lambda s, _: seen.append(s))";
        job.launch(code, |command| on_terminal(command, &old_slave));
        let tree = criu().dump(job.pid(), &job.path("images"), &job.work()).unwrap();
        fs::write(job.path("tree"), serde_json::to_vec(&tree).unwrap()).unwrap();
        if in_namespace {
            job.kill_original()
        } else {
            job.kill()
        }

        let (mut master, slave) = terminal();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "reads_and_keys_reach"]).env(RESTORE_IN, job.path(""));
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            on_terminal(&mut command, &slave).pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let mut restorer = command.spawn().unwrap();
        drop((command, slave));
        let mut screen = BufReader::new(master.try_clone().unwrap()).lines().map_while(Result::ok);
        let mut after = |start: &str| {
            let mut lines = screen.by_ref().inspect(|line| println!("{line}"));
            lines.find_map(|line| Some(line.split_once(start)?.1.to_owned())).unwrap()
        };
        let root: Pid = after(&format!("restored {in_namespace} ")).parse().unwrap();

        master.write_all(b"typed\n").unwrap();
        assert_eq!(job.ask("input(), os.isatty(1), print('shown', 42, flush=True)"), "('typed', True, None)");
        assert_eq!(after("shown "), "42");
        master.write_all(b"\x03").unwrap();
        eventually("Ctrl-C", || (job.ask("seen") == "[2]").then_some(()));
        signal(restorer.id() as Pid, libc::SIGTERM);
        eventually("SIGTERM", || (job.ask("seen") == "[2, 15]").then_some(()));
        if in_namespace {
            master.write_all(b"\x1a").unwrap();
            let both = [root, restorer.id() as Pid];
            eventually("Ctrl-Z", || (both.map(state) == [Some('T'); 2]).then_some(()));
            signal(both[1], libc::SIGCONT);
        } else {
            job.ask("setattr(sys, 'tty', open('/dev/tty'))");
        }
        criu().dump(root, &job.new_images(), &job.work()).unwrap();
        job.tell("os._exit(9)");
        assert_eq!(restorer.wait().unwrap().code(), Some(9));
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_terminal_that_the_job_owns_stays_its_own_even_if_its_number_is_taken() {
    let mut job = Job::start("master, slave = os.openpty()");
    let number = job.ask("os.ttyname(slave)");
    let snapshot = job.dump();
    job.kill();
    // Terminals get the lowest free number, so the job's is soon taken.
    let mut others = Vec::new();
    while !Path::new(&number).exists() {
        others.push(terminal());
    }
    job.restore(&snapshot);
    assert_eq!(job.ask("os.write(slave, b'abc'), os.read(master, 9)"), "(3, b'abc')");
    job.cycle();
    assert_eq!(job.ask("os.write(master, b'd\\n'), os.read(slave, 9)"), "(2, b'd\\n')");
}
