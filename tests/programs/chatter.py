"""An OpenAI-style server whose answers come from GPU memory: chatter.py NAME PORT MIB

An answer's words are NAME, the prompt, and how many requests it has had. It reads NAME from the far end of its buffer
for every word, and keeps the count at the near end. To the prompt "crash" it dies after the first word.
"""

import ctypes
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

name, port, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) << 20
cuda, context, buffer, lock = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), threading.Lock()


def call(function, *args):
    if code := getattr(cuda, function)(*args):
        sys.exit(f"{function} gave {code}")


def put(offset, text):
    data = ctypes.create_string_buffer(text.encode(), 64)
    call("cuMemcpyHtoD_v2", ctypes.c_uint64(buffer.value + offset), data, ctypes.c_size_t(64))


def get(offset):
    data = ctypes.create_string_buffer(64)
    call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(buffer.value + offset), ctypes.c_size_t(64))
    return data.value.decode()


def words(prompt):
    call("cuCtxSetCurrent", context)
    with lock:
        count = str(int(get(0)) + 1)
        put(0, count)
    yield get(size - 64)
    if prompt == "crash":
        os._exit(3)
    yield f" {prompt}"
    yield f" {count}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def begin(self, kind, header, value):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header(header, value)
        self.end_headers()

    def reply(self, value):
        data = json.dumps(value).encode()
        self.begin("application/json", "Content-Length", str(len(data)))
        self.wfile.write(data)

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def do_GET(self):
        self.reply({"data": [{"id": name}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = words(request["messages"][-1]["content"])
        if not request.get("stream"):
            return self.reply({"choices": [{"index": 0, "message": {"role": "assistant", "content": "".join(answer)}}]})
        self.begin("text/event-stream", "Transfer-Encoding", "chunked")
        for word in answer:
            self.chunk(f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': word}}]})}\n\n")
        self.chunk("data: [DONE]\n\n")
        self.chunk("")


call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(size))
put(0, "0")
put(size - 64, name)
print(f"{name} is loaded", flush=True)
ThreadingHTTPServer.request_queue_size = 512
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
