"""Trainers on random models: a transformer (in full, with LoRA or under DeepSpeed ZeRO-2) and a ResNet-50.

A result is the list of the steps' losses as hexadecimal floats. Besides the commands of steer.py:

    save PATH         torch.save of the model and optimizer; answers with its "seconds"
    save-async PATH   PyTorch's async checkpoint of the same; "seconds" is the stall, "total_seconds" the whole
    save-tuned PATH   the same at its best, staged in pinned memory that it keeps; every call must name the same PATH
"""

import argparse
import os
import socket
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import steer


class Trainer(steer.Workload):
    """A model, its optimizer and a step."""

    model: Any
    optimizer: Any
    tuned_writer: Any = None
    round_steps = 8
    sprint_steps = 3

    @abstractmethod
    def step(self) -> float:
        """Trains on one batch and returns its loss."""

    def descend(self, loss: Any) -> float:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())

    def work(self) -> list[Any]:
        return [self.step().hex() for _ in range(self.round_steps)]

    def first(self) -> list[Any]:
        return [self.step().hex()]

    def sprint(self) -> None:
        for _ in range(self.sprint_steps):
            self.step()

    def digest(self) -> int:
        return steer.checksum(self.model.parameters())

    def commands(self) -> dict[str, Callable[..., steer.Answer | None]]:
        return {"save": self.save, "save-async": self.save_async, "save-tuned": self.save_tuned}

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def save(self, *path: str) -> steer.Answer:
        import torch

        return steer.timed(lambda: torch.save(self.state(), " ".join(path)))

    def save_async(self, *path: str) -> steer.Answer:
        return self.save_in_background(checkpoint_id=" ".join(path))

    def save_tuned(self, *path: str) -> steer.Answer:
        from torch.distributed.checkpoint import FileSystemWriter

        if self.tuned_writer is None:
            self.tuned_writer = FileSystemWriter(" ".join(path), cache_staged_state_dict=True, overwrite=True)
        return self.save_in_background(storage_writer=self.tuned_writer)

    def save_in_background(self, **where: Any) -> steer.Answer:
        import torch
        from torch.distributed.checkpoint import async_save

        start = time.perf_counter()
        pending: Any = async_save(self.state(), no_dist=True, **where)
        if torch.cuda.is_initialized():
            # Copies to pinned memory return before they are done.
            torch.cuda.synchronize()
        stall = time.perf_counter() - start
        pending.result()
        return {"seconds": stall, "total_seconds": time.perf_counter() - start}


class Sequences:
    """A data set of random token sequences, each a function of its index."""

    def __init__(self, vocabulary: int, length: int) -> None:
        self.vocabulary, self.length = vocabulary, length

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> Any:
        import torch

        return torch.randint(self.vocabulary, (self.length,), generator=torch.Generator().manual_seed(index))


def llama(hidden: int, intermediate: int, layers: int, heads: int, vocabulary: int) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            use_cache=False,
        )
    )


TINY = (64, 128, 2, 2, 512)


class Transformer(Trainer):
    """A Llama of 0.55 B parameters under AdamW, in batches of 4 x 512 tokens: about 13 GiB."""

    def __init__(self, options: argparse.Namespace) -> None:
        import torch

        self.device = steer.device(options)
        shape = TINY if options.rehearse else (1536, 4096, 16, 12, 32000)
        self.vocabulary, self.length = shape[-1], 64 if options.rehearse else 512
        with torch.device(self.device):
            self.model = llama(*shape)
        if options.kind == "lora":
            from peft import LoraConfig, get_peft_model

            self.model = get_peft_model(self.model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-4)
        self.batches = None
        if options.workers:
            data: Any = Sequences(self.vocabulary, self.length)
            self.batches = iter(torch.utils.data.DataLoader(data, batch_size=4, num_workers=options.workers))

    def step(self) -> float:
        import torch

        if self.batches is None:
            tokens = torch.randint(self.vocabulary, (4, self.length), device=self.device)
        else:
            tokens = next(self.batches).to(self.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device == "cuda"):
            loss = self.model(input_ids=tokens, labels=tokens).loss
        return self.descend(loss)


class Zero2(Trainer):
    """DeepSpeed ZeRO-2 on one GPU, on a Llama of 63 M parameters."""

    round_steps = 40
    sprint_steps = 10

    def __init__(self, options: argparse.Namespace) -> None:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        import deepspeed
        import torch

        if steer.device(options) == "cpu":
            # On the CPU, DeepSpeed would compile an extension that one rank has no use for.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.model = llama(*TINY) if options.rehearse else llama(1024, 3072, 4, 16, 4096)
        # At the last moment, since others that start beside this one may be given the same port until it is in use.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
        self.engine, self.optimizer, *_ = deepspeed.initialize(
            model=self.model,
            optimizer=torch.optim.AdamW(self.model.parameters(), lr=3e-4),
            config={
                "train_micro_batch_size_per_gpu": 4,
                "bf16": {"enabled": True},
                "gradient_clipping": 1.0,
                "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000 if options.rehearse else 50_000_000},
            },
        )
        self.data = torch.Generator().manual_seed(1)
        self.shape = (self.model.config.vocab_size, (4, 16 if options.rehearse else 128))

    def step(self) -> float:
        import torch

        # Random tokens cannot be learnt, so the loss stays large enough to depend on every weight.
        tokens = torch.randint(*self.shape, generator=self.data).to(self.engine.device)
        loss = self.engine(input_ids=tokens, labels=tokens).loss
        self.engine.backward(loss)
        self.engine.step()
        return float(loss.item())


class Vision(Trainer):
    """ResNet-50 under SGD, in batches of 128 random images: cuDNN's convolutions, in about 7 GiB."""

    round_steps = 12

    def __init__(self, options: argparse.Namespace) -> None:
        import torch
        from transformers import ResNetConfig, ResNetForImageClassification

        self.device = steer.device(options)
        tiny: dict[str, Any] = {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8}
        self.shape = (4, 3, 32, 32) if options.rehearse else (128, 3, 224, 224)
        config = ResNetConfig(num_labels=1000, **(tiny if options.rehearse else {}))
        self.model = ResNetForImageClassification(config).to(self.device).train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def step(self) -> float:
        import torch

        images = torch.randn(self.shape, device=self.device)
        labels = torch.randint(1000, self.shape[:1], device=self.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device == "cuda"):
            loss = self.model(pixel_values=images, labels=labels).loss
        return self.descend(loss)


def build(options: argparse.Namespace) -> Trainer:
    if options.expandable:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    steer.deterministic()
    kinds: dict[str, Callable[[argparse.Namespace], Trainer]] = {"deepspeed": Zero2, "vision": Vision}
    trainer = kinds.get(options.kind, Transformer)(options)
    # The optimizer's state and the allocator's pools reach their size in the first steps.
    trainer.sprint()
    return trainer


def main() -> None:
    parser = steer.parser(__doc__)
    parser.add_argument("kind", choices=["full", "lora", "deepspeed", "vision"])
    parser.add_argument("--expandable", action="store_true", help="use PyTorch's expandable segments")
    parser.add_argument("--workers", type=int, default=0, help="DataLoader workers, for full and lora")
    options = parser.parse_args()
    steer.serve(lambda: build(options))


if __name__ == "__main__":
    main()
