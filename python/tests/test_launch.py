"""Starting jobs, and looking at their stores."""

import contextlib
import inspect
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import unittest
from pathlib import Path
from unittest import mock

from support import HERE, MIB, PATIENCE, Case, Job, needs_criu

import gpunap
from gpunap import _command

PUPPET = [sys.executable, HERE / "puppet.py"]
OLD_STORE = HERE.parent.parent / "tests/data/store-v1"


def call(port):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection, connection.makefile() as answer:
        return answer.read()


class Started(Case):
    def through(self, function, *arguments, **options):
        job = Job(lambda **popen: function(*arguments, **options, **popen))
        self.addCleanup(job.end)
        return job

    def filled(self, **options):
        job = self.through(gpunap.run, PUPPET, sim=True, **options)
        self.assertEqual(job("fill(data := allocate(8 * MIB), 8 * MIB, 7)"), "None")
        return job


class Run(Started):
    def test_the_job_has_its_name_and_options_at_once(self):
        job = self.through(gpunap.run, PUPPET, name="one", sim=True, dirty="scan", keeper=False, cwd=self.folder)
        with self.assertRaisesRegex(gpunap.WrongState, f"{job.pid} is named one"):
            gpunap.run(["true"], name="one", sim=True, stderr=subprocess.DEVNULL)
        self.assertEqual(job("os.getpid(), os.getcwd()"), str((job.pid, str(self.folder))))
        (process,) = gpunap.status(job.process)
        self.assertEqual((process.job, process.raw["dirty"]["mode"], process.raw["keeper"]), ("one", "scan", None))

    def test_the_job_gets_its_words_and_descriptors_and_nothing_else(self):
        script = 'printf "%s|" "$@" "$GIVEN" "$GPUNAP_REPORT_FD"; ls /proc/$$/fd; exit 4'
        with open(os.devnull) as given:
            how = {"env": os.environ | {"GIVEN": "a b"}, "pass_fds": [given.fileno()], "stdout": subprocess.PIPE}
            job = gpunap.run(["sh", "-c", script, "sh", "--to", "$x y", ""], sim=True, text=True, **how)
            words, _, descriptors = job.communicate(timeout=PATIENCE)[0].rpartition("|")
            self.assertEqual(set(map(int, descriptors.split())), {0, 1, 2, given.fileno()})
        self.assertEqual((words, job.returncode), ("--to|$x y||a b|", 4))
        self.assertRaisesRegex(gpunap.NoJob, "has ended", gpunap.suspend, job)

    def test_a_start_that_fails_is_an_exception(self):
        quiet = {"sim": True, "stderr": subprocess.DEVNULL}
        self.assertRaisesRegex(gpunap.Error, "cannot run .*absent", gpunap.run, [self.folder / "absent"], **quiet)
        self.assertRaisesRegex(ValueError, "required.*--to", gpunap.run, ["true"], every=5, **quiet)
        self.assertRaisesRegex(ValueError, "a name needs a letter", gpunap.run, ["true"], name="12", **quiet)
        self.assertRaisesRegex(ValueError, "required", gpunap.run, [], **quiet)
        self.assertRaisesRegex(TypeError, "list of words", gpunap.run, "python train.py")
        self.assertRaises(FileNotFoundError, gpunap.run, ["true"], cwd=self.folder / "absent")

    def test_the_package_runs_as_the_command(self):
        words = [sys.executable, "-m", "gpunap", "run", "--sim", "--", "grep", "SigIgn", "/proc/self/status"]
        self.assertEqual(subprocess.check_output(words), subprocess.check_output(words[-3:]))

    @needs_criu
    def test_a_supervised_job_is_saved_on_its_signal_and_continues(self):
        options = {
            "to": self.store,
            "on_signal": signal.SIGUSR1,
            "keep": 1,
            "file_budget": MIB,
            "leave": self.folder / "x",
        }
        job = self.filled(**options)
        with self.assertRaises(gpunap.Busy):
            gpunap.run(PUPPET, sim=True, timeout=0.1, stderr=subprocess.DEVNULL, **options)
        job.process.send_signal(signal.SIGUSR1)
        self.assertEqual(job.process.wait(PATIENCE), 75)
        again = self.through(gpunap.run, PUPPET, sim=True, **options)
        self.assertEqual([process.restores for process in gpunap.status(again.process)], [1])
        self.assertEqual(again("values(data, 8 * MIB)"), "[7]")


