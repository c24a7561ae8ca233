"""Two Ray actors that each need most of a GPU take turns, by `gpunap.ray.switch` and by `gpunap switch`.

In its turn, an actor checks that its memory is as it left it, and changes a part. The two ways of switching alternate
on the same actors, and each is timed from the caller's side. The last line is the result, as JSON. It needs Ray and
the gpunap package, and host memory for both actors' data.
"""

import argparse
import ctypes
import json
import statistics
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import ray
import steer

import gpunap.ray

PTX = Path(__file__).with_name("stencil.ptx").read_bytes()
PARTS = 10


class Tenant:
    """Holds a share of the GPU's memory, filled with random doubles."""

    def __init__(self, index: int, share: float, blocks: int) -> None:
        self.cuda, self.module, self.blocks, self.turns = steer.Driver(), c_void_p(), blocks, index * 1000
        free, total = c_size_t(), c_size_t()
        self.cuda("cuMemGetInfo_v2", byref(free), byref(total))
        self.cells = int(total.value * share) // 8
        self.cuda("cuModuleLoadData", byref(self.module), PTX)
        self.data, self.sum = self.cuda.allocate(8 * self.cells), self.cuda.allocate(8)
        # The two start at different cells of one sequence, so they have no chunk in common.
        self.launch("seed", self.data, c_uint64(self.cells))
        self.launch("seed", c_uint64(self.data.value + 8 * index), c_uint64(index * (self.cells - 1)))
        self.left = self.checksum()

    def launch(self, name: str, *args: Any) -> None:
        function, params = c_void_p(), (c_void_p * len(args))(*map(ctypes.addressof, args))
        self.cuda("cuModuleGetFunction", byref(function), self.module, f"stencil_{name}".encode())
        self.cuda("cuLaunchKernel", function, self.blocks, 1, 1, 256, 1, 1, 0, None, params, None)

    def checksum(self) -> int:
        self.cuda("cuMemsetD8_v2", self.sum, 0, c_size_t(8))
        self.launch("checksum", self.sum, self.data, c_uint64(self.cells))
        total = c_uint64()
        self.cuda("cuMemcpyDtoH_v2", byref(total), self.sum, c_size_t(8))
        return total.value

    def take_turn(self) -> bool:
        """Whether its memory was as it had left it, and is different now."""
        found, self.turns = self.checksum(), self.turns + 1
        part = self.cells // PARTS
        start = self.turns % PARTS * part + self.turns
        self.launch("seed", c_uint64(self.data.value + 8 * start), c_uint64(part - self.turns))
        expected, self.left = self.left, self.checksum()
        return found == expected != self.left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=10, choices=range(2, 101, 2), metavar="N", help="in each way")
    parser.add_argument("--share", type=float, default=0.52, help="of the GPU's memory, for each actor")
    parser.add_argument("--keep-context", action="store_true")
    parser.add_argument("--sim", action="store_true", help="rehearse on the simulated driver, which gives no times")
    parser.add_argument("--address", default="local", help="of a Ray cluster whose node this is (default: start one)")
    options = parser.parse_args()
    own = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}
    ray.init(options.address, **(own if options.address == "local" else {}))
    ray.cloudpickle.register_pickle_by_value(steer)
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    how = {"num_cpus": 0, "num_gpus": 0.25, "scheduling_strategy": here}
    kind = ray.remote(**how, runtime_env=gpunap.ray.runtime_env(sim=options.sim))(Tenant)
    keep, blocks = options.keep_context, 1 if options.sim else 4096

    actors = [kind.remote(0, options.share, blocks)]
    gpunap.ray.suspend(actors[0], keep_context=keep, timeout=300)
    actors.append(kind.remote(1, options.share, blocks))
    seen = [gpunap.ray.status(actor, timeout=300) for actor in actors]
    first, second = (process for each in seen for processes in each.nodes.values() for process in processes)
    if first.raw["gpus"] != second.raw["gpus"]:
        sys.exit("Ray has put the actors on different GPUs")
    pids = [first.pid, second.pid]
    ways = {
        "ray": lambda out: gpunap.ray.switch(actors[out], actors[1 - out], keep_context=keep),
        "command": lambda out: gpunap.switch(pids[out], pids[1 - out], keep_context=keep),
    }
    # The first two turns fill the host copies, and are not counted.
    order = ["ray"] + ["ray", "command"] * (options.turns // 2)
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    right = True
    for way in order:
        for out in (1, 0):
            started = time.perf_counter()
            ways[way](out)
            seconds[way].append(time.perf_counter() - started)
            right &= ray.get(actors[1 - out].take_turn.remote())
    del seconds["ray"][:2]

    report = {"right": right, "turns": options.turns, "simulated": options.sim, "bytes_each": second.tracked_bytes}
    medians = {way: statistics.median(times) for way, times in seconds.items()}
    times = {"seconds": seconds, "median_seconds": medians, "ray_adds_seconds": medians["ray"] - medians["command"]}
    print(json.dumps(report | ({} if options.sim else times)))
    sys.exit(not right)


if __name__ == "__main__":
    main()
