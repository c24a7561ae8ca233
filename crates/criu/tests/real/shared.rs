//! Workers, shared memory, semaphores and temporary files, which a reboot removes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use crate::harness::{Job, names_in};

#[test]
#[ignore = "needs CRIU"]
fn forked_workers_pass_descriptors_after_a_reboot() {
    let temporary = TempDir::new().unwrap();
    let mut job = Job::new();
    // Like a DataLoader's worker, each returns its result as a descriptor, fetched from its listener in pymp-*.
    let code = "
import multiprocessing, multiprocessing.reduction
context = multiprocessing.get_context('fork')
tasks, results = context.Queue(), context.Queue()
def work():
    while True:
        number = tasks.get()
        fd = os.open(f'/dev/shm/gpunap-test-{os.urandom(8).hex()}', os.O_RDWR | os.O_CREAT)
        os.unlink(os.readlink(f'/proc/self/fd/{fd}'))
        os.write(fd, b'%d' % number ** 2)
        results.put(multiprocessing.reduction.DupFd(fd))
        os.close(fd)
for _ in range(2):
    context.Process(target=work, daemon=True).start()
def fetch(count):
    return sorted(int(os.pread(results.get().detach(), 9, 0)) for _ in range(count))";
    job.launch(code, |command| command.env("TMPDIR", temporary.path()));
    assert_eq!(job.ask("[tasks.put(n) for n in range(4)] and fetch(4)"), "[0, 1, 4, 9]");
    job.ask("tasks.put(5), results._reader.poll(None)");
    let snapshot = job.dump();
    for _ in 0..2 {
        job.kill();
        fs::remove_dir_all(temporary.path()).unwrap();
        job.restore(&snapshot);
        assert_eq!(job.ask("tasks.put(6) or fetch(2)"), "[25, 36]");
    }
    let directory = temporary.path().join(&names_in(temporary.path())[0]);
    assert_eq!(fs::metadata(directory).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
#[ignore = "needs CRIU"]
fn semaphores_and_shared_memory_return_to_the_snapshot() {
    let mut job = Job::start(
        "
import _multiprocessing, mmap
name = f'gpunap-test-{os.urandom(8).hex()}'
kept = _multiprocessing.SemLock(1, 5, 9, '/' + name, False)
unlinked = _multiprocessing.SemLock(1, 5, 9, f'/{name}-2', True)
def segment(path):
    with open(path, 'w+b') as file:
        file.truncate(1 << 22)
        return mmap.mmap(file.fileno(), 0)
memory, hidden = segment('/dev/shm/' + name), segment(f'/dev/shm/{name}-2')
os.unlink(f'/dev/shm/{name}-2')
memory[-3:] = hidden[-3:] = b'old'
def change():
    kept.acquire(), unlinked.acquire()
    memory[-3:] = hidden[-3:] = b'new'
def values():
    return kept._get_value(), unlinked._get_value(), memory[-3:], hidden[-3:]",
    );
    let name = job.ask("name");
    let [memory, semaphore] = [format!("/dev/shm/{name}"), format!("/dev/shm/sem.{name}")];
    let snapshot = job.dump();
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&fs::metadata(&semaphore).unwrap()), 1, "a link was left behind");
    for reboot in [false, true] {
        job.ask("change()");
        job.kill();
        if reboot {
            [&memory, &semaphore].into_iter().for_each(|path| fs::remove_file(path).unwrap());
        }
        job.restore(&snapshot);
        assert_eq!(job.ask("values()"), "(5, 5, b'old', b'old')");
    }
    assert!(fs::read(job.replaced().join(format!("{name}.after-snapshot"))).unwrap().ends_with(b"new"));
    job.cycle();
    job.ask("change()");
    // Whoever opens the names now must meet the job.
    assert!(fs::read(&memory).unwrap().ends_with(b"new"));
    assert_eq!(fs::read(&semaphore).unwrap()[0], 4);
    [&memory, &semaphore].into_iter().for_each(|path| fs::remove_file(path).unwrap());
    assert!(names_in(Path::new("/dev/shm")).iter().all(|left| !left.contains(&name)));
}

#[test]
#[ignore = "needs CRIU"]
fn temporary_libraries_and_files_come_back() {
    let temporary = TempDir::new().unwrap();
    let cache = temporary.path().join("cache");
    let mut job = Job::start(&format!(
        "
import ctypes
os.mkdir({cache:?}), os.chdir({cache:?})
subprocess.run('cc -shared -o kernel.so -xc -', shell=True, input=b'int answer() {{ return 42; }}', check=True)
library = ctypes.CDLL('./kernel.so')
log = open('log', 'w', buffering=1)
print('before', file=log)
os.mkfifo('fifo')
fifo = os.open('fifo', os.O_RDWR)
os.write(fifo, b'queued')
moved = open('first', 'w+b', buffering=0)
moved.write(b'moved')
os.mkdir('far'), os.link('first', 'far/second'), os.unlink('first')"
    ));
    let snapshot = job.dump();
    assert_eq!(names_in(&cache), ["far", "fifo", "kernel.so", "log"]);
    job.kill();
    fs::remove_dir_all(&cache).unwrap();
    job.restore(&snapshot);
    let check = "library.answer(), os.read(fifo, 9), os.pread(moved.fileno(), 9, 0), print('after', file=log)";
    assert_eq!(job.ask(check), "(42, b'queued', b'moved', None)");
    assert_eq!(fs::read_to_string(cache.join("log")).unwrap(), "before\nafter\n");

    job.kill();
    fs::write(cache.join("kernel.so"), "rebuilt").unwrap();
    job.restore(&snapshot);
    assert_eq!(job.ask("library.answer()"), "42");
    assert_eq!(fs::read_to_string(cache.join("kernel.so")).unwrap(), "rebuilt");
    assert_eq!(names_in(&cache), ["fifo", "kernel.so", "log", "log.after-snapshot"]);
}

#[test]
#[ignore = "needs CRIU"]
fn event_descriptors_and_locks_work_on() {
    let mut job = Job::start(
        "
import ctypes, fcntl, select
libc = ctypes.CDLL(None)
event, timer, poller = os.eventfd(3), libc.timerfd_create(1, 0), select.epoll()
libc.timerfd_settime(timer, 0, (ctypes.c_long * 4)(0, 10**7, 0, 10**7), None)
poller.register(event, select.EPOLLIN)
whole, part = open('whole', 'w'), open('part', 'w')
fcntl.flock(whole, fcntl.LOCK_EX), fcntl.lockf(part, fcntl.LOCK_EX, 10, 5)",
    );
    job.cycle();
    assert_eq!(job.ask("poller.poll(0) == [(event, 1)], os.eventfd_read(event), poller.poll(0)"), "(True, 3, [])");
    assert_eq!(job.ask("len(os.read(timer, 8) + os.read(timer, 8))"), "16");
    assert!(fs::File::open(job.path("whole")).unwrap().try_lock().is_err());
    assert_eq!(job.ask("open(f'/proc/self/fdinfo/{part.fileno()}').read().split()[-2:]"), "['5', '14']");
}
