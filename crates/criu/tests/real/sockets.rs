//! Connections within the job and out of it.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixDatagram, UnixListener};

use crate::harness::Job;

#[test]
#[ignore = "needs CRIU"]
fn connections_within_the_job_survive_a_kill() {
    let mut job = Job::start(
        "
def connect(listener):
    client = socket.create_connection(('127.0.0.1', listener.getsockname()[1]))
    return client, listener.accept()[0]
def listen(family, address):
    listener = socket.socket(family)
    listener.bind((address, 0)), listener.listen()
    return listener
listeners = [listen(socket.AF_INET, '127.0.0.1'), listen(socket.AF_INET, '0.0.0.0')]
if socket.has_dualstack_ipv6():
    listeners.append(listen(socket.AF_INET6, '::'))
pairs = [connect(listener) for listener in listeners]
def talk(client, server):
    client.send(b'ping'), server.send(server.recv(9).upper())
    return client.recv(9) == b'PING'
waiting = connect(listeners[0])
waiting[0].send(b'unread')",
    );
    let snapshot = job.dump();
    for _ in 0..2 {
        // The connections move on, and new ones whose servers close first leave TIME_WAIT on the listeners' ports.
        assert_eq!(job.ask("waiting[1].recv(9), all(talk(*pair) for pair in pairs)"), "(b'unread', True)");
        assert_eq!(job.ask("all([talk(c, s), s.close(), c.close()][0] for c, s in map(connect, listeners))"), "True");
        job.kill();
        job.restore(&snapshot);
    }
    job.cycle();
    assert_eq!(job.ask("waiting[1].recv(9), all(talk(*pair) for pair in pairs)"), "(b'unread', True)");
}

#[test]
#[ignore = "needs CRIU"]
fn a_busy_connection_between_processes_loses_no_byte() {
    let mut job = Job::start(
        "
listener = socket.create_server(('127.0.0.1', 0))
sender = socket.create_connection(listener.getsockname())
receiver = listener.accept()[0].makefile('rb')
def block(number):
    return number.to_bytes(8, 'big') * 1000
if os.fork() == 0:
    try:
        for number in range(10**9):
            sender.sendall(block(number))
    finally:
        os._exit(0)
sender.close()
numbers = iter(range(10**9))
def intact():
    return all(receiver.read(8000) == block(next(numbers)) for _ in range(2000))",
    );
    for _ in 0..2 {
        assert_eq!(job.ask("intact()"), "True");
        job.cycle();
    }
    assert_eq!(job.ask("intact()"), "True");
}

#[test]
#[ignore = "needs CRIU"]
fn connections_out_of_the_job_go_on_after_a_dump_and_are_closed_after_a_restore() {
    let mut job = Job::new();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let unix = UnixListener::bind(job.path("stream")).unwrap();
    let _datagrams = UnixDatagram::bind(job.path("datagrams")).unwrap();
    let code = format!(
        "
tcp = socket.create_connection(('127.0.0.1', {}))
unix, datagrams = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
unix.connect('stream'), datagrams.connect('datagrams')
def fails(connection):
    try:
        return not connection.send(b'x')
    except OSError:
        return True",
        tcp.local_addr().unwrap().port()
    );
    job.launch(&code, |command| command);
    let (mut tcp, mut unix) = (tcp.accept().unwrap().0, unix.accept().unwrap().0);
    let snapshot = job.dump();
    tcp.write_all(b"a").and(unix.write_all(b"b")).unwrap();
    assert_eq!(job.ask("tcp.recv(9), unix.recv(9), fails(datagrams)"), "(b'a', b'b', False)");
    job.kill();
    assert_eq!(tcp.read(&mut [0]).unwrap(), 0);
    job.restore(&snapshot);
    job.cycle();
    assert_eq!(job.ask("tcp.recv(9), unix.recv(9), all(map(fails, (tcp, unix, datagrams)))"), "(b'', b'', True)");
}

#[test]
#[ignore = "needs CRIU"]
fn unix_sockets_keep_their_data_and_descriptors_in_flight() {
    let mut job = Job::start(
        "
listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
listener.bind('ipc'), listener.listen(), client.connect('ipc')
server = listener.accept()[0]
fd = os.memfd_create('passed')
os.write(fd, b'payload'), socket.send_fds(client, [b'fd'], [fd]), os.close(fd)",
    );
    job.cycle();
    assert_eq!(job.ask("os.pread(socket.recv_fds(server, 9, 1)[1][0], 9, 0)"), "b'payload'");
    assert_eq!(job.ask("socket.socket(socket.AF_UNIX).connect_ex('ipc')"), "0");
}
