"""Skips its free blocks three times, each until a line of input, beside CUDA graphs and a thread that allocates."""

import threading
import time

import torch

import gpunap.torch

WORDS = 4 << 20
done, rounds, damage = threading.Event(), [], []


def churn():
    """Keeps a few blocks of changing sizes, on the same stream, and checks each before it lets go of it."""
    held = []
    while not done.is_set():
        rounds.append(value := len(rounds) + 1)
        held.append((value, torch.full(((1 + value % 7) * WORDS,), value, dtype=torch.int32, device="cuda")))
        if len(held) > 4:
            value, tensor = held.pop(0)
            if not bool((tensor == value).all()):
                damage.append(value)


ones = torch.ones(WORDS, device="cuda")
(ones + 1).sum().item()
writer, reader = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with torch.cuda.graph(writer):
    between = ones + 1
with torch.cuda.graph(reader, pool=writer.pool()):
    result = between + 1
# The block now counts as free, yet it carries a value from one graph to the other.
del between
writer.replay()
spare = [torch.ones(16 * WORDS, device="cuda") for _ in range(16)]
del spare

thread = threading.Thread(target=churn, daemon=True)
thread.start()
for _ in range(3):
    time.sleep(0.3)
    with gpunap.torch.skip_free_blocks() as skipped:
        print(skipped, flush=True)
        input()
assert thread.is_alive() and len(rounds) > 5
done.set()
thread.join()
reader.replay()
assert not damage, damage
assert bool((result == 3).all()), "the graph's pool was damaged"
print("ok", flush=True)
