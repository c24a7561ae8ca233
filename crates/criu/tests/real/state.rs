//! The state of processes that CRIU alone would lose, or fail on.

use std::fs;
use std::path::PathBuf;

use crate::harness::Job;

#[test]
#[ignore = "needs CRIU"]
fn each_thread_keeps_its_cpus_and_priorities() {
    let mut job = Job::start(
        "
import ctypes
libc, cpus = ctypes.CDLL(None), sorted(os.sched_getaffinity(0))
thread = threading.Thread(target=time.sleep, args=(1000,), daemon=True)
thread.start()
os.sched_setaffinity(0, cpus[-1:]), os.sched_setaffinity(thread.native_id, cpus[:1])
os.sched_setscheduler(thread.native_id, os.SCHED_BATCH | os.SCHED_RESET_ON_FORK, os.sched_param(0))
libc.syscall(251, 1, thread.native_id, 3 << 13), libc.prctl(29, 12345, 0, 0, 0)
with open('/proc/self/coredump_filter', 'w') as file:
    file.write('0x7')
def state():
    threads = [(os.sched_getaffinity(it), os.sched_getscheduler(it), libc.syscall(252, 1, it)) for it in (0, thread.native_id)]
    return threads, libc.prctl(30, 0, 0, 0, 0), open('/proc/self/coredump_filter').read()",
    );
    let (before, snapshot) = (job.ask("state()"), job.dump());
    assert!(before.contains("24576)], 12345, '00000007"), "{before}");
    job.kill_original();
    for in_namespace in [true, false] {
        assert_eq!(job.restore(&snapshot).in_namespace(), in_namespace);
        assert_eq!(job.ask("state()"), before);
        job.kill();
    }
}

#[test]
#[ignore = "needs CRIU"]
fn descriptors_into_proc_come_back_or_get_a_stand_in() {
    let mut job = Job::start(
        "
stop = threading.Event()
live, ended = threading.Thread(target=time.sleep, args=(1000,), daemon=True), threading.Thread(target=stop.wait)
live.start(), ended.start()
child = subprocess.Popen(['sleep', '1000'])
names = [f'self/task/{live.native_id}', 'self', os.getppid(), f'self/task/{ended.native_id}', child.pid]
stats = [os.open(f'/proc/{name}/stat', os.O_RDONLY) for name in names]
memory, cpus = open('/proc/meminfo'), open('/sys/devices/system/cpu/online')
stop.set(), child.kill(), child.wait()
while os.path.exists(f'/proc/{names[3]}'):
    time.sleep(0.01)
def ids():
    return [os.pread(stat, 99, 0).decode().partition(' ')[0] for stat in stats]",
    );
    let (own, parent) = (job.ask("f\"'{live.native_id}', '{os.getpid()}'\""), std::process::id());
    for _ in 0..2 {
        job.cycle();
        assert_eq!(job.ask("ids()"), format!("[{own}, '{parent}', '', '']"));
        assert_eq!(job.ask("os.get_inheritable(stats[0]), os.pread(memory.fileno(), 8, 0)"), "(False, b'MemTotal')");
    }
    let snapshot = job.dump();
    job.kill();
    job.restore(&snapshot);
    // Beside this copy the next gets a pid namespace, from which the parent cannot be seen.
    job.tell("open(os.environ['JOB_HOME'] + '/asleep', 'w').close() or time.sleep(1000)");
    crate::harness::eventually("the copy to sleep", || job.path("asleep").exists().then_some(()));
    let second = job.try_restore_leaving(&crate::harness::criu(), &snapshot, &["/".into()]).unwrap();
    job.restored.replace(second).unwrap().kill().unwrap();
    assert_eq!(job.ask("ids()"), format!("[{own}, '', '', '']"));
}

/// A control group below the test's own.
struct Group(PathBuf);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_job_in_another_control_group_comes_back_when_that_is_gone() {
    let mounts = procfs::mounts().unwrap();
    let mount = mounts.iter().find(|mount| mount.fs_vfstype == "cgroup2").expect("a cgroup2 file system");
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = own.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
    let group = Group(format!("{}{own}/gpunap-test-{}", mount.fs_file, std::process::id()).into());
    fs::create_dir(&group.0).unwrap();
    let mut job = Job::start(&format!(
        "
with open({0:?} + '/cgroup.procs', 'w') as file:
    file.write('0')
threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
usage = open({0:?} + '/cpu.stat')",
        group.0
    ));
    let snapshot = job.dump();
    job.kill();
    job.restore(&snapshot);
    assert_eq!(job.ask("usage.read(5)"), "usage");
    job.kill();
    fs::remove_dir(&group.0).unwrap();
    job.restore(&snapshot);
    assert_eq!(job.ask("usage.read(5)"), "");
}

#[test]
#[ignore = "needs CRIU"]
fn udp_sockets_outlast_their_address() {
    // The job, CRIU and `ip` inherit this thread's network, in which there is nothing but the loopback device.
    // SAFETY: the call takes no pointers, and affects only this thread.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    let ip = |words: &str| assert!(std::process::Command::new("ip").args(words.split(' ')).status().unwrap().success());
    ["link set lo up", "address add 192.0.2.1/32 dev lo"].into_iter().for_each(ip);
    let mut job = Job::start(
        "
probe, server, kept = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(3)]
probe.connect(('192.0.2.1', 9)), server.bind(('192.0.2.1', 7000)), kept.bind(('127.0.0.1', 7001))",
    );
    let snapshot = job.dump();
    job.kill();
    ip("address del 192.0.2.1/32 dev lo");
    job.restore(&snapshot);
    assert_eq!(
        job.ask("probe.sendto(b'x', ('127.0.0.1', 7001)), kept.recv(9), server.getsockname()[1]"),
        "(1, b'x', 0)"
    );
    assert!(job.notes().contains("does not have the address 192.0.2.1"), "{}", job.notes());
}
