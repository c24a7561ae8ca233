"""A job that saves itself."""

import os
import signal

from support import Case, needs_criu

SAVE = "(outcome := gpunap.snapshot_self()).restored, outcome.taken and outcome.taken.snapshot, values(data, 8 * MIB)"


class SnapshotSelf(Case):
    def test_without_a_supervisor_it_says_what_to_do(self):
        job = self.start()
        self.assertRegex(job(SAVE), "^Unsupported: .*gpunap run --to DIR")

    @needs_criu
    def test_it_returns_again_after_each_crash(self):
        job = self.start("--to", self.store, "--restart", 2)
        self.assertEqual(job(SAVE), "(False, 1, [7])")
        job("fill(data, 8 * MIB, 8)")
        self.assertEqual(job("os._exit(1)"), "(True, None, [7])")
        job("fill(data, 8 * MIB, 9)")
        self.assertEqual(job(SAVE), "(False, 2, [9])")
        self.assertEqual(job("os._exit(1)"), "(True, None, [9])")

    @needs_criu
    def test_it_works_again_in_a_new_pid_namespace_from_a_copy_of_the_folder(self):
        first = self.start("--to", self.store)
        self.assertEqual(first(SAVE), "(False, 1, [7])")
        # The original keeps its pids taken, and its supervisor has a doorbell for the same pid.
        copy = self.folder / "copy"
        self.assertEqual(os.spawnlp(os.P_WAIT, "cp", "cp", "-a", self.store, copy), 0)
        (copy / "job").unlink()
        second = self.launch("--to", copy)
        self.assertEqual(second.receive(), "(True, None, [7])")
        self.assertNotEqual(second("os.readlink('/proc/self/ns/pid')"), os.readlink("/proc/self/ns/pid"))
        self.assertEqual(second(SAVE), "(False, 2, [7])")
        self.assertEqual(os.listdir(self.store / "snapshots"), ["1"])

    @needs_criu
    def test_a_plain_restore_tells_it_too(self):
        job = self.start("--to", self.store)
        self.assertEqual(job(SAVE), "(False, 1, [7])")
        job.process.send_signal(signal.SIGTERM)
        job.end()
        self.assertEqual(self.command("restore", self.store).receive(), "(True, None, [7])")

    @needs_criu
    def test_a_child_process_can_ask(self):
        job = self.start("--to", self.store)
        program = "import gpunap; print(gpunap.snapshot_self().taken.snapshot)"
        self.assertEqual(job(f"os.popen(f'{{sys.executable}} -c \"{program}\"').read().strip()"), "1")

    @needs_criu
    def test_a_failure_is_an_exception_and_the_job_goes_on(self):
        job = self.start("--to", self.store)
        job("cuda.cuMemAllocManaged(ctypes.byref(managed := ctypes.c_uint64()), ctypes.c_size_t(MIB), 1)")
        self.assertRegex(job(SAVE), "^Unsupported: .*managed")
        job("cuda.cuMemFree_v2(managed)")
        self.assertEqual(job(SAVE), "(False, 1, [7])")
