"""`gpunap.ray` on the cluster of scripts/test-ray, which runs these. Its nodes have the resources `a` and `b`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import lockstep
import ray
from ray_actors import Plain, Rank
from support import HERE

import gpunap
import gpunap.ray
from gpunap import _ray_relay

WORK = Path(os.environ["GPUNAP_TEST_RAY"])
ADDRESSES = {"a": "10.0.0.1", "b": "10.0.0.2"}
PHASES = ["begin", "pause", "check", "move", "commit", "finish"]
PATIENCE = 120
# No test waits for a lease that it has not shortened, so a slow machine has time.
CALM = {"lease": PATIENCE, "timeout": PATIENCE}
names, rings = {}, []


def connect():
    ray.init(namespace="tests", log_to_driver=False)


def setUpModule():
    connect()
    unittest.addModuleCleanup(ray.shutdown)
    wait_until(lambda: len(ray.nodes()) == 2, "both nodes")
    for node in ray.nodes():
        names["a" if "a" in node["Resources"] else "b"] = f"{node['NodeManagerAddress']}/{node['NodeID'][:8]}"
    for nodes, name in [("aba", "first"), ("ab", "second")]:
        rings.append(Ring(nodes, name))
        rings[-1].finish()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)


def on(node, kind=Rank, **options):
    return kind.options(**{"resources": {node: 1}, "runtime_env": gpunap.ray.runtime_env(sim=True), **options})


def state(actors):
    return gpunap.ray.status(actors, **CALM).state


def commands(*words):
    """The pids of the gpunap commands with these arguments, on both nodes."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "cmdline").read_text().split("\0")[1:-1] == list(words):
                found.append(int(folder.name))
    return found


def signal_all(pids, number):
    assert pids, "there is nothing to send the signal to"
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def agents_of(node):
    return commands("agent", f"--node={names[node]}")


@contextlib.contextmanager
def at(phase, accident):
    """Calls `accident(agents, line, broadcast)` in place of passing on the first step of this phase."""
    broadcast, calls = _ray_relay._broadcast, []

    def instead(agents, line):
        if json.loads(line)["step"] == phase and not calls:
            calls.append(line)
            accident(agents, line, broadcast)
        else:
            broadcast(agents, line)

    with mock.patch.object(_ray_relay, "_broadcast", instead):
        yield calls


def kill_agent(agents, line, broadcast):
    signal_all(agents_of("b"), signal.SIGKILL)
    wait_until(lambda: not agents_of("b"), "the agent's end")
    broadcast(agents, line)


def kill_coordinator(agents, line, broadcast):
    signal_all(commands("coordinate"), signal.SIGKILL)


class Ring:
    """Ranks that run in lock step until the cluster ends."""

    def __init__(self, nodes, name):
        self.folder = Path(tempfile.mkdtemp(dir=WORK))
        count = len(nodes)
        self.ranks = [on(node, name=f"{name}{at}").remote(at, count) for at, node in enumerate(nodes)]
        hosts = [ADDRESSES[node] for node in nodes]
        ports = ray.get([rank.listen.remote(host) for rank, host in zip(self.ranks, hosts, strict=True)])
        for index, rank in enumerate(self.ranks):
            rank.connect.remote(hosts[(index + 1) % count], ports[(index + 1) % count])
            (self.folder / f"steps-{index}").touch()
            rank.run.remote(self.folder / f"steps-{index}")

    def steps(self):
        return min(log.read_text().count("\n") for log in self.folder.iterdir())

    def check_runs(self):
        """It comes to a step that reads all of the memory, without anybody's help."""
        goal = self.steps() + lockstep.WHOLE + 2
        wait_until(lambda: self.steps() >= goal, "the ranks to run")

    def resume(self):
        gpunap.ray.resume(self.ranks, **CALM)
        return self

    def finish(self):
        """Sees it run, suspends it, and compares all its results with an undisturbed run's."""
        self.check_runs()
        gpunap.ray.suspend(self.ranks, **CALM)
        logs = [(self.folder / f"steps-{at}").read_text().split("\n")[:-1] for at in range(len(self.ranks))]
        right = lockstep.expected(len(logs), max(map(len, logs)))
        for index, log in enumerate(logs):
            assert log == [digests[index] for digests in right[: len(log)]], f"rank {index} has gone wrong"


