"""Two CUDA processes that share loopback TCP and memory of every kind, and a server for expressions.

The leader says `ready PORT`. It then gives the value of each line of its input, and of each caller's line.
"""

import ctypes
import mmap
import multiprocessing
import os
import select
import socket
import sys
from multiprocessing import shared_memory

PAGE, SIZE = mmap.PAGESIZE, 2 << 20
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype, libc.syscall.restype = ctypes.c_void_p, ctypes.c_long
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


def only_mapped(descriptor, flags=mmap.MAP_SHARED):
    """The third page of a file, whose descriptor is closed."""
    os.pwrite(descriptor, b"\0" * PAGE + b"\0file" + b"\0" * (PAGE - 5), PAGE)
    address = libc.mmap(None, PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 2 * PAGE)
    os.close(descriptor)
    return (ctypes.c_ubyte * PAGE).from_address(address)


def deleted(path):
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    os.unlink(path)
    return descriptor


def mapped(descriptor):
    os.ftruncate(descriptor, PAGE)
    return mmap.mmap(descriptor, PAGE)


named = shared_memory.SharedMemory(create=True, size=PAGE)
descriptors = [os.memfd_create("team"), deleted(f"/dev/shm/team-{os.urandom(8).hex()}")]
shared = [*map(mapped, descriptors), named.buf, mmap.mmap(-1, PAGE)]
shared += [only_mapped(os.memfd_create("closed")), only_mapped(deleted("gone"))]
private = only_mapped(deleted("gone"), mmap.MAP_PRIVATE)
turn = multiprocessing.Semaphore(0)
with socket.create_server(("127.0.0.1", 0)) as meeting:
    near, far = socket.create_connection(meeting.getsockname()), meeting.accept()[0]
is_leader = os.fork() != 0

cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(SIZE))
assert not cuda.cuMemsetD8_v2(memory, 0, ctypes.c_size_t(SIZE))


def count_on_gpu():
    copy = (ctypes.c_ubyte * SIZE)()
    assert not cuda.cuMemcpyDtoH_v2(copy, memory, ctypes.c_size_t(SIZE))
    assert bytes(copy) == bytes([copy[0]]) * SIZE
    assert not cuda.cuMemsetD8_v2(memory, copy[0] + 1, ctypes.c_size_t(SIZE))
    return copy[0] + 1


def step():
    """Has the worker count in all shared memory, and returns the count if every place agrees."""
    near.send(b"!")
    assert turn.acquire(timeout=40)
    counts = [count_on_gpu(), near.recv(1)[0], *(region[0] for region in shared)]
    counts += [os.pread(descriptor, 1, 0)[0] for descriptor in descriptors]
    assert bytes(private[:5]) == bytes([0]) + b"file" and bytes(shared[-1][1:5]) == b"file"
    return counts[0] if len(set(counts)) == 1 else counts


def value(line):
    try:
        return repr(eval(line, globals()))
    except Exception as error:
        return f"failed: {error!r}"


if not is_leader:
    near.close()
    far.send(b"!")
    while far.recv(1):
        for region in shared:
            region[0] += 1
        far.send(bytes([count_on_gpu()]))
        turn.release()
    os._exit(0)

far.close()
near.recv(1)
server = socket.create_server((sys.argv[1], 0))
print("ready", server.getsockname()[1], flush=True)
sources = [sys.stdin, server]
while True:
    if server in select.select(sources, [], [])[0]:
        with server.accept()[0] as caller, caller.makefile("rw") as lines:
            print(value(lines.readline()), file=lines)
    elif line := sys.stdin.readline():
        print("=", value(line), flush=True)
    else:
        sources.remove(sys.stdin)
