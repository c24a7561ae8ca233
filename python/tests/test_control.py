"""Controlling other jobs."""

import math
import os
import re
import signal
import subprocess
import sys
from unittest import mock

from support import HERE, MIB, PATIENCE, Case, needs_criu

import gpunap
import gpunap.slurm
from gpunap import _command


class Control(Case):
    def test_a_cycle_keeps_the_data_and_is_accounted_for(self):
        job = self.start()
        out = gpunap.suspend(job.pid, check=True, timeout=30)
        self.assertEqual((out.pid, out.moved_bytes, out.simulated, out.gb_per_s), (job.pid, 8 * MIB, True, None))
        (process,) = gpunap.status(job.pid)
        self.assertEqual((process.state, process.checkpoints, process.blockers), ("suspended", 1, ()))
        self.assertIn(job.pid, [process.pid for process in gpunap.status()])
        self.assertEqual(gpunap.resume(job.pid, check=True, wait=math.inf).checked_bytes, 8 * MIB)
        self.assertEqual(job("values(data, 8 * MIB)"), "[7]")
        self.assertEqual(gpunap.suspend(job.pid).unchanged_bytes, 8 * MIB)
        gpunap.resume(job.pid, drop_cache=True)
        self.assertEqual(gpunap.suspend(job.pid, full=True, to=self.folder / "spill").moved_bytes, 8 * MIB)
        gpunap.resume(job.pid)

    def test_the_context_stays_if_asked(self):
        job = self.start()
        out = gpunap.suspend(job.pid, keep_context=True)
        self.assertEqual((out.context_stays, out.context_reason, out.moved_bytes), (True, None, 8 * MIB))
        gpunap.resume(job.pid)
        self.assertRaises(ValueError, gpunap.suspend, job.pid, keep_context=True, free_context=True)
        self.assertFalse(gpunap.suspend(job.pid, free_context=True).context_stays)
        gpunap.resume(job.pid)
        self.assertEqual(job("values(data, 8 * MIB)"), "[7]")

    def test_a_name_stands_for_the_pid(self):
        name = f"job-{os.getpid()}"
        job = self.start("--name", name)
        self.assertEqual(gpunap.suspend(name).pid, job.pid)
        self.assertEqual([(process.job, process.state) for process in gpunap.status(name)], [(name, "suspended")])
        gpunap.resume(name)
        self.assertRaisesRegex(gpunap.NoJob, "no job is named", gpunap.snapshot, name + "x", self.store)

    def test_a_switch_exchanges_two_jobs_or_leaves_both(self):
        one, other = self.start("--name", "one"), self.start()
        other("fill(data, 4 * MIB, 8)")
        self.assertRaises(gpunap.WrongState, gpunap.switch, "one", other.pid)
        gpunap.suspend(other.process)
        done = gpunap.switch("one", other.process, keep_context=True, timeout=30)
        self.assertEqual((done.out.pid, done.out.context_stays, done.incoming.pid), (one.pid, True, other.pid))
        self.assertEqual(other("values(data, 8 * MIB)"), "[7, 8]")
        gpunap.switch(other.pid, "one")
        self.assertEqual(one("values(data, 8 * MIB)"), "[7]")
        gpunap.resume(other.pid)

    def test_a_job_is_resumed_however_the_block_ends(self):
        job = self.start()
        with self.assertRaises(KeyError), gpunap.suspended(job.pid, check=True) as out:
            self.assertEqual((out.moved_bytes, gpunap.status(job.pid)[0].state), (8 * MIB, "suspended"))
            # One that cannot begin leaves the job to whoever has suspended it.
            with self.assertRaises(gpunap.WrongState), gpunap.suspended(job.pid):
                pass
            self.assertEqual(gpunap.status(job.pid)[0].state, "suspended")
            raise KeyError
        self.assertEqual(job("values(data, 8 * MIB)"), "[7]")

    def test_a_ctrl_c_during_the_suspend_or_the_resume_leaves_the_job_running(self):
        job, command = self.start(), self.folder / "interrupting"
        # A shell's background job starts with the signal ignored.
        script = "import gpunap, signal; signal.signal(2, signal.default_int_handler)\n"
        script += f"with gpunap.suspended({job.pid}): pass"
        for verb, body in [("suspend", "run(); interrupt()"), ("resume", "interrupt(); run()")]:
            # As a terminal does, it sends the signal to the caller and the command alike.
            command.write_text(
                f"#!{sys.executable}\nimport os, subprocess, sys, time\n"
                f"run = lambda: subprocess.run([{_command.find()!r}, *sys.argv[1:]])\n"
                "interrupt = lambda: (os.kill(0, 2), time.sleep(0.2))\n"
                f"if sys.argv[1] == {verb!r}: {body}\nelse: run()\n"
            )
            command.chmod(0o755)
            how = {"env": os.environ | {"GPUNAP_COMMAND": str(command)}, "start_new_session": True}
            caller = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, **how)
            self.assertEqual((caller.returncode, gpunap.status(job.pid)[0].state), (-signal.SIGINT, "running"), verb)
        self.assertEqual(gpunap.status(job.pid)[0].checkpoints, 2)

    def test_a_block_that_is_still_open_when_the_program_ends_resumes_its_job(self):
        job = self.start()
        block = f"gpunap.suspended({job.pid})"
        for script in [
            f"def steps():\n    with {block}: yield\nkept = steps(); next(kept)",
            f"kept = contextlib.ExitStack(); kept.enter_context({block})",
            f"with {block}: os.wait() if os.fork() else sys.exit()",
        ]:
            command = [sys.executable, "-Wignore", "-c", f"import contextlib, gpunap, os, sys\n{script}"]
            caller = subprocess.run(command, capture_output=True, timeout=PATIENCE)
            self.assertEqual((caller.returncode, caller.stderr, gpunap.status(job.pid)[0].state), (0, b"", "running"))
        self.assertEqual(gpunap.status(job.pid)[0].checkpoints, 3)

    def test_a_wait_that_is_no_duration_is_refused_before_the_suspend(self):
        job = self.start()
        for wait, error in (("1m", TypeError), (-1, ValueError), (math.nan, ValueError)):
            with self.assertRaisesRegex(error, "number of seconds"), gpunap.suspended(job.pid, wait=wait):
                pass
        self.assertEqual(gpunap.status(job.pid)[0].checkpoints, 0)
        self.assertRaisesRegex(TypeError, "outer, inner", gpunap.start_replica, self.folder, ports=["0:80"])

    def test_the_doctor_s_findings_are_no_exceptions(self):
        found = gpunap.doctor(self.start().pid)
        self.assertEqual((found.can_suspend, found.keeps_context, found.can_snapshot), (True, False, True))
        found = gpunap.doctor(os.getpid() + 2**22)
        self.assertFalse(found.can_suspend)
        self.assertTrue(any(it.verdict == "blocks" and "no process" in it.detail for it in found.checks), found)
        self.assertRaisesRegex(gpunap.NoJob, "no job is named", gpunap.doctor, "absent")

    def test_a_job_can_suspend_and_resume_itself(self):
        job = self.start()
        self.assertEqual(job("gpunap.suspend(os.getpid()).moved_bytes"), str(8 * MIB))
        self.assertEqual(job("[process.state for process in gpunap.status(os.getpid())]"), "['suspended']")
        self.assertEqual(job("gpunap.resume(os.getpid()) and values(data, 8 * MIB)"), "[7]")

    def test_failures_are_exceptions(self):
        job = self.start()
        self.assertRaisesRegex(gpunap.WrongState, "running already", gpunap.resume, job.pid)
        self.assertRaisesRegex(gpunap.NoJob, "no process", gpunap.suspend, 2**31 - 1)
        self.assertRaisesRegex(ValueError, "not a process id", gpunap.suspend, -1)
        self.assertRaisesRegex(ValueError, "not a process id", gpunap.status, 0)
        self.assertRaisesRegex(ValueError, "None", gpunap.slurm.status, None)
        self.assertRaisesRegex(ValueError, "not a duration", gpunap.suspend, job.pid, timeout=-1)
        self.assertRaisesRegex(gpunap.Unsupported, "snapshot_self", gpunap.snapshot, os.getpid(), self.store)
        with mock.patch.dict(os.environ, GPUNAP_COMMAND=str(self.folder / "absent")):
            self.assertRaisesRegex(gpunap.Error, "cannot run", gpunap.status)

    def test_every_kind_of_failure_has_its_exception(self):
        source = (HERE.parent.parent / "src/output.rs").read_text()
        kinds = set(re.findall(r"Kind::(\w+) => \d+", source))
        self.assertEqual({error.__name__ for error in gpunap.Error.__subclasses__()} | {"Failed"}, kinds)

    @needs_criu
    def test_a_snapshot_restores(self):
        job = self.start("--snapshots")
        job("scramble(allocate(2 * MIB), 2 * MIB)")
        first = gpunap.snapshot(job.pid, self.store)
        second = gpunap.snapshot(job.pid, self.store, stop=True, keep=1)
        self.assertEqual((first.snapshot, first.stopped, second.snapshot, second.stopped), (1, False, 2, True))
        self.assertEqual((first.reused_bytes, second.unchanged_bytes), (0, 10 * MIB))
        self.assertGreater(second.reused_bytes, 2 * MIB)
        job.end()
        restored = self.command("restore", self.store)
        self.assertEqual(restored("values(data, 8 * MIB), gpunap.status(os.getpid())[0].restores"), "([7], 1)")


