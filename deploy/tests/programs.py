"""Stands in for the manifests' programs, on the simulated driver: without arguments the trainer, and else `vllm serve`.

The trainer has what a real one has: threads, a worker process, shared memory, a connection to itself, and a log.
It counts its steps in GPU memory.
"""

import ctypes
import json
import mmap
import os
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

WORDS = 1 << 19


class Gpu:
    def __init__(self):
        self.cuda, self.address, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), ctypes.c_void_p()
        assert not (self.cuda.cuInit(0) or self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        assert not self.cuda.cuCtxSetCurrent(context)
        assert not self.cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(4 * WORDS))
        self.set(0)

    def set(self, value):
        assert not self.cuda.cuMemsetD32_v2(self.address, value, ctypes.c_size_t(WORDS))

    def count(self):
        copy = ctypes.create_string_buffer(4 * WORDS)
        assert not self.cuda.cuMemcpyDtoH_v2(copy, self.address, ctypes.c_size_t(4 * WORDS))
        assert copy.raw == copy.raw[:4] * WORDS
        self.set(value := int.from_bytes(copy.raw[:4], "little") + 1)
        return value


def train():
    listener = socket.create_server(("127.0.0.1", 0))
    ours, (theirs, _) = socket.create_connection(listener.getsockname()), listener.accept()
    with open("/dev/shm/batch", "w+b") as file:
        file.truncate(4096)
        batch, anonymous = mmap.mmap(file.fileno(), 0), mmap.mmap(-1, 4096)
    if not os.fork():
        while theirs.recv(1):
            batch[0] = anonymous[0] = (batch[0] + 1) % 256
            theirs.send(b".")
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    gpu = Gpu()
    with open("steps.log", "a", buffering=1) as log:
        while not os.path.exists("enough"):
            ours.send(b"."), ours.recv(1)
            step = gpu.count()
            assert batch[0] == anonymous[0] == step % 256
            print(step, file=log)
            time.sleep(0.02)
    ours.shutdown(socket.SHUT_RDWR)


def serve(model, port):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, answer=None):
            body = json.dumps(answer or {"data": [{"id": model}]}).encode()
            self.send_response(200), self.send_header("Content-Length", len(body)), self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET({"model": model, "requests": gpu.count()})

    gpu = Gpu()
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(sys.argv[2], int(sys.argv[sys.argv.index("--port") + 1])) if sys.argv[1:] else train()
