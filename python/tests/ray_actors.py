"""The actors of ray_cases.py."""

import ctypes
import os
import time

import lockstep
import ray


@ray.remote(num_cpus=0, num_gpus=0.01)
class Rank(lockstep.Rank):
    def run(self, log):
        """Never returns, so the actor is busy whenever it is suspended or resumed."""
        with open(log, "w", buffering=1) as file:
            while True:
                # The others spend nearly all their time waiting for the first rank on the GPU.
                time.sleep(0.02 if self.index == 0 else 0)
                print(self.step(), file=file)

    def take_the_rest(self):
        while not self.cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(lockstep.SIZE)):
            pass

    def evaluate(self, text):
        return eval(text, {"os": os, "self": self, "gpunap": __import__("gpunap.ray")})


@ray.remote(num_cpus=0)
class Plain:
    """It does not use CUDA."""
