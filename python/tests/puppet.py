"""A CUDA program that prints the value of each line of input, or the exception that it raises."""

import ctypes
import os
import socket
import sys
import threading

import gpunap  # noqa: F401

MIB = 1 << 20
cuda = ctypes.CDLL("libcuda.so.1")


def check(code):
    assert code == 0, f"CUDA error {code}"


def allocate(size):
    address = ctypes.c_uint64()
    check(cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)))
    return address.value


def fill(address, size, value):
    check(cuda.cuMemsetD8_v2(ctypes.c_uint64(address), value, ctypes.c_size_t(size)))


def scramble(address, size):
    check(cuda.cuMemcpyHtoD_v2(ctypes.c_uint64(address), os.urandom(size), ctypes.c_size_t(size)))


def values(address, size):
    """The bytes that occur in a range."""
    copy = ctypes.create_string_buffer(size)
    check(cuda.cuMemcpyDtoH_v2(copy, ctypes.c_uint64(address), ctypes.c_size_t(size)))
    data = copy.raw
    return [data[0]] if data.count(data[0]) == size else sorted(set(data))


def answer_calls(answer):
    """Sends every caller of a port the value of `answer()`, also once the input has ended. Returns the port."""

    def serve():
        check(cuda.cuCtxSetCurrent(context))
        while True:
            with listener.accept()[0] as caller:
                caller.sendall(str(answer()).encode())

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve).start()
    return listener.getsockname()[1]


if __name__ == "__main__":
    context = ctypes.c_void_p()
    check(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
    for line in sys.stdin:
        try:
            print(eval(line, globals()), flush=True)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", flush=True)
