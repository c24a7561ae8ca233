"""`gpunap.torch`, against a stand-in for PyTorch's allocator and, where there is a GPU, against the real one."""

import os
import sys
import unittest

from support import HERE, MIB, Case

import gpunap


class StandIn(Case):
    def setUp(self):
        super().setUp()
        self.job = self.launch()
        self.job("(torch := __import__('fake_torch')), __import__('gpunap.torch')")
        self.job("(live := torch.add(2 * MIB, 5, 'active_allocated')), (free := torch.add(4 * MIB, 6))")

    def enter(self):
        return int(self.job("(skipping := gpunap.torch.skip_free_blocks()).__enter__()")) // MIB

    def leave(self):
        self.assertEqual(self.job("skipping.__exit__(None, None, None)"), "False")

    def cycle(self):
        moved = gpunap.suspend(self.job.pid).moved_bytes
        gpunap.resume(self.job.pid)
        return moved // MIB

    def test_free_blocks_of_every_stream_are_not_moved(self):
        self.job("torch.add(8 * MIB, 7, stream=9)")
        before = self.job("torch.states()")
        self.assertEqual((self.enter(), self.cycle()), (12, 2))
        self.leave()
        self.assertEqual(self.job("values(live, 2 * MIB), values(free, 4 * MIB)"), "([5], [0])")
        self.assertEqual(self.job("torch.states()"), before)

    def test_nothing_stays_declared(self):
        self.assertEqual(self.enter(), 4)
        self.leave()
        self.assertEqual((self.cycle(), self.job("values(free, 4 * MIB)")), (6, "[6]"))

    def test_graph_pools_and_blocks_in_use_by_a_stream_are_kept(self):
        self.job("(kept := [torch.add(4 * MIB, 8, pool=(1, 0)), torch.add(4 * MIB, 9, 'active_pending_free')])")
        self.assertEqual((self.enter(), self.cycle()), (4, 10))
        self.assertEqual(self.job("[values(block, 4 * MIB) for block in kept]"), "[[8], [9]]")

    def test_a_block_that_another_thread_takes_first_is_kept(self):
        self.job("torch.interruptions.append(lambda: torch.caching_allocator_alloc(4 * MIB, 0, 0))")
        self.assertEqual(self.enter(), 0)
        self.cycle()
        self.assertEqual(self.job("values(free, 4 * MIB)"), "[6]")

    def test_a_block_whose_address_goes_to_a_graph_pool_is_kept(self):
        move = "(torch.segments[1].update(segment_pool_id=(1, 0)), torch.routing.insert(0, (1, 0)))"
        self.job(f"torch.interruptions.append(lambda: {move})")
        self.assertEqual(self.enter(), 0)
        self.cycle()
        self.assertEqual(self.job("values(free, 4 * MIB)"), "[6]")


@unittest.skipUnless(os.environ.get("GPUNAP_TEST_GPU") == "1", "needs a GPU, PyTorch and GPUNAP_TEST_GPU=1")
class OnAGpu(Case):
    def test_graphs_and_an_allocating_thread_keep_their_data(self):
        job = self.command("run", "--", sys.executable, HERE / "torch_job.py")
        for _ in range(3):
            skipped = int(job.receive())
            out = gpunap.suspend(job.pid)
            gpunap.resume(job.pid)
            job.send("")
            self.assertGreater(skipped, 1024 * MIB)
            self.assertLess(out.moved_bytes, out.tracked_bytes - 0.9 * skipped)
        self.assertEqual(job.receive(), "ok")
