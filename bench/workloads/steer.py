"""What all framework workloads share: their environment, their options and the line protocol.

Import it before any framework. A command is a line on stdin. An answer is a line on stdout that holds a JSON object
whose first key is "answer"; any other line is a framework's noise.

    (start)   {"answer": "ready", ...}
    work [N]  {"answer": "busy"} at once, then {"answer": "work", "result": [...], "seconds": S} after N rounds, or one
    first     {"answer": "first", "result": [...]} after the smallest unit of work: one step or one token
    time      {"answer": "time", "seconds": S} for a short, fixed amount of work
    digest    {"answer": "digest", "result": N}, a checksum of the model on the GPU
    quit      ends the process, as does the end of stdin

Results are exact, and depend only on the commands so far. A workload may add commands of its own.
"""

import argparse
import ctypes
import faulthandler
import json
import multiprocessing
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")
# Several workloads start side by side, and none has CPU work that needs more.
os.environ.setdefault("OMP_NUM_THREADS", "4")

Answer = dict[str, Any]


class Workload(ABC):
    """Something that computes on the GPU in rounds."""

    @abstractmethod
    def work(self) -> list[Any]:
        """Does one round, of a second or so."""

    @abstractmethod
    def first(self) -> list[Any]:
        """Does the smallest unit of work."""

    @abstractmethod
    def sprint(self) -> None:
        """Does a fraction of a second's work, and waits for the GPU."""

    @abstractmethod
    def digest(self) -> int:
        """A checksum of the model."""

    def versions(self) -> dict[str, str]:
        """What it says of its software when it is ready."""
        return versions()

    def commands(self) -> dict[str, Callable[..., Answer | None]]:
        """Its own commands, which take the line's other words."""
        return {}


def versions() -> dict[str, str]:
    """The frameworks in use."""
    names = ("torch", "transformers", "peft", "deepspeed", "vllm", "torchvision")
    return {name: str(getattr(sys.modules[name], "__version__", "")) for name in names if name in sys.modules}


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options of every workload."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--rehearse", action="store_true", help="be small enough for the simulated driver; a framework uses the CPU"
    )
    return options


class Driver:
    """The driver API, with the first GPU's primary context current."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self("cuInit", 0)
        self("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self("cuCtxSetCurrent", context)

    def __call__(self, name: str, *args: Any) -> None:
        """Calls a function. A Python integer is passed as 32 bits."""
        if code := getattr(self.library, name)(*args):
            raise RuntimeError(f"{name} gave CUDA error {code}")

    def allocate(self, size: int) -> ctypes.c_uint64:
        address = ctypes.c_uint64()
        self("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address


def device(options: argparse.Namespace) -> str:
    """The device to compute on. A rehearsal also takes a context and a buffer, so that there is a job to suspend."""
    if not options.rehearse:
        return "cuda"
    cuda, size = Driver(), 8 << 20
    cuda("cuMemsetD8_v2", cuda.allocate(size), 7, ctypes.c_size_t(size))
    return "cpu"


def deterministic() -> None:
    """Makes PyTorch give the same bits in every run. Call it before CUDA is used."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch
    import torch.utils.deterministic

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)


def checksum(tensors: Iterable[Any]) -> int:
    """Sums each tensor's 64-bit words on its own device, and chains the sums."""
    import torch

    total = 0
    for tensor in tensors:
        data = tensor.detach().reshape(-1).view(torch.uint8)
        words = data[: data.numel() // 8 * 8].view(torch.int64)
        total = (total * 1_000_003 + int(words.sum().item())) % (1 << 61)
    return total


def timed(action: Callable[[], object]) -> Answer:
    """How long an action takes."""
    start = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - start}


def say(name: str, fields: Answer | None = None) -> None:
    """Writes an answer on a line of its own, whatever a library has left unfinished."""
    line = ("\n" + json.dumps({"answer": name, **(fields or {})}) + "\n").encode()
    while line:
        line = line[os.write(1, line) :]


def leave() -> NoReturn:
    """Ends the process. The frameworks' own teardown takes seconds, and measures nothing."""
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()
    sys.stderr.flush()
    os._exit(0)


def serve(build: Callable[[], Workload]) -> None:
    """Builds a workload and obeys stdin. An exception ends the process with its traceback."""
    sys.stdout = sys.stderr
    faulthandler.enable()
    workload = build()

    def work(rounds: str = "1") -> Answer:
        say("busy")
        start = time.perf_counter()
        result = [item for _ in range(int(rounds)) for item in workload.work()]
        return {"result": result, "seconds": time.perf_counter() - start}

    commands: dict[str, Callable[..., Answer | None]] = {
        "work": work,
        "first": lambda: {"result": workload.first()},
        "time": lambda: timed(workload.sprint),
        "digest": lambda: {"result": workload.digest()},
        **workload.commands(),
    }
    say("ready", {"pid": os.getpid(), "versions": workload.versions()})
    while (line := sys.stdin.readline()) and line.strip() != "quit":
        name, *words = line.split() or [""]
        if name in commands:
            say(name, commands[name](*words))
        else:
            say("error", {"message": f"unknown command '{name}'"})
    leave()