class CommandLine(Case):
    def output(self, *words, **environment):
        done = subprocess.run([_command.find(), *words], capture_output=True, text=True, env=os.environ | environment)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_metrics_follow_the_job(self):
        job = self.start()
        gpunap.suspend(job.pid)
        metrics = self.output("status", str(job.pid), "--prometheus")
        gpunap.resume(job.pid)
        self.assertRegex(metrics, rf'\ngpunap_state{{pid="{job.pid}",name="\S+",state="suspended"}} 1\n')
        self.assertRegex(metrics, rf'\ngpunap_tracked_bytes{{pid="{job.pid}",name="\S+"}} {8 * MIB}\n')

    def test_every_command_has_an_example_and_a_place_in_the_reference(self):
        listing = self.output("--help").partition("Commands:")[2].partition("\n\n")[0]
        names = set(re.findall(r"^  (\S+)", listing, re.M)) - {"help"}
        self.assertIn("suspend", names)
        reference = (HERE.parent.parent / "docs/cli.md").read_text()
        for name in names:
            self.assertRegex(self.output(name, "--help"), rf"(?s)\nExamples?:\n.*gpunap {name}")
            self.assertIn(f"| `{name}", reference)

    def test_bash_completes_visible_commands_and_their_options(self):
        def offers(*words):
            script = f"""{self.output("completions", "bash")}
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _gpunap gpunap "${{@: -1}}" "${{@: -2:1}}"; echo "${{COMPREPLY[@]}}"
            """
            done = subprocess.run(["bash", "-s", "gpunap", *words], input=script, capture_output=True, text=True)
            return done.stdout.split()

        self.assertEqual(offers("su"), ["suspend"])
        self.assertEqual(offers("resume", "--dr"), ["--drop-cache"])
        self.assertEqual(offers("w"), [])

    def test_no_color_holds_on_a_terminal(self):
        def on_a_terminal(**settings):
            ours, theirs = os.openpty()
            environment = {"TERM": "xterm", **settings}
            subprocess.run([_command.find(), "suspend"], stdout=theirs, stderr=theirs, env=environment)
            shown = os.read(ours, 4096)
            os.close(ours), os.close(theirs)
            return shown

        self.assertIn(b"\x1b[", on_a_terminal())
        self.assertNotIn(b"\x1b", on_a_terminal(NO_COLOR="1"))
