"""overhead.py [--copies N] [--rounds N] SCRIPT [ARG...]: what running under gpunap costs a workload's throughput.

Two processes of the same program can differ by several percent, which hides a small cost. So this starts several of
each kind, has them take turns on the same cores, and compares the kinds by their processes' median times. It prints a
line for each kind. `gpunap` must be on PATH.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from typing import Any

KINDS = {
    "without gpunap": [],
    "--dirty=scan": ["gpunap", "run", "--keeper-budget=0", "--dirty=scan", "--"],
    "--dirty=verified": ["gpunap", "run", "--keeper-budget=0", "--dirty=verified", "--"],
}
# Enough for a workload's main thread, its autograd thread and gpunap's background thread.
CORES = 4


class Worker:
    """A process that speaks the protocol of steer.py."""

    def __init__(self, kind: str, command: list[str]) -> None:
        self.kind = kind
        self.seconds: list[float] = []
        self.process = subprocess.Popen(
            [*KINDS[kind], *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def expect(self, name: str) -> Any:
        for line in self.process.stdout or []:
            if line.startswith('{"answer"') and (answer := json.loads(line))["answer"] == name:
                return answer
        sys.exit(f"a workload ({self.kind}) has ended")

    def pin(self, cores: list[int]) -> None:
        for thread in os.listdir(f"/proc/{self.process.pid}/task"):
            os.sched_setaffinity(int(thread), cores)

    def sprint(self) -> float:
        print("time", file=self.process.stdin, flush=True)
        return float(self.expect("time")["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=2, help="processes of each kind")
    parser.add_argument("--rounds", type=int, default=12, help="turns of each process")
    parser.add_argument("workload", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    workers = [Worker(kind, [sys.executable, *options.workload]) for _ in range(options.copies) for kind in KINDS]
    for worker in workers:
        worker.expect("ready")
    for worker in workers:
        worker.sprint()
        worker.pin(sorted(os.sched_getaffinity(0))[-CORES:])
    order = random.Random(0)
    for _ in range(options.rounds):
        for worker in order.sample(workers, len(workers)):
            worker.seconds.append(worker.sprint())
    medians = {kind: [statistics.median(it.seconds) for it in workers if it.kind == kind] for kind in KINDS}
    base = statistics.mean(medians["without gpunap"])
    for kind, times in medians.items():
        each = ", ".join(f"{seconds * 1e3:.1f}" for seconds in times)
        print(f"{kind:18} {statistics.mean(times) / base - 1:+7.2%}   ms in each process: {each}")
    for worker in workers:
        worker.process.communicate("quit\n")


if __name__ == "__main__":
    main()
