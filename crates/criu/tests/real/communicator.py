"""The kernel objects of a one-rank NCCL communicator and of PyTorch's process group around it, each with a check."""

import ctypes
import mmap
import os
import select
import socket
import tempfile
import threading
import time

Pair = tuple[socket.socket, socket.socket]
LOCALHOST = "::1" if os.path.exists("/proc/net/if_inet6") and socket.has_dualstack_ipv6() else "127.0.0.1"


def listen(host: str = "127.0.0.1", port: int = 0, shared: bool = False) -> socket.socket:
    """Only a shared listener has SO_REUSEADDR, so a TIME_WAIT blocks the ports of the others."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        listener.setsockopt(socket.SOL_SOCKET, option, shared)
    listener.bind((host, port))
    listener.listen(16384)
    return listener


def connect(listener: socket.socket) -> Pair:
    return socket.create_connection(listener.getsockname()[:2]), listener.accept()[0]


def carries(sender: socket.socket, receiver: socket.socket) -> bool:
    sender.send(b"word")
    return receiver.recv(9) == b"word"


def accepts(listener: socket.socket) -> bool:
    client, server = connect(listener)
    with client, server:
        return carries(client, server)


class Communicator:
    def __init__(self) -> None:
        self.listeners = [listen() for _ in ("ring", "proxy", "peers", "RAS network")]
        self.ras = listen(LOCALHOST, shared=True)
        self.idle_ring, self.proxy = map(connect, self.listeners[:2])
        self.half_closed, self.closed = connect(self.listeners[2]), connect(self.listeners[2])
        self.half_closed[0].shutdown(socket.SHUT_WR)
        self.closed[0].close()

        self.datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.datagrams.bind(f"\0tmp/nccl-socket-0-{os.urandom(8).hex()}".ljust(108, "\0"))
        self.pipe, self.event, self.poller = os.pipe(), os.eventfd(0), select.epoll()
        self.poller.register(self.event, select.EPOLLIN)
        os.mkfifo("dump.pipe")
        self.fifo = os.open("dump.pipe", os.O_RDONLY | os.O_NONBLOCK)

        # The proxy's progress thread sleeps on a futex in a deleted file.
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="nccl-") as file:
            file.truncate(4096)
            self.pool = mmap.mmap(file.fileno(), 4096)
        self.libc, self.semaphore = ctypes.CDLL(None), ctypes.byref(ctypes.c_char.from_buffer(self.pool))
        self.libc.sem_init(self.semaphore, 1, 0)

        self.store = connect(listen(LOCALHOST))
        self.progressed, self.polled = threading.Event(), threading.Event()
        for routine in (self.progress, self.serve_store, self.monitor):
            threading.Thread(target=routine, daemon=True).start()

    def progress(self) -> None:
        while True:
            if self.libc.sem_wait(self.semaphore) == 0:
                self.progressed.set()

    def serve_store(self) -> None:
        while request := self.store[1].recv(9):
            self.store[1].send(request)

    def monitor(self) -> None:
        while carries(self.store[0], self.store[0]):
            self.polled.set()
            time.sleep(0.05)

    def broken(self) -> list[str]:
        """The parts that do not work."""
        self.progressed.clear()
        self.polled.clear()
        self.libc.sem_post(self.semaphore)
        os.write(self.pipe[1], b"p")
        os.eventfd_write(self.event, 1)
        with open("dump.pipe", "wb") as fifo, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            fifo.write(b"f")
            sender.sendto(b"d", self.datagrams.getsockname())
        works = {
            "listeners": all(map(accepts, [*self.listeners, self.ras])),
            "ring": not select.select(self.idle_ring, [], [], 0)[0],
            "proxy": carries(*self.proxy),
            "half closed": self.half_closed[1].recv(9) == b"" and carries(*reversed(self.half_closed)),
            "closed": self.closed[1].recv(9) == b"",
            "datagrams": self.datagrams.recv(9) == b"d",
            "pipes": os.read(self.pipe[0], 9) + os.read(self.fifo, 9) == b"pf",
            "event": bool(self.poller.poll(0)) and os.eventfd_read(self.event) == 1,
            "progress": self.progressed.wait(20),
            "store": self.polled.wait(20),
        }
        return [part for part, good in works.items() if not good]
