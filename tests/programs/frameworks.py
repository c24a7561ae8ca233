"""frameworks.py NAME: works with one framework until a line arrives on stdin, and checks every step's result exactly.

Each framework is a generator that yields, after each step, the distinct values of a buffer that counts the steps.
"""

import itertools
import select
import sys

SIZE = 8 << 20


def extremes(array):
    return {int(array.min()), int(array.max())}


def use_jax():
    import jax

    assert jax.default_backend() == "gpu"
    step, counts = jax.jit(lambda counts: counts + 1), jax.numpy.zeros(SIZE, "int32")
    while True:
        counts = step(counts)
        yield extremes(counts)


def use_cupy():
    import cupy

    counts = cupy.zeros(SIZE, "int32")
    while True:
        counts = counts + 1
        yield extremes(counts)


def use_triton():
    global tl
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(counts):
        places = counts + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) + 1)

    counts = torch.zeros(SIZE, dtype=torch.int32, device="cuda")
    while True:
        add_one[(SIZE // 1024,)](counts)
        yield extremes(counts)


def use_profiler():
    import torch
    from torch.profiler import ProfilerActivity, profile

    counts = torch.zeros(SIZE, dtype=torch.int32, device="cuda")
    while True:
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(4):
                counts += 1
                yield extremes(counts)
        assert any("elementwise" in event.name for event in trace.events()), "the profiler saw no kernel"


def use_traces():
    import torch
    from torch.profiler import ProfilerActivity, profile

    counts = torch.zeros(SIZE, dtype=torch.int32, device="cuda")
    for step in itertools.count():
        # One trace before the cycle, and some after it.
        if step == 0 or select.select([sys.stdin], [], [], 0)[0]:
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                counts += 1
                torch.cuda.synchronize()
            assert any("elementwise" in event.name for event in trace.events()), "the profiler saw no kernel"
        else:
            counts += 1
        yield extremes(counts)


def use_graphs():
    import torch

    counts, graph = torch.zeros(SIZE, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    counts.copy_(counts + 0)
    with torch.cuda.graph(graph):
        counts.copy_(counts + 1)
    while True:
        graph.replay()
        yield extremes(counts)


def add_to_shared(pipe):
    import torch

    for message in iter(pipe.recv, "end"):
        if message is not None:
            counts = message
        counts += 1
        torch.cuda.synchronize()
        pipe.send(None)


def use_multiprocessing():
    import torch

    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    context.Process(target=add_to_shared, args=(other_end,), daemon=True).start()
    other_end.close()
    counts = torch.zeros(SIZE, dtype=torch.int32, device="cuda")
    for step in itertools.count():
        # The child goes on with the tensor that it has, and now and then gets a new one.
        if is_new := step % 8 == 0:
            counts = counts.clone()
        torch.cuda.synchronize()
        pipe.send(counts if is_new else None)
        pipe.recv()
        yield extremes(counts)


def main():
    steps = enumerate(globals()[f"use_{sys.argv[1]}"](), 1)

    def work(count):
        for step, found in itertools.islice(steps, count):
            assert found == {step}, f"step {step} has {found}"

    work(2)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        work(1)
    work(10)
    print("ok", flush=True)


if __name__ == "__main__":
    main()
