//! What NCCL and `torch.distributed` hold, and the obstacles that their sockets meet.

use std::net::TcpListener;
use std::time::Duration;

use gpunap_criu::Error;

use crate::harness::{Job, Snapshot, criu};

fn start(code: &str) -> Job {
    Job::start(&format!("{}\n{code}", include_str!("communicator.py")))
}

fn refusal(job: &Job, snapshot: &Snapshot) -> String {
    job.try_restore(&criu().with_patience(Duration::ZERO), snapshot).unwrap_err().to_string()
}

#[test]
#[ignore = "needs CRIU"]
fn a_communicator_comes_back_again_and_again() {
    let mut job = start("communicator = Communicator()");
    for _ in 0..2 {
        let snapshot = job.dump();
        for _ in 0..2 {
            assert_eq!(job.ask("communicator.broken()"), "[]");
            job.kill();
            job.restore(&snapshot);
        }
    }
    assert_eq!(job.ask("communicator.broken(), carries(*communicator.idle_ring)"), "([], True)");
}

#[test]
#[ignore = "needs CRIU"]
fn a_shared_port_is_named_if_its_holder_will_not_share_it() {
    let mut job = start("ras = listen(shared=True)");
    let port = job.ask("ras.getsockname()[1]");
    let (snapshot, address) = (job.dump(), format!("127.0.0.1:{port}"));
    job.kill();
    let squatter = TcpListener::bind(&address).unwrap();
    assert!(refusal(&job, &snapshot).contains(&format!("{address} is in use")));
    drop(squatter);

    // The kernel shares a port only among the sockets of one user.
    let mut other = start(&format!("os.seteuid(65534); ras = listen(port={port}, shared=True); os.seteuid(0)"));
    assert!(refusal(&job, &snapshot).contains(&format!("{address} is in use")));
    other.kill();
    job.restore(&snapshot);
}

#[test]
#[ignore = "needs CRIU"]
fn a_listeners_port_is_named_if_it_has_gone_to_a_connection() {
    let mut job = start("ring = listen()");
    let port = job.ask("ring.getsockname()[1]");
    let snapshot = job.dump();
    job.kill();
    let _other = start(&format!(
        "server = listen(); client = socket.create_connection(server.getsockname(), source_address=('127.0.0.1', {port}))"
    ));
    assert!(refusal(&job, &snapshot).contains(&format!("127.0.0.1:{port} is in use")));
}

/// Gives the loopback interface a second address, as a machine's network card has one.
const INTERFACE: &str = "
import fcntl, struct
def configure(request, name, value):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, request, struct.pack('16s24s', name, value))
SET_FLAGS, SET_ADDRESS = 0x8914, 0x8916
configure(SET_FLAGS, b'lo', b'\\1')
configure(SET_ADDRESS, b'lo:1', struct.pack('HH4s', socket.AF_INET, 0, socket.inet_aton('198.51.100.7')))";

fn in_own_network(test: fn()) {
    let thread = std::thread::spawn(move || {
        // SAFETY: the call takes no pointers, and affects only this thread and its children.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        test();
    });
    thread.join().unwrap();
}

#[test]
#[ignore = "needs CRIU"]
fn sockets_at_an_address_of_another_machine_move_to_this_one() {
    in_own_network(|| {
        let mut job = start(&format!("{INTERFACE}\nlistener = listen('198.51.100.7'); ring = connect(listener)"));
        let snapshot = job.dump();
        job.ask("[end.close() for end in ring], configure(SET_FLAGS, b'lo:1', b'')");
        job.kill();
        job.restore(&snapshot);
        assert_eq!(job.ask("listener.getsockname()[0]"), "127.0.0.1");
        assert_eq!(job.ask("carries(*ring), accepts(listener)"), "(True, True)");
    });
}

#[test]
#[ignore = "needs CRIU"]
fn an_unread_message_at_the_machines_own_address_is_kept() {
    in_own_network(|| {
        let mut job = start(&format!("{INTERFACE}\nsender, receiver = connect(listen('198.51.100.7'))"));
        job.ask("sender.send(b'rank 0'), sender.close()");
        job.cycle();
        assert_eq!(job.ask("receiver.recv(9), receiver.recv(9)"), "(b'rank 0', b'')");
    });
}

#[test]
#[ignore = "needs CRIU"]
fn a_message_that_waits_to_be_accepted_is_not_dropped() {
    let mut job = start(
        "
listener = listen()
with socket.create_connection(listener.getsockname()) as sender:
    sender.send(b'rank 0')",
    );
    let error = criu().dump(job.pid(), &job.new_images(), &job.work()).unwrap_err();
    assert!(matches!(error, Error::Transient(_)), "{error}");
    // Once accepted it is saved, and a caller that has left nothing is no loss.
    job.ask("(receiver := listener.accept()[0]), socket.create_connection(listener.getsockname()).close()");
    job.cycle();
    assert_eq!(job.ask("receiver.recv(9), receiver.recv(9)"), "(b'rank 0', b'')");
}
