"""What the tests share. They run the command that GPUNAP_COMMAND names, on the simulated driver."""

import functools
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import gpunap
from gpunap import _command

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
PATIENCE = 60

needs_criu = unittest.skipUnless(
    os.geteuid() == 0 and shutil.which(os.environ.get("GPUNAP_CRIU", "criu")), "needs CRIU and root"
)


class Job:
    """A process that evaluates a line of Python for each line of input. `start` takes the options of `Popen`."""

    def __init__(self, start):
        pipe = subprocess.PIPE
        self.process = start(stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True)
        # Our own standard error may be a file, which a snapshot would count among those that the job writes.
        with self.process.stderr as errors:
            self.relay = subprocess.Popen(["cat"], stdin=errors, stdout=sys.stderr)
        self.pid = self.process.pid

    def send(self, line):
        self.process.stdin.write(line.encode() + b"\n")

    def receive(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the job is silent"
        return self.process.stdout.readline().decode().strip()

    def __call__(self, line):
        self.send(line)
        return self.receive()

    def end(self):
        self.process.stdin.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()
        self.process.stdout.close()
        self.relay.terminate()
        self.relay.wait()


class Case(unittest.TestCase):
    """A test with simulated devices, and so a keeper, of its own."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="gpunap-python-", ignore_cleanup_errors=True)
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.store = self.folder / "store"
        (self.folder / "devices").mkdir()
        settings = mock.patch.dict(
            os.environ,
            GPUNAP_SIM_DIR=str(self.folder / "devices"),
            GPUNAP_HOME=str(self.folder / "home"),
            GPUNAP_KEEPER_BUDGET="64M",
            PYTHONPATH=str(Path(gpunap.__file__).parent.parent),
        )
        settings.start()
        self.addCleanup(settings.stop)

    def command(self, *words):
        job = Job(functools.partial(subprocess.Popen, [_command.find(), *map(str, words)]))
        self.addCleanup(job.end)
        return job

    def launch(self, *options):
        """puppet.py under `gpunap run`."""
        return self.command("run", "--sim", *options, "--", sys.executable, HERE / "puppet.py")

    def start(self, *options):
        """A new job that has filled 8 MiB of GPU memory, `data`, with sevens."""
        job = self.launch(*options)
        self.assertEqual(job("fill(data := allocate(8 * MIB), 8 * MIB, 7)"), "None")
        return job
