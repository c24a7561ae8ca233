"""Two ranks that share one GPU, under DDP, FSDP or DeepSpeed ZeRO-3. Start it with torchrun.

Rank 0 obeys stdin as steer.py describes, but with commands of its own. Each answers with the "result" of the process's
whole life: for every step, the loss of each rank as a hexadecimal float.

    train     {"answer": "busy"} after a step; trains on until the next line comes, and then for two steps more
    reach N   trains until N steps are done
    quit      ends all ranks, as does the end of stdin
"""

import argparse
import faulthandler
import os
import select
import socket
import sys
from collections.abc import Callable
from typing import Any

import steer

VOCABULARY = 4096
TOKENS = 256
Update = Callable[[Any], None]


def network(width: int) -> Any:
    from torch import nn

    def block() -> Any:
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(nn.Embedding(VOCABULARY, width), block(), block(), nn.Linear(width, VOCABULARY))


def with_adam(model: Any) -> tuple[Any, Update]:
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def update(loss: Any) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, update


def ddp(model: Any, device: str) -> tuple[Any, Update]:
    from torch.nn.parallel import DistributedDataParallel

    return with_adam(DistributedDataParallel(model))


def fsdp(model: Any, device: str) -> tuple[Any, Update]:
    from torch.distributed import get_world_size
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (get_world_size(),))
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh)
    return with_adam(model)


def zero3(model: Any, device: str) -> tuple[Any, Update]:
    import deepspeed
    import torch

    if device == "cpu":
        # DeepSpeed would compile an extension for collectives that gloo has too.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-3),
        config={
            "train_micro_batch_size_per_gpu": TOKENS,
            "bf16": {"enabled": True},
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000},
        },
    )

    def update(loss: Any) -> None:
        engine.backward(loss)
        engine.step()

    return engine, update


KINDS = {"ddp": ddp, "fsdp": fsdp, "zero3": zero3}


class Rank:
    """One process's part of the job."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.rank = int(os.environ["RANK"])
        # NCCL refuses two ranks of one host on one GPU. These pose as two hosts, and talk through sockets.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank-{self.rank}", NCCL_IB_DISABLE="1")
        steer.deterministic()
        import torch
        import torch.distributed as dist

        self.device = steer.device(options)
        if self.device == "cuda":
            torch.cuda.set_device(0)
            torch.cuda.init()
        dist.init_process_group("gloo" if options.rehearse else options.backend)
        if options.rehearse and options.backend == "nccl":
            # gpunap knows a rank of NCCL's by the socket of its communicator.
            self.disguise = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.disguise.bind(f"\0tmp/nccl-socket-{self.rank}-{os.getppid():x}")
        # Commands travel on the CPU, so that a rank that waits for one has no kernel running.
        self.control = dist.new_group(backend="gloo")
        model = network(32 if options.rehearse else 256).to(self.device)
        self.model, self.update = KINDS[options.kind](model, self.device)
        self.data = torch.Generator().manual_seed(1 + self.rank)
        self.losses: list[str] = []

    def step(self) -> None:
        import torch

        # Random tokens cannot be learnt, so the loss stays large enough to depend on every weight.
        tokens, labels = torch.randint(VOCABULARY, (2, TOKENS), generator=self.data).to(self.device)
        loss = torch.nn.functional.cross_entropy(self.model(tokens).float(), labels)
        self.update(loss)
        self.losses.append(loss.item().hex())

    def agree(self, decide: Callable[[], str]) -> str:
        """What rank 0 decides."""
        import torch.distributed as dist

        box = [decide() if self.rank == 0 else ""]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def say(self, name: str, fields: steer.Answer | None = None) -> None:
        if self.rank == 0:
            steer.say(name, fields)

    def reach(self, steps: int) -> steer.Answer:
        import torch
        import torch.distributed as dist

        while len(self.losses) < steps:
            self.step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        each: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(each, self.losses, group=self.control)
        return {"result": list(zip(*each, strict=True))}

    def train(self) -> steer.Answer:
        self.step()
        self.say("busy")
        while not self.agree(lambda: next_line() if select.select([0], [], [], 0)[0] else ""):
            self.step()
        return self.reach(len(self.losses) + 2)


def next_line() -> str:
    """Reads no further than the line's end, so that `select` sees what follows."""
    line = b""
    while (byte := os.read(0, 1)) not in (b"", b"\n"):
        line += byte
    return line.decode().strip() or "quit"


def main() -> None:
    parser = steer.parser(__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("backend", choices=["nccl", "gloo"])
    sys.stdout = sys.stderr
    faulthandler.enable()
    rank = Rank(parser.parse_args())
    rank.reach(2)
    rank.say("ready", {"versions": steer.versions()})
    while (words := rank.agree(next_line).split()) != ["quit"]:
        match words:
            case ["train"]:
                rank.say("train", rank.train())
            case ["reach", steps]:
                rank.say("reach", rank.reach(int(steps)))
            case _:
                rank.say("error", {"message": f"unknown command '{words[0]}'"})
    # Neither rank may go while the other still reads from it.
    rank.reach(0)
    steer.leave()


if __name__ == "__main__":
    main()
