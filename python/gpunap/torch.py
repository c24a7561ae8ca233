"""Keeps what PyTorch's caching allocator holds in reserve out of a checkpoint."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import _library

__all__ = ["skip_free_blocks"]

# The allocator serves requests up to this size from its small pool, which holds little.
_SMALL = 1 << 20


class _Block(NamedTuple):
    address: int
    size: int
    device: int
    stream: int


@contextmanager
def skip_free_blocks() -> Iterator[int]:
    """Within the `with`, a checkpoint does not save the allocator's free blocks. Gives their size in bytes.

    The blocks are allocated for the duration, so nothing can come to use one while it is declared dead. Whatever is
    allocated meanwhile, by any thread, gets other memory, which may have to come from the GPU. The private pools of
    CUDA graphs and `MemPool`s are left alone, since a graph keeps using blocks that count as free.

    It does nothing without gpunap or CUDA, or with another allocator than PyTorch's native one.
    """
    if not (_library.is_present() and torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"):
        yield 0
        return
    owned: list[_Block] = []
    try:
        _take_free_blocks(owned)
        # Only what is owned stays as it is, so only a look after the taking can say which pool a block is in.
        ordinary = {block.address for block in _blocks("active_allocated")}
        dead = (block for block in owned if block.address in ordinary)
        yield sum(block.size for block in dead if _library.declare_dead(block.address, block.size))
    finally:
        if _library.withdraw_dead():
            for block in owned:
                torch.cuda.caching_allocator_delete(block.address)


def _blocks(state: str) -> list[_Block]:
    """The large blocks in a state, outside the private pools, by address."""
    segments: list[Any] = torch.cuda.memory_snapshot()
    return sorted(
        _Block(block["address"], block["size"], segment["device"], segment["stream"])
        for segment in segments
        if segment["segment_type"] == "large" and tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == state and block["size"] > _SMALL
    )


def _take_free_blocks(owned: list[_Block]) -> None:
    """Asks for each free block's size on its stream. The allocator picks the best fit, which is such a block."""
    free = _blocks("inactive")
    starts = [block.address for block in free]
    for wanted in sorted(free, key=lambda block: -block.size):
        try:
            address = torch.cuda.caching_allocator_alloc(wanted.size, wanted.device, wanted.stream)
        except torch.cuda.OutOfMemoryError:
            return
        around = free[bisect.bisect_right(starts, address) - 1]
        if around.address <= address and address + wanted.size <= around.address + around.size:
            owned.append(wanted._replace(address=address))
        else:
            # Another thread was faster, or this one allocates from a private pool. New memory is of no use.
            torch.cuda.caching_allocator_delete(address)