class Stores(Started):
    def test_an_address_reaches_the_command_as_it_is(self):
        address, command = "s3://bucket/a//b/", self.folder / "command"
        command.write_text('#!/bin/sh\nprintf "%s\\n" "$@" > "$0.words"\nexit 1\n')
        command.chmod(0o700)
        calls = [
            lambda: gpunap.run(["true"], to=address).wait(),
            lambda: gpunap.restore(address).wait(),
            lambda: gpunap.snapshot(2**31 - 1, address),
            *(lambda it=it: it(address) for it in (gpunap.inspect, gpunap.verify, gpunap.check_restore, gpunap.upload)),
            lambda: gpunap.start_replica(address),
        ]
        for call in calls:
            with mock.patch.dict(os.environ, GPUNAP_COMMAND=str(command)), contextlib.suppress(gpunap.Error):
                call()
            self.assertIn(
                address, [word.removeprefix("--to=") for word in Path(f"{command}.words").read_text().split()]
            )
            os.unlink(f"{command}.words")

    def test_damage_is_a_finding_and_a_missing_store_an_exception(self):
        shutil.copytree(OLD_STORE, self.store)
        listed = gpunap.inspect(self.store)
        self.assertEqual(([it.id for it in listed.snapshots], listed.finished), ([1, 2], True))
        self.assertEqual(gpunap.verify(self.store).whole, (1, 2))
        self.assertTrue(gpunap.verify(self.store))
        pack = self.store / "packs/2-0.pack"
        pack.write_bytes(bytes(byte ^ 1 for byte in pack.read_bytes()))
        found = gpunap.verify(self.store)
        self.assertEqual((bool(found), found.whole, {it.snapshot for it in found.damage}), (False, (1,), {2}))
        self.assertIn("2-0.pack", found.damage[0].file)
        for function in (gpunap.inspect, gpunap.verify):
            self.assertRaisesRegex(gpunap.Error, "absent", function, self.folder / "absent")

    @needs_criu
    def test_a_chosen_snapshot_is_checked_and_restored(self):
        job = self.filled(snapshots=True)
        gpunap.snapshot(job.process, self.store)
        job("fill(data, 8 * MIB, 8)")
        gpunap.snapshot(job.process, self.store, stop=True)
        job.end()
        listed = gpunap.inspect(self.store)
        self.assertEqual(listed.command, tuple(map(str, PUPPET)))
        self.assertEqual([(it.id, it.gpu_bytes) for it in listed.snapshots], [(1, 8 * MIB), (2, 8 * MIB)])
        check = gpunap.check_restore(self.store)
        self.assertEqual((check.chosen, check.error, [it.restorable for it in check.snapshots]), (2, None, [True] * 2))
        stranger = "GPU-00000000-0000-0000-0000-000000000001"
        check = gpunap.check_restore(self.store, device_map={stranger: stranger})
        self.assertFalse(check)
        self.assertIn("replaces none of the GPUs", check.snapshots[0].reason)
        with self.assertRaises(type(check.error)):
            gpunap.restore(self.store, device_map={stranger: stranger}, stderr=subprocess.DEVNULL)
        self.assertRaises(gpunap.Error, gpunap.check_restore, self.folder / "absent")

        restored = self.through(gpunap.restore, self.store, snapshot=1)
        with gpunap.suspended(restored.process) as out:
            self.assertEqual(out.tracked_bytes, 8 * MIB)
        self.assertEqual(restored("values(data, 8 * MIB), gpunap.replica()"), "([7], None)")
        restored.send("os._exit(3)")
        self.assertEqual(restored.process.wait(PATIENCE), 3)


class Replicas(Started):
    @needs_criu
    @unittest.skipUnless(os.access("/dev/net/tun", os.W_OK), "needs /dev/net/tun")
    def test_copies_answer_on_their_ports_and_know_that_they_are_copies(self):
        job = self.filled(snapshots=True)
        inner = int(job("answer_calls(lambda: (gpunap.replica(), values(data, 8 * MIB)))"))
        self.addCleanup(job.process.kill)
        self.assertEqual(call(inner), "(None, [7])")
        gpunap.snapshot(job.process, self.store)
        copies = []
        for port in [(0, inner), ("127.0.0.1", 0, inner)]:
            copies.append(gpunap.start_replica(self.store, ports=[port], name=f"copy-{len(copies)}", snapshot=1))
            self.addCleanup(shutil.rmtree, copies[-1].files, ignore_errors=True)
            self.addCleanup(os.kill, copies[-1].pid, signal.SIGKILL)
        self.assertNotEqual(copies[0].replica, copies[1].replica)
        for number, copy in enumerate(copies):
            self.assertEqual(call(copy.ports[0].outer), str((copy.replica, [7])))
            self.assertEqual([process.pid for process in gpunap.status(f"copy-{number}")], [copy.pid])
        self.assertRaises(ValueError, gpunap.start_replica, self.store, ports=[(70000, inner)])


class Coverage(Case):
    def test_every_option_of_the_command_has_a_parameter(self):
        functions = {
            "run": [gpunap.run],
            "restore": [gpunap.restore, gpunap.start_replica],
            **{name: [getattr(gpunap, name), getattr(gpunap.slurm, name)] for name in ("suspend", "resume", "status")},
            **{
                name: [getattr(gpunap, name)]
                for name in ("switch", "snapshot", "inspect", "verify", "doctor", "upload")
            },
        }
        # These are functions or modules of their own, or say how to print.
        others = {"help", "verbose", "json", "prometheus", "slurm", "replica", "detach"}
        for verb, chosen in functions.items():
            shown = subprocess.check_output([_command.find(), verb, "--help"], text=True)
            options = {name.replace("-", "_") for name in re.findall(r"^ +(?:-\w, )?--([\w-]+)", shown, re.M)}
            self.assertIn("help", options)
            parameters = {name for function in chosen for name in inspect.signature(function).parameters}
            parameters |= {{"keeper": "no_keeper", "ports": "port"}.get(name) for name in parameters}
            self.assertEqual(options - others - parameters - ({"check"} if verb == "restore" else set()), set(), verb)