class Case(unittest.TestCase):
    """It finds both rings suspended, and leaves them so."""

    def actor(self, *arguments, **options):
        actor = on(*arguments, **options).remote(*([] if Plain in arguments else [0, 1]))
        self.addCleanup(ray.kill, actor)
        return actor


class Turns(Case):
    def test_busy_ranks_are_suspended_resumed_and_switched_together(self):
        (one, other), both = rings, set(names.values())
        one.resume()
        out = gpunap.ray.suspend(one.ranks, check=True, **CALM)
        tracked = {name: (it.tracked_bytes, it.raw["keeper"]) for name, it in out.out.items()}
        self.assertEqual(tracked, {names["a"]: (2 * lockstep.SIZE, True), names["b"]: (lockstep.SIZE, True)})
        seen = gpunap.ray.status(one.ranks, **CALM)
        self.assertEqual((seen.state, [len(seen.nodes[names[node]]) for node in "ab"]), ("suspended", [2, 1]))
        self.assertRaises(gpunap.WrongState, gpunap.ray.suspend, one.ranks, **CALM)
        other.resume()

        for leaving, coming, keep in [(other, one, False), (one, other, True), (other, one, True)]:
            done = gpunap.ray.switch(leaving.ranks, coming.ranks, keep_context=keep, **CALM)
            self.assertEqual((set(done.incoming), {it.context_stays for it in done.out.values()}), (both, {keep}))
            self.assertEqual(state(leaving.ranks), "suspended")
            coming.check_runs()
        with gpunap.ray.suspended(iter(one.ranks), to=WORK / "spill", timeout=PATIENCE):
            self.assertEqual(set(gpunap.ray.resume(other.ranks, drop_cache=True, **CALM).incoming), both)
            with ThreadPoolExecutor(2) as threads:
                self.assertEqual(list(threads.map(state, [one.ranks, other.ranks])), ["suspended", "running"])
            other.finish()
        one.finish()

    def test_a_node_without_room_is_named_and_all_stay_suspended(self):
        ring, hog = rings[0], self.actor("b")
        ray.get(hog.take_the_rest.remote())
        with self.assertRaisesRegex(gpunap.NoGpuMemory, names["b"]) as caught:
            gpunap.ray.resume(ring.ranks, **CALM)
        self.assertEqual((caught.exception.nodes, state(ring.ranks)), ((names["b"],), "suspended"))
        done = gpunap.ray.switch(hog, ring.ranks, **CALM)
        self.assertEqual((list(done.out), len(done.incoming)), ([names["b"]], 2))
        ring.finish()

    def test_an_actor_controls_others_and_itself_on_the_gpu_that_ray_has_chosen(self):
        base = gpunap.ray.runtime_env({"env_vars": {"OWN": "value"}}, sim=True)
        pair = [self.actor("b", num_gpus=0.6, runtime_env=gpunap.ray.runtime_env(base, sim=True)) for _ in range(2)]
        seen = ray.get([it.evaluate.remote("os.environ['CUDA_VISIBLE_DEVICES'], os.environ['OWN']") for it in pair])
        self.assertEqual(sorted(seen), [("0", "value"), ("1", "value")])
        out = gpunap.ray.suspend([*pair, pair[0], self.actor("a", Plain)], **CALM).out[names["b"]]
        self.assertEqual((out.tracked_bytes, out.raw["keeper"]), (2 * lockstep.SIZE, True))
        myself = f"gpunap.ray.resume(gpunap.ray.ray.get_runtime_context().current_actor, **{CALM}).incoming"
        self.assertEqual(list(ray.get(pair[0].evaluate.remote(myself))), [names["b"]])
        self.assertEqual([state(it) for it in pair], ["running", "suspended"])

    def test_bad_input_is_refused_and_harms_nobody(self):
        good, suspend = self.actor("a"), gpunap.ray.suspend
        self.assertRaisesRegex(ValueError, "no actors", suspend, [])
        self.assertRaisesRegex(TypeError, "not the handle", suspend, [good, os.getpid()])
        self.assertRaisesRegex(ValueError, "both sides", gpunap.ray.switch, good, [good])
        self.assertRaisesRegex(ValueError, "rule each other out", suspend, good, keep_context=True, free_context=True)
        self.assertRaisesRegex(ValueError, "not a duration", suspend, good, timeout=float("nan"))
        self.assertRaisesRegex(ValueError, "lease", suspend, good, lease=0)
        self.assertRaisesRegex(ValueError, "not a size", gpunap.ray.runtime_env, keeper_budget="much")
        homeless, plain = self.actor("nowhere", Plain), self.actor("b", Plain)
        self.assertRaisesRegex(gpunap.Timeout, "Plain.* has not started", suspend, homeless, timeout=0.1)
        self.assertRaisesRegex(gpunap.NoJob, "CUDA.*runtime_env", suspend, plain, **CALM)
        driver = subprocess.check_output([os.environ["GPUNAP_COMMAND"], "lib-path", "--sim"], text=True)
        bare = self.actor("b", runtime_env={"env_vars": {"LD_LIBRARY_PATH": os.path.dirname(driver)}})
        self.assertRaisesRegex(gpunap.NoJob, f"{names['b']}.*runtime_env", suspend, [good, bare], **CALM)
        ray.kill(homeless)
        self.assertRaisesRegex(gpunap.NoJob, "Plain.* has died", suspend, [good, homeless], **CALM)
        self.assertEqual(state(good), "running")

    def test_the_survivors_of_a_block_are_resumed(self):
        group = [self.actor(node) for node in "abb"]
        both_dead = "Rank.*Rank.* have died; the others run again"
        with self.assertRaisesRegex(gpunap.NoJob, both_dead), gpunap.ray.suspended(group, timeout=PATIENCE):
            ray.kill(group[0]), ray.kill(group[2])
        self.assertEqual(state(group[1]), "running")
        self.assertRaisesRegex(gpunap.NoJob, "Rank.*Rank.* have died", state, group)

    def test_a_node_whose_agent_is_late_is_named_and_serves_the_next_operation(self):
        group, await_start = [self.actor(node) for node in "ab"], _ray_relay.Agent.await_start

        def late_on_b(agent, deadline):
            return gpunap.Timeout("late") if agent.node.name == names["b"] else await_start(agent, deadline)

        with mock.patch.object(_ray_relay, "_idle", {}):
            with mock.patch.object(_ray_relay.Agent, "await_start", late_on_b):
                seen = gpunap.ray.status(group, **CALM)
                with self.assertRaisesRegex(gpunap.Timeout, "late; nothing has changed") as caught:
                    gpunap.ray.suspend(group, **CALM)
            self.assertEqual(set(gpunap.ray.suspend(group, **CALM).out), set(names.values()))
        self.assertEqual((seen.state, list(seen.nodes), list(seen.silent)), ("unknown", [names["a"]], [names["b"]]))
        self.assertEqual(caught.exception.nodes, (names["b"],))

    def test_the_benchmark_checks_its_results(self):
        script = HERE.parent.parent / "bench/workloads/ray_turns.py"
        words = [sys.executable, script, "--sim", "--address=auto", "--turns=2", "--share=0.02"]
        report = json.loads(subprocess.check_output(words, timeout=5 * PATIENCE).splitlines()[-1])
        self.assertEqual((report["right"], report["turns"], report["simulated"]), (True, 2, True))


