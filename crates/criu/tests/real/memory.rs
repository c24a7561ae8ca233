//! The job's memory, which is captured within the stall and written after it.

use std::fs;

use crate::harness::{Job, Snapshot, criu, names_in};

#[test]
#[ignore = "needs CRIU"]
fn memory_of_every_kind_is_as_it_was_at_the_capture() {
    // Memfds take numbers among CRIU's page files: with one that only the child has, just the root's is known.
    for (in_child, held_back) in [("pass", 2), ("own = filled(memfd())", 1)] {
        let mut job = Job::start(&format!(
            "
import ctypes, hashlib, mmap
def memfd():
    fd = os.memfd_create('test')
    os.ftruncate(fd, 9 << 20)
    return fd
def filled(fd, flags=mmap.MAP_SHARED):
    area = mmap.mmap(fd, 9 << 20, flags)
    for start in range(0, 9 << 20, 3 << 12):
        area[start:start + 5000] = os.urandom(5000)
    return area
areas = [filled(-1, mmap.MAP_PRIVATE), filled(-1, mmap.MAP_PRIVATE), filled(-1), filled(memfd())]
empty = os.memfd_create('empty')
def protect(access):
    ctypes.CDLL(None).mprotect(ctypes.byref(ctypes.c_char.from_buffer(areas[1])), 9 << 20, access)
def digest():
    protect(3)
    value = hashlib.sha256(b''.join(areas)).hexdigest().encode()
    protect(0)
    return value
ours, theirs = socket.socketpair()
if os.fork() == 0:
    areas[0][:5] = b'child'
    {in_child}
    while theirs.recv(1):
        theirs.send(digest())
def digests():
    return digest(), ours.send(b'?'), ours.recv(99)"
        ));
        let before = job.ask("digests()");
        let images = job.new_images();
        let links = || names_in(&images).iter().filter(|name| images.join(name).is_symlink()).count();
        let prepared = criu().prepare_dump(job.pid(), &images, &job.work()).unwrap();
        job.ask("setattr(sys, 'grown', b'g' * (20 << 20))");
        let captured = prepared.capture().unwrap();
        assert_eq!(links(), held_back);
        job.ask("areas[0].write(b'later'), areas[2].write(b'later')");
        assert_ne!(job.ask("digests()"), before);
        job.kill();
        let tree = captured.write().unwrap();
        assert_eq!(links(), 0);
        job.restore(&Snapshot { images, tree });
        assert_eq!(job.ask("digests()"), before);
        assert_eq!(job.ask("sys.grown.count(b'g') >> 20"), "20");
    }
}

#[test]
#[ignore = "needs CRIU"]
fn a_capture_that_is_not_written_leaves_nothing() {
    let job = Job::start("");
    let images = job.new_images();
    drop(criu().prepare_dump(job.pid(), &images, &job.work()).unwrap().capture().unwrap());
    assert_eq!(fs::read_dir(images).unwrap().count(), 0);
    assert_eq!(job.ask("6 * 7"), "42");
}
