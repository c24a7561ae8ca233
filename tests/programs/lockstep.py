"""Ranks in a ring that exchange data in lock step, over TCP.

As with NCCL, a rank's GPU work waits for data that a thread receives from the rank before it. So a rank cannot come to
a standstill while that one is paused. Each step's digest depends on all GPU memory of all ranks in the steps before.

    lockstep.py run FOLDER INDEX COUNT HOST    steps until it is killed, and logs the digests in FOLDER/steps-INDEX
    lockstep.py check FOLDER COUNT             compares the logs with what the ranks compute if nothing disturbs them
"""

import ctypes
import hashlib
import os
import socket
import struct
import sys
import threading
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

SIZE = 2 << 20
DIGEST = 32
# What a step reads: one slot in each chunk. What it receives goes to the next slot in turn.
STRIDE = 64 << 10
SLOTS = SIZE // STRIDE
# Every so many steps, it reads all of the memory.
WHOLE = 16


def digest_of(memory, step):
    parts = [memory] if step % WHOLE == 0 else [memory[at : at + DIGEST] for at in range(0, SIZE, STRIDE)]
    return hashlib.sha256(b"".join(parts)).digest()


def expected(count, steps):
    """Each step's digests, by rank."""
    memories, result = [bytearray([index + 1]) * SIZE for index in range(count)], []
    for step in range(steps):
        digests, at = [digest_of(memory, step) for memory in memories], step % SLOTS * STRIDE
        for index, memory in enumerate(memories):
            memory[at : at + DIGEST] = digests[index - 1]
        result.append([digest.hex() for digest in digests])
    return result


class Rank:
    def __init__(self, index, count):
        self.index, self.count, self.steps = index, count, 0
        self.cuda, self.context, self.memory = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuMemAlloc_v2", byref(self.memory), c_size_t(SIZE))
        self.call("cuMemsetD8_v2", self.memory, index + 1, c_size_t(SIZE))
        # The number of digests that have come, and behind it a place for each that may be on its way.
        self.inbox, self.flag = c_void_p(), c_uint64()
        self.call("cuMemHostAlloc", byref(self.inbox), c_size_t(DIGEST * (count + 2)), 2)
        ctypes.memset(self.inbox, 0, DIGEST)
        self.call("cuMemHostGetDevicePointer_v2", byref(self.flag), self.inbox, 0)
        self.copy = ctypes.create_string_buffer(SIZE)

    def call(self, name, *arguments):
        if code := getattr(self.cuda, name)(*arguments):
            raise RuntimeError(f"{name} has failed with {code}")

    def place(self, step):
        return c_void_p(self.inbox.value + DIGEST * (1 + step % (self.count + 1)))

    def listen(self, host):
        listener = socket.create_server((host, 0))
        threading.Thread(target=self.receive, args=[listener], daemon=True).start()
        return listener.getsockname()[1]

    def receive(self, listener):
        stream, count = listener.accept()[0].makefile("rb"), 0
        while len(digest := stream.read(DIGEST)) == DIGEST:
            ctypes.memmove(self.place(count), digest, DIGEST)
            count += 1
            ctypes.memmove(self.inbox, struct.pack("I", count), 4)

    def connect(self, host, port):
        self.next = socket.create_connection((host, port))
        self.next.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def step(self):
        step = self.steps
        self.call("cuCtxSetCurrent", self.context)
        self.call("cuMemcpyDtoH_v2", self.copy, self.memory, c_size_t(SIZE))
        digest = digest_of(memoryview(self.copy).cast("B"), step)
        self.next.sendall(digest)
        slot = c_uint64(self.memory.value + step % SLOTS * STRIDE)
        self.call("cuStreamWaitValue32_v2", None, self.flag, step + 1, 0)
        self.call("cuMemcpyHtoDAsync_v2", slot, self.place(step), c_size_t(DIGEST), None)
        self.call("cuCtxSynchronize")
        self.steps += 1
        return digest.hex()


def run(folder, index, count, host):
    rank = Rank(index, count)
    (folder / f"draft-{index}").write_text(f"{host} {rank.listen(host)} {os.getpid()}")
    (folder / f"draft-{index}").rename(folder / f"rank-{index}")
    while not (following := folder / f"rank-{(index + 1) % count}").exists():
        time.sleep(0.01)
    address, port, _ = following.read_text().split()
    rank.connect(address, int(port))
    with open(folder / f"steps-{index}", "w", buffering=1) as log:
        while True:
            # The first rank is slow, so the others spend nearly all their time waiting for it on the GPU.
            time.sleep(0.02 if index == 0 else 0)
            print(rank.step(), file=log)


def check(folder, count):
    logs = [(folder / f"steps-{index}").read_text().split("\n")[:-1] for index in range(count)]
    right = expected(count, max(map(len, logs)))
    for index, log in enumerate(logs):
        if not log or log != [digests[index] for digests in right[: len(log)]]:
            sys.exit(f"the results of rank {index} differ from an undisturbed run's")
    print(min(map(len, logs)))


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
    else:
        check(Path(sys.argv[2]), int(sys.argv[3]))
