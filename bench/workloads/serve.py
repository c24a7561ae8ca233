"""vLLM's engine, in this process, on a model of Llama 3 8B's shape with random weights.

It runs with CUDA graphs, torch.compile and the prefix cache, for up to 8 requests and 512 tokens a step. A round is
five requests of 1,155 input and 211 output tokens on average, which all begin with the same 64 tokens; its result is
their output. `first` is one token for a prompt of 15. Besides the commands of steer.py:

    rewind        empties the prefix cache and starts again from the first round
    change BYTES  changes every weight, fills the KV cache with noise until BYTES have changed, and empties the prefix
                  cache; answers with the "bytes"
    digest-all    a checksum of the weights and the KV cache
    sleep, wake   vLLM's own sleep mode at level 1; needs --sleep-mode
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import steer

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# The weights, and an allowance for activations and graphs. The rest of --bytes is KV cache.
FIXED_BYTES = 15 * 2**30 + 2**29
# Input and output tokens of a round's requests.
REQUESTS = [(955, 231), (1055, 191), (1155, 211), (1255, 221), (1355, 201)]
SHARED_TOKENS = 64


def randomise(model: Any) -> None:
    """vLLM's dummy weights are within 1e-3, norms too, so the context would barely affect the tokens."""
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.fill_(1)
        else:
            parameter.data.normal_(0, 0.03)


def memory(tensors: Iterable[Any]) -> list[Any]:
    """The storage behind these tensors, each once, as flat bf16 tensors that may be written whatever their layout."""
    import torch

    storages = {it.untyped_storage().data_ptr(): it.untyped_storage() for it in tensors if it.dtype == torch.bfloat16}
    if not storages:
        raise RuntimeError("vLLM shows no bf16 tensors")
    return [torch.empty(0, dtype=torch.bfloat16, device=it.device).set_(it) for it in storages.values()]


def wait_for_gpu() -> None:
    """vLLM works on streams of its own."""
    import torch

    torch.cuda.synchronize()


def words(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(3, 128000), k=count)


def share_compiled_code() -> None:
    """vLLM's compile cache is keyed by sleep mode too, which only chooses an allocator. That peer would start cold."""
    from vllm.config import utils

    factors = utils.get_hash_factors
    allocator = {"enable_sleep_mode", "enable_cumem_allocator"}
    utils.get_hash_factors = lambda config, ignored_factors: factors(config, {*ignored_factors, *allocator})


class Engine(steer.Workload):
    """The offline engine."""

    def __init__(self, options: argparse.Namespace) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
        # Inductor would choose a reduction's block size by timing, and two processes could then round differently.
        os.environ.setdefault("TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK", "0")
        # The model's path is part of the compile cache's key, so it lives in that cache.
        folder = Path(os.environ.get("VLLM_CACHE_ROOT") or tempfile.mkdtemp()) / "llama"
        self.compiled_before = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        from vllm import LLM

        share_compiled_code()
        self.llm = LLM(
            model=str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            seed=0,
            max_model_len=2048,
            max_num_seqs=8,
            max_num_batched_tokens=512,
            # A fixed cache size skips the memory profile, which other processes on the GPU would upset. The share
            # is then only checked against what is free.
            kv_cache_memory_bytes=options.bytes - FIXED_BYTES,
            gpu_memory_utilization=0.01,
            enable_prefix_caching=True,
            enable_sleep_mode=options.sleep_mode,
        )
        self.llm.apply_model(randomise)
        self.rounds = self.sprints = 0
        self.sprint()

    def generate(self, requests: list[tuple[list[int], int]]) -> list[Any]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for _, n in requests]
        tokens = [list(reply.outputs[0].token_ids) for reply in self.llm.generate(prompts, params, use_tqdm=False)]
        if [len(reply) for reply in tokens] != [count for _, count in requests]:
            raise RuntimeError("the engine gave too few tokens")
        return tokens

    def work(self) -> list[Any]:
        self.rounds += 1
        shared = words("shared", SHARED_TOKENS)
        tokens = self.generate(
            [(shared + words(f"{self.rounds}/{size}", size - SHARED_TOKENS), count) for size, count in REQUESTS]
        )
        if len({token for reply in tokens for token in reply}) < 20:
            raise RuntimeError("the tokens hardly vary, so they would not reveal damage")
        return tokens

    def first(self) -> list[Any]:
        return self.generate([(words("first", 15), 1)])

    def sprint(self) -> None:
        self.sprints += 1
        self.generate([(words(f"sprint {self.sprints}/{index}", 64), 32) for index in range(5)])

    def digest(self) -> int:
        return int(self.llm.apply_model(lambda model: steer.checksum(model.parameters()))[0])

    def weights(self) -> list[Any]:
        return memory(self.llm.apply_model(lambda model: list(model.parameters()))[0])

    def kv_cache(self) -> list[Any]:
        return memory(self.llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)[0])

    def digest_all(self) -> steer.Answer:
        wait_for_gpu()
        return {"result": steer.checksum(self.weights() + self.kv_cache())}

    def change(self, limit: str) -> steer.Answer:
        import torch

        self.rewind()
        wait_for_gpu()
        weights, layers = self.weights(), self.kv_cache()
        # Its own in each server, or their keeper would find the changed chunks equal and move them only once.
        noise = torch.Generator(layers[0].device)
        noise.seed()
        for weight in weights:
            # Last bits of the mantissa: the model stays a sound one however often this is done.
            bits = torch.randint(2, weight.shape[-1:], generator=noise, dtype=torch.int16, device=weight.device)
            weight.view(torch.int16).bitwise_xor_(bits)
        changed = sum(weight.nbytes for weight in weights)
        each = max(int(limit) - changed, 0) // len(layers) // 2
        for layer in layers:
            changed += layer[:each].normal_(generator=noise).nbytes
        wait_for_gpu()
        return {"bytes": changed}

    def rewind(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("the prefix cache could not be emptied")
        self.rounds = 0

    def versions(self) -> dict[str, str]:
        return {**super().versions(), "compile cache": "warm" if self.compiled_before else "empty"}

    def commands(self) -> dict[str, Callable[..., steer.Answer | None]]:
        return {
            "rewind": self.rewind,
            "change": self.change,
            "digest-all": self.digest_all,
            "sleep": lambda: steer.timed(self.llm.sleep),
            "wake": lambda: steer.timed(self.llm.wake_up),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=34 << 30, help="GPU memory for weights and KV cache")
    parser.add_argument("--sleep-mode", action="store_true", help="enable vLLM's sleep mode")
    options = parser.parse_args()
    if options.bytes < FIXED_BYTES + 2**29:
        parser.error("the model and a KV cache need at least 16 GiB")
    steer.serve(lambda: Engine(options))


if __name__ == "__main__":
    main()
