"""Stands in for `vllm serve` where there are no weights: vLLM's engine, with CUDA graphs, on a small random Llama."""

import argparse
import json
import os
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

# In one process, so that the weights can be replaced.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

from transformers import LlamaConfig
from vllm import LLM, SamplingParams


def randomise(model: Any) -> None:
    """vLLM's dummy weights are so small that the answer would hardly depend on them."""
    for weight in model.parameters():
        weight.data.normal_(*((1, 0.01) if weight.dim() == 1 else (0, 0.03)))


class Completions(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params = SamplingParams(temperature=0, max_tokens=request["max_tokens"], ignore_eos=True, detokenize=False)
        (result,) = llm.generate([{"prompt_token_ids": request["prompt"]}], params, use_tqdm=False)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"text": " ".join(map(str, result.outputs[0].token_ids))}]}).encode())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)
    llm = LLM(
        model=folder,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=4 << 30,
        attention_backend="TRITON_ATTN",
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4]},
    )
    llm.apply_model(randomise)
HTTPServer((options.host, options.port), Completions).serve_forever()
