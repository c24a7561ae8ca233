"""Starts a vLLM server, parks it so that the GPU is free, and wakes it for the next request.

    python park_vllm.py -- vllm serve MODEL
    python park_vllm.py -- python tiny_vllm_server.py

The arguments are those of `gpunap run`.
"""

import http.client
import json
import socket
import subprocess
import sys
import time

import gpunap


def complete(port: int) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    request = {"prompt": [1, 100, 200, 300, 400], "max_tokens": 16, "temperature": 0}
    connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return str(json.load(response)["choices"][0]["text"])


def first_answer(server: "subprocess.Popen[bytes]", port: int) -> str:
    while server.poll() is None:
        try:
            return complete(port)
        except ConnectionError:
            time.sleep(0.2)
    sys.exit("the server has ended")


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(["gpunap", "run", *sys.argv[1:], "--host", "127.0.0.1", "--port", str(port)])
    try:
        expected = first_answer(server, port)
        print(f"answer: {expected!r}")
        # The second time, only what a request has changed needs to move.
        for _ in range(2):
            parked = gpunap.suspend(server.pid)
            moved, tracked = parked.moved_bytes >> 20, parked.tracked_bytes >> 20
            print(f"parked in {parked.seconds:.2f} s: moved {moved} of {tracked} MiB")
            # Here the GPU is free for something else.
            print(f"woken in {gpunap.resume(server.pid, wait=600).seconds:.2f} s")
            if (answer := complete(port)) != expected:
                sys.exit(f"another answer: {answer!r}")
            print("the same answer")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
