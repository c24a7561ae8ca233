"""Measures what `gpunap.torch.skip_free_blocks` saves on the full trainer of train.py, and checks the losses.

Three copies of the trainer start side by side, which takes about 45 GiB of GPU memory. One is left alone. The others
are suspended and resumed between steps, one of them with its free blocks skipped. Needs the package gpunap.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable

import steer
import train

import gpunap
from gpunap import _command

TARGET = 0.4
CYCLES = 2


class Skipper(train.Transformer):
    """The trainer, with commands that enter and leave the helper."""

    def commands(self) -> dict[str, Callable[..., steer.Answer | None]]:
        from gpunap.torch import skip_free_blocks

        stack = contextlib.ExitStack()
        return {
            "skip": lambda: steer.timed(lambda: stack.enter_context(skip_free_blocks())),
            "unskip": lambda: steer.timed(stack.close),
        }


def build(options: argparse.Namespace) -> Skipper:
    steer.deterministic()
    trainer = Skipper(argparse.Namespace(kind="full", workers=0, rehearse=options.rehearse))
    trainer.sprint()
    return trainer


class Job:
    """A trainer's process."""

    def __init__(self, prefix: list[str], stack: contextlib.ExitStack) -> None:
        words = [*prefix, sys.executable, __file__, "--trainer", *sys.argv[1:]]
        self.process = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(self.process.kill)

    def send(self, command: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{command}\n".encode())
        self.process.stdin.flush()

    def expect(self, name: str) -> steer.Answer:
        for line in self.process.stdout or ():
            if line.startswith(b'{"answer"') and (answer := json.loads(line))["answer"] == name:
                return dict(answer)
        sys.exit(f"a trainer has ended before it answered '{name}'")

    def ask(self, command: str) -> steer.Answer:
        self.send(command)
        return self.expect(command)

    def cycle(self, label: str) -> int:
        out, back = gpunap.suspend(self.process.pid), gpunap.resume(self.process.pid)
        times = "" if out.simulated else f"; suspend {out.seconds:.2f} s, resume {back.seconds:.2f} s"
        print(f"{label:8} moved {out.moved_bytes / 2**30:5.2f} of {out.tracked_bytes / 2**30:5.2f} GiB{times}")
        return out.moved_bytes


def compare(options: argparse.Namespace, stack: contextlib.ExitStack) -> list[str]:
    """Returns what is wrong."""
    run = [_command.find(), "run", *["--sim"] * options.rehearse, "--"]
    jobs = [Job(prefix, stack) for prefix in (run * options.rehearse, run, run)]
    plain, skipping = jobs[1:]
    results: list[list[object]] = [[], [], []]

    def everybody(command: str) -> None:
        for job in jobs:
            job.send(command)
        for job, result in zip(jobs, results, strict=True):
            result.append(job.expect(command)["result"])

    savings = []
    for _ in range(CYCLES):
        everybody("work")
        without = plain.cycle("plain")
        seconds = skipping.ask("skip")["seconds"]
        moved = skipping.cycle("skipping")
        seconds += skipping.ask("unskip")["seconds"]
        savings.append(1 - moved / max(without, 1))
        if not options.rehearse:
            print(f"{savings[-1]:.1%} fewer bytes; entering and leaving the helper took {seconds * 1e3:.0f} ms")
    everybody("work")
    everybody("digest")
    same = results[0] == results[1] == results[2]
    steps = (CYCLES + 1) * Skipper.round_steps
    print(f"the {steps} losses and the weights {'are those of' if same else 'DIFFER from'} the undisturbed run")
    problems = [] if same else [f"undisturbed, plain and skipping gave {results}"]
    return problems + [f"less than {TARGET:.0%} was saved"] * (min(savings) < TARGET and not options.rehearse)


def main() -> None:
    parser = steer.parser(__doc__)
    parser.add_argument("--trainer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer:
        steer.serve(lambda: build(options))
    with contextlib.ExitStack() as stack:
        problems = compare(options, stack)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
