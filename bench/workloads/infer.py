"""Greedy generation with Transformers, on a Llama of 3.6 B parameters with random weights: about 7 GiB.

A result is the generated tokens.
"""

import argparse
from typing import Any

import steer


class Generator(steer.Workload):
    """Batches of four prompts of 256 tokens."""

    def __init__(self, options: argparse.Namespace) -> None:
        steer.deterministic()
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        self.device = steer.device(options)
        hidden, layers, heads, self.vocabulary = (64, 2, 8, 512) if options.rehearse else (3072, 28, 24, 128256)
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=hidden,
            intermediate_size=hidden // 3 * 8,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            initializer_range=0.03,
        )
        torch.set_default_dtype(torch.float32 if options.rehearse else torch.bfloat16)
        with torch.device(self.device):
            self.model: Any = LlamaForCausalLM(config).eval()
        torch.set_default_dtype(torch.float32)
        self.sprint()

    def generate(self, count: int) -> list[Any]:
        import torch

        prompts = torch.randint(3, self.vocabulary, (4, 256), device=self.device)
        tokens = self.model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
        )
        return list(tokens[:, prompts.shape[1] :].tolist())

    def work(self) -> list[Any]:
        return self.generate(32)

    def first(self) -> list[Any]:
        return self.generate(1)

    def sprint(self) -> None:
        self.generate(8)

    def digest(self) -> int:
        return steer.checksum(self.model.parameters())


if __name__ == "__main__":
    arguments = steer.parser(__doc__).parse_args()
    steer.serve(lambda: Generator(arguments))
