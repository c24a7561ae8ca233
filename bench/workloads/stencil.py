"""Heat diffusion by a seven-point stencil, on two cubes of 800^3 doubles: 7.6 GiB, nearly all changed by each round.

It runs the kernels of stencil.cu through the driver API, and needs no framework. A result is a checksum of the cube.
"""

import argparse
import ctypes
import math
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import steer

BLOCK = (32, 4, 4)


class Diffusion(steer.Workload):
    """Jacobi sweeps from one cube into the other, with fixed faces."""

    def __init__(self, options: argparse.Namespace) -> None:
        # The small cube is just over 1 MiB, below which gpunap would leave it to the driver.
        self.side, self.round_sweeps, self.blocks = (52, 2, 2) if options.rehearse else (800, 200, 4096)
        self.cells = c_uint64(self.side**3)
        self.cuda = steer.Driver()
        self.module = c_void_p()
        self.cuda("cuModuleLoadData", byref(self.module), Path(__file__).with_suffix(".ptx").read_bytes())
        self.kernels = {name: self.kernel(name) for name in ("seed", "sweep", "checksum")}
        self.cube, self.next = (self.cuda.allocate(8 * self.cells.value) for _ in range(2))
        self.sum = self.cuda.allocate(8)
        for cube in (self.cube, self.next):
            self.launch("seed", (self.blocks, 1, 1), (256, 1, 1), cube, self.cells)
        self.cuda("cuCtxSynchronize")

    def kernel(self, name: str) -> c_void_p:
        function = c_void_p()
        self.cuda("cuModuleGetFunction", byref(function), self.module, f"stencil_{name}".encode())
        return function

    def launch(self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *args: Any) -> None:
        params = (c_void_p * len(args))(*map(ctypes.addressof, args))
        self.cuda("cuLaunchKernel", self.kernels[name], *grid, *block, 0, None, params, None)

    def sweep(self, count: int) -> None:
        grid = tuple(math.ceil((self.side - 2) / threads) for threads in BLOCK)
        for _ in range(count):
            self.launch("sweep", grid, BLOCK, self.next, self.cube, c_int(self.side))
            self.cube, self.next = self.next, self.cube
            # A solver waits here too, to exchange its halo or to test for convergence.
            self.cuda("cuCtxSynchronize")

    def work(self) -> list[Any]:
        self.sweep(self.round_sweeps)
        return [self.digest()]

    def first(self) -> list[Any]:
        self.sweep(1)
        return [self.digest()]

    def sprint(self) -> None:
        self.sweep(math.ceil(self.round_sweeps / 8))

    def digest(self) -> int:
        self.cuda("cuMemsetD8_v2", self.sum, 0, c_size_t(8))
        self.launch("checksum", (self.blocks, 1, 1), (256, 1, 1), self.sum, self.cube, self.cells)
        total = c_uint64()
        self.cuda("cuMemcpyDtoH_v2", byref(total), self.sum, c_size_t(8))
        return total.value


if __name__ == "__main__":
    arguments = steer.parser(__doc__).parse_args()
    steer.serve(lambda: Diffusion(arguments))
