//! Processes, their ids and their exit statuses.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use gpunap_criu::Pid;

use crate::harness::{Job, criu, descendants, eventually, names_in, signal, state};

const FAMILY: &str = "
child = subprocess.Popen(['sh', '-c', 'sleep 1000; :'])
thread = threading.Thread(target=time.sleep, args=(1000,), daemon=True)
thread.start()
marks = []
def identity():
    return os.getpid(), os.readlink('/proc/self'), sorted(os.listdir('/proc/self/task')), child.pid, child.poll()
";

#[test]
#[ignore = "needs CRIU"]
fn free_pids_are_used_in_place_and_one_image_restores_many_times() {
    let mut job = Job::start("marks = [1]");
    let pid = job.pid();
    let snapshot = job.dump();
    assert_eq!(job.ask("marks.append(2) or marks"), "[1, 2]");
    let contents =
        || names_in(&snapshot.images).into_iter().map(|name| (fs::read(snapshot.images.join(&name)).unwrap(), name));
    let before: Vec<_> = contents().collect();
    for code in [3, 4] {
        job.kill();
        let restored = job.restore(&snapshot);
        assert_eq!((restored.root(), restored.in_namespace()), (pid, false));
        assert_eq!(job.ask("marks.append(3) or marks"), "[1, 3]");
        job.tell(&format!("os._exit({code})"));
        assert_eq!(job.restored.as_mut().unwrap().wait().unwrap().code(), Some(code));
    }
    assert!(contents().eq(before), "the restores changed the images");
}

#[test]
#[ignore = "needs CRIU"]
fn a_job_is_restored_beside_its_running_original() {
    let mut job = Job::start(FAMILY);
    let (original, identity) = (job.pid(), job.ask("identity()"));
    let child: Pid = job.ask("child.pid").parse().unwrap();
    let snapshot = job.dump();
    job.tell("open(os.environ['JOB_HOME'] + '/asleep', 'w').close() or time.sleep(1000)");
    eventually("the original to sleep", || job.path("asleep").exists().then_some(()));

    // All that the two would share is their standard error.
    let errors = fs::read_link(format!("/proc/{original}/fd/2")).unwrap();
    let restored = job.restored.insert(job.try_restore_leaving(&criu(), &snapshot, &[errors]).unwrap());
    let (root, new_child) = (restored.root(), restored.pid_of(child).unwrap());
    assert!(restored.in_namespace() && root != original);
    assert_eq!(descendants(root)[0], new_child);
    assert_eq!(job.ask("identity()"), identity);
    let restored = job.restored.as_mut().unwrap();
    restored.signal(libc::SIGTERM).unwrap();
    assert_eq!(restored.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert_eq!(state(new_child), Some('S'));
    restored.kill().unwrap();
    assert!(matches!(state(new_child), None | Some('Z')));
    assert_eq!((state(original), state(child)), (Some('S'), Some('S')));
}

#[test]
#[ignore = "needs CRIU"]
fn generations_move_into_and_out_of_a_namespace() {
    let mut job = Job::start("marks = []");
    let own_pid = job.pid();
    for generation in 0..4 {
        job.ask(&format!("marks.append({generation})"));
        let seen_as = job.pid();
        let snapshot = job.dump();
        let zombie_holds_pid = generation < 2;
        if zombie_holds_pid {
            job.kill_original();
            job.restored.take().map(|mut restored| restored.kill().unwrap());
        } else {
            job.kill();
        }
        let restored = job.restore(&snapshot);
        assert_eq!(restored.in_namespace(), zombie_holds_pid);
        assert_eq!(restored.pid_of(seen_as), Some(restored.root()));
        assert_eq!(job.ask("os.getpid()"), own_pid.to_string());
    }
    assert_eq!(job.ask("marks"), "[0, 1, 2, 3]");
}

#[test]
#[ignore = "needs CRIU"]
fn a_session_leader_with_a_zombie_child_comes_back() {
    let mut job = Job::start(
        "os.setsid()\nchild = os.fork() or os._exit(7)\nos.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)",
    );
    job.cycle();
    job.cycle();
    assert_eq!(job.ask("os.getsid(0) == os.getpid(), os.waitpid(child, 0)[1] >> 8"), "(True, 7)");
}

#[test]
#[ignore = "needs CRIU"]
fn kill_reaches_children_whose_parent_has_died() {
    let mut job = Job::start("");
    job.cycle();
    let child: Pid = job.ask("subprocess.Popen(['sleep', '1000']).pid").parse().unwrap();
    let snapshot = job.dump();
    job.kill();
    assert!(matches!(state(child), None | Some('Z')), "a child born after the restore survived");
    let restored = job.restore(&snapshot);
    let child = restored.pid_of(child).unwrap();
    signal(restored.root(), libc::SIGKILL);
    assert_eq!(restored.wait().unwrap().signal(), Some(libc::SIGKILL));
    restored.kill().unwrap();
    assert!(matches!(state(child), None | Some('Z')));
}

#[test]
#[ignore = "needs CRIU"]
fn a_job_that_ends_while_criu_lets_its_threads_go_has_its_own_status() {
    let mut job =
        Job::start("[threading.Thread(target=time.sleep, args=(1000,), daemon=True).start() for _ in range(200)]");
    job.tell("open('waiting', 'w').close() or [os._exit(7) for _ in iter(int, 1) if os.path.exists('end')]");
    eventually("the job to wait", || job.path("waiting").exists().then_some(()));
    let snapshot = job.dump();
    job.kill_original();
    fs::write(job.path("end"), "").unwrap();
    for in_namespace in [true, false] {
        let restored = job.restore(&snapshot);
        assert_eq!((restored.in_namespace(), restored.wait().unwrap().code()), (in_namespace, Some(7)));
        job.kill();
    }
}

#[test]
#[ignore = "needs CRIU"]
fn the_status_of_a_process_below_the_root_is_known_if_the_kernel_tells() {
    let mut job = Job::start("child = subprocess.Popen(['sh', '-c', 'read line; exit 3'], stdin=subprocess.PIPE)");
    let child = job.ask("child.pid").parse().unwrap();
    job.cycle();
    let status = |job: &Job| job.restored.as_ref().unwrap().status_of(child).and_then(|status| status.code());
    assert_eq!(status(&job), None);
    job.ask("child.communicate()");
    let tells = procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(6, 15, 0);
    assert_eq!(status(&job), tells.then_some(3));
}

#[test]
#[ignore = "needs CRIU"]
fn a_child_of_many_threads_may_exit_as_soon_as_it_is_restored() {
    let mut job = Job::start(
        "
import threading
if not (child := os.fork()):
    [threading.Thread(target=threading.Event().wait).start() for _ in range(200)]
    open('waiting', 'w').close()
    [os._exit(7) for _ in iter(int, 1) if os.path.exists('end')]",
    );
    eventually("the child's threads", || job.path("waiting").exists().then_some(()));
    let snapshot = job.dump();
    job.kill();
    std::fs::write(job.path("end"), "").unwrap();
    for _ in 0..3 {
        job.restore(&snapshot);
        assert_eq!(job.ask("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])"), "7");
        job.kill();
    }
}