class Failures(Case):
    def attempt(self, phase, accident, operation, *groups, **options):
        """The exception that an operation raises, if any."""
        failure = None
        with at(phase, accident) as calls:
            try:
                operation(*(ring.ranks for ring in groups), **CALM | options)
            except gpunap.Error as error:
                failure = error
        self.assertTrue(calls, f"there was no {phase}: {failure}")
        return failure

    def settles(self, ring, wanted):
        if wanted == "running":
            ring.check_runs()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: state(ring.ranks) == wanted, "the ranks to settle")
        seen = gpunap.ray.status(ring.ranks, **CALM)
        self.assertEqual(seen.state, wanted, seen)

    def in_each_phase(self, accident, judge):
        """The accident comes in a suspend, a resume and a switch. Only after the commit does one take effect."""
        suspended, running = rings[0], rings[1].resume()
        for phase in PHASES:
            is_done = phase == "finish"
            with self.subTest(operation="switch", phase=phase):
                judge(self.attempt(phase, accident, gpunap.ray.switch, running, suspended), is_done)
                suspended, running = (running, suspended) if is_done else (suspended, running)
                self.settles(running, "running"), self.settles(suspended, "suspended")
            with self.subTest(operation="suspend", phase=phase):
                judge(self.attempt(phase, accident, gpunap.ray.suspend, running), is_done)
                self.settles(running, "suspended" if is_done else "running")
            if phase != "pause":
                with self.subTest(operation="resume", phase=phase):
                    if not is_done:
                        gpunap.ray.suspend(running.ranks, **CALM)
                    judge(self.attempt(phase, accident, gpunap.ray.resume, running), is_done)
                    self.settles(running, "running" if is_done else "suspended")
                    if not is_done:
                        running.resume()
        running.finish(), suspended.resume().finish()

    def test_a_node_fails_in_each_phase(self):
        def judge(error, is_done):
            if error or not is_done:
                self.assertEqual(error.nodes, (names["b"],))
                self.assertIn(names["b"], str(error))

        self.in_each_phase(kill_agent, judge)

    def test_the_coordinator_is_killed_in_each_phase(self):
        self.in_each_phase(kill_coordinator, lambda error, _: self.assertIn("coordinator has ended", str(error)))

    def test_the_caller_is_killed_with_all_its_relays(self):
        ring = rings[1].resume()
        for phase, wanted in [("commit", "running"), ("finish", "suspended")]:
            caller = subprocess.run([sys.executable, __file__, phase], timeout=2 * PATIENCE)
            self.assertEqual(caller.returncode, -signal.SIGKILL)
            self.settles(ring, wanted)
        ring.resume().finish()

    def test_an_interrupt_a_silent_node_and_a_lost_relay_leave_the_job_running(self):
        ring, stopped = rings[1].resume(), []

        def stop_agent(agents, line, broadcast):
            stopped.extend(agents_of("b"))
            signal_all(stopped, signal.SIGSTOP)
            broadcast(agents, line)

        def kill_relay(agents, line, broadcast):
            (relay,) = (agent.relay for agent in agents if agent.node.name == names["b"])
            ray.kill(relay)
            wait_until(lambda: ray._private.state.actors(relay._actor_id.hex())["State"] == "DEAD", "its end")
            broadcast(agents, line)

        def interrupt(*_):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        # A shell's background job starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.assertRaises(KeyboardInterrupt, self.attempt, "commit", interrupt, gpunap.ray.suspend, ring)
        self.settles(ring, "running")
        self.assertEqual(self.attempt("commit", kill_relay, gpunap.ray.suspend, ring).nodes, (names["b"],))
        self.settles(ring, "running")
        self.assertIn(names["b"], self.attempt("pause", stop_agent, gpunap.ray.suspend, ring, lease=5).nodes)
        self.settles(ring, "running")
        signal_all(stopped, signal.SIGKILL)
        ring.finish()


class WithoutNodeB(Case):
    """It comes last, since the node stays dead."""

    def test_a_node_that_dies_in_a_suspend_is_named_and_the_other_runs_on(self):
        def kill_node(agents, line, broadcast):
            # Agents are orphans, and so children of its first process, whose end is that of all others.
            agent = agents_of("b")[0]
            first = re.search(r"PPid:\s+(\d+)", Path(f"/proc/{agent}/status").read_text())[1]
            signal_all([int(first)], signal.SIGKILL)
            wait_until(lambda: not agents_of("b"), "the node's end")
            broadcast(agents, line)

        group = [self.actor(node) for node in "ab"]
        with at("commit", kill_node), self.assertRaisesRegex(gpunap.Error, "has died|silent|lease") as caught:
            gpunap.ray.suspend(group, timeout=PATIENCE, lease=10)
        self.assertEqual((caught.exception.nodes, state(group[0])), ((names["b"],), "running"))


if __name__ == "__main__":
    connect()
    with at(sys.argv[1], lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        gpunap.ray.suspend([ray.get_actor(f"second{index}") for index in range(2)], **CALM)
