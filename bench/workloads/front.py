"""The engine of serve.py behind a small HTTP front, for `gpunap serve`.

    GET  /v1/models        also has the "expected" tokens of each prompt, from before any request
    POST /v1/completions   {"prompt": "short"} gives one token for a prompt of 15, and "long" 16 for one of 1,900
    POST /sleep, /wake_up  vLLM's own sleep mode at level 1; needs --sleep-mode

A rehearsal has no vLLM: its tokens are read from a buffer on the GPU.
"""

import argparse
import ctypes
import json
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import serve
import steer

# Input and output tokens.
PROMPTS = {"short": (15, 1), "long": (1900, 16)}


class Vllm:
    def __init__(self, options: argparse.Namespace) -> None:
        self.name, self.llm = options.name, serve.Engine(options).llm

    def complete(self, prompt: str) -> steer.Answer:
        from vllm import SamplingParams

        size, count = PROMPTS[prompt]
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        [reply] = self.llm.generate([{"prompt_token_ids": serve.words(self.name, size)}], params, use_tqdm=False)
        return {"tokens": list(reply.outputs[0].token_ids), "cached_tokens": reply.num_cached_tokens}

    def sleep(self, on: bool) -> None:
        (self.llm.sleep if on else self.llm.wake_up)()


class Rehearsal:
    def __init__(self, options: argparse.Namespace) -> None:
        self.cuda = steer.Driver()
        self.buffer = self.cuda.allocate(options.bytes)
        word = ctypes.c_uint32(zlib.crc32(options.name.encode()))
        self.cuda("cuMemsetD32_v2", self.buffer, word, ctypes.c_size_t(sum(PROMPTS["long"])))

    def complete(self, prompt: str) -> steer.Answer:
        tokens = (ctypes.c_uint32 * PROMPTS[prompt][1])()
        self.cuda("cuMemcpyDtoH_v2", tokens, self.buffer, ctypes.c_size_t(ctypes.sizeof(tokens)))
        return {"tokens": list(tokens), "cached_tokens": None}

    def sleep(self, on: bool) -> None:
        """It has no sleep mode."""


def main() -> None:
    parser = steer.parser(__doc__)
    parser.add_argument("--name", required=True, help="the model's name, from which its prompts are drawn")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--bytes", type=int, required=True, help="GPU memory for weights and KV cache")
    parser.add_argument("--sleep-mode", action="store_true", help="enable vLLM's sleep mode")
    options = parser.parse_args()
    engine = Rehearsal(options) if options.rehearse else Vllm(options)
    # The second time finds the prefix cached, as later requests do, and so rounds as they do.
    expected = {prompt: engine.complete(prompt) for prompt in [*PROMPTS, *PROMPTS]}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = -1

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not logged."""

        def reply(self, answer: steer.Answer) -> None:
            body = json.dumps(answer).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            self.reply({"data": [{"id": options.name, "expected": expected, "port": options.port}]})

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/v1/completions":
                self.reply(engine.complete(request["prompt"]))
            else:
                self.reply(steer.timed(lambda: engine.sleep(self.path == "/sleep")))

    HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
