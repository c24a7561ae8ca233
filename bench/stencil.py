"""Heat diffusion by a seven-point stencil, on two grids of 800^3 doubles: 7.6 GiB, nearly all changed by each round.

A result is a checksum of the grid.
"""

import argparse
from typing import Any

import steer


class Diffusion(steer.Workload):
    """Jacobi sweeps from one grid into the other, with fixed boundaries."""

    def __init__(self, options: argparse.Namespace) -> None:
        steer.deterministic()
        import torch

        side = 48 if options.rehearse else 800
        self.grid = torch.rand((side,) * 3, dtype=torch.float64, device=steer.device(options))
        self.next = self.grid.clone()
        self.sprint()

    def sweep(self, count: int) -> list[Any]:
        inner = (slice(1, -1),) * 3
        for _ in range(count):
            out = self.next[inner].copy_(self.grid[inner])
            for axis in range(3):
                for side in (slice(None, -2), slice(2, None)):
                    out.add_(self.grid[(*inner[:axis], side, *inner[axis + 1 :])])
            out.div_(7)
            self.grid, self.next = self.next, self.grid
            # Reading a value waits for the sweep, as a solver's test of convergence does.
            self.grid[1, 1, 1].item()
        return [self.digest()]

    def work(self) -> list[Any]:
        return self.sweep(24)

    def first(self) -> list[Any]:
        return self.sweep(1)

    def sprint(self) -> None:
        self.sweep(6)

    def digest(self) -> int:
        return steer.checksum([self.grid])


if __name__ == "__main__":
    arguments = steer.parser(__doc__).parse_args()
    steer.serve(lambda: Diffusion(arguments))
