"""The part of `torch.cuda` that `gpunap.torch` uses, over real driver memory.

PyTorch cannot run on the simulated driver. This allocator takes the best fit as PyTorch's does, but splits nothing.
"""

import sys

from puppet import allocate, fill

cuda = sys.modules["torch"] = sys.modules[__name__]
segments = []
# The pool that allocations come from, and what happens just after the next look at the allocator.
routing = [(0, 0)]
interruptions = []


class OutOfMemoryError(RuntimeError):
    pass


def add(size, value, state="inactive", pool=(0, 0), stream=0):
    address = allocate(size)
    fill(address, size, value)
    segments.append({"address": address, "size": size, "state": state, "segment_pool_id": pool, "stream": stream})
    return address


def states():
    return [segment["state"] for segment in segments]


def is_initialized():
    return True


def get_allocator_backend():
    return "native"


def memory_snapshot():
    seen = [{**segment, "device": 0, "segment_type": "large", "blocks": [dict(segment)]} for segment in segments]
    while interruptions:
        interruptions.pop()()
    return seen


def caching_allocator_alloc(size, device, stream):
    wanted = ("inactive", routing[0], stream)
    fits = [
        it for it in segments if (it["state"], it["segment_pool_id"], it["stream"]) == wanted and it["size"] >= size
    ]
    if not fits:
        return add(size, 1, "active_allocated", routing[0], stream)
    best = min(fits, key=lambda it: it["size"])
    best["state"] = "active_allocated"
    return best["address"]


def caching_allocator_delete(address):
    (segment,) = (it for it in segments if it["address"] == address and it["state"] == "active_allocated")
    segment["state"] = "inactive"
