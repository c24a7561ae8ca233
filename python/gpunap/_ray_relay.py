"""Carries lines between `gpunap coordinate` in this process's care and a `gpunap agent` on each Ray node.

Those two decide everything. A step of the coordinator goes to every agent, and every line of an agent comes back.
"""

import contextlib
import json
import queue
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import IO, Any, NamedTuple, cast

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import _command
from ._errors import Error, Timeout, check

# A relay leaves after this long without a line, or it would keep its node from being scaled down.
IDLE_SECONDS = 600
# It is not used again when it is this close to leaving.
MARGIN_SECONDS = 120
# Ray kills a worker's children, and an agent must outlive its relay to settle an open operation.
ORPHAN = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh"]


class Node(NamedTuple):
    """A node of the cluster. Several may have one address."""

    id: str
    address: str

    @property
    def name(self) -> str:
        return f"{self.address}/{self.id[:8]}"


class Streams:
    """An agent's input and output. The end of this process, however it comes, ends that input."""

    def __init__(self, node_name: str) -> None:
        words, pipe = [*ORPHAN, _command.find(), "agent", f"--node={node_name}"], subprocess.PIPE
        shell = subprocess.Popen(words, stdin=pipe, stdout=pipe, env=_command.environment(), start_new_session=True)
        shell.wait()
        self.input, self.output = cast(IO[bytes], shell.stdin), queue.SimpleQueue[bytes]()
        self.lock, self.written, self.early = threading.Lock(), 0, dict[int, bytes]()
        threading.Thread(target=self.read_all, args=[shell.stdout], daemon=True).start()

    def read_all(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.endswith(b"\n"):
                    self.output.put(line)
        self.output.put(b"")

    def write(self, number: int, line: bytes) -> bool:
        """Passes lines on in the order of their numbers, which Ray's threads do not keep. An empty one is the last.

        Returns whether more are to come.
        """
        with self.lock:
            self.early[number] = line
            while self.written in self.early:
                line = self.early.pop(self.written)
                self.written += 1
                with contextlib.suppress(BrokenPipeError):
                    if not line:
                        self.output.put(b"")
                        self.input.close()
                        break
                    self.input.write(line)
                    self.input.flush()
            return not self.input.closed


class Relay:
    """The actor that holds a node's agent, and the next one after a failure. Each has a number."""

    def __init__(self) -> None:
        self.agents, self.used = dict[int, Streams](), time.monotonic()
        threading.Thread(
            target=self.leave_when_idle, args=[ray.get_runtime_context().current_actor], daemon=True
        ).start()

    def leave_when_idle(self, myself: Any) -> None:
        while (left := self.used + IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        ray.kill(myself)

    def start(self, agent: int, node_name: str) -> None:
        self.agents[agent] = Streams(node_name)

    def write(self, agent: int, number: int, line: bytes) -> None:
        self.used = time.monotonic()
        if (streams := self.agents.get(agent)) and not streams.write(number, line):
            self.agents.pop(agent, None)

    def read(self, agent: int) -> bytes:
        """The agent's next line, or an empty one at its end."""
        return streams.output.get() if (streams := self.agents.get(agent)) else b""


_RelayActor: Any = ray.remote(num_cpus=0, max_concurrency=2, max_restarts=0)(Relay)


class Agent:
    """This side of a relay. One operation uses it at a time."""

    def __init__(self, node: Node) -> None:
        self.node, self.number, self.used = node, 0, time.monotonic()
        self.relay = _RelayActor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False)).remote()
        self.start()

    def start(self) -> None:
        self.number, self.sent, self.is_lost = self.number + 1, 0, False
        self.started: Future[None] = self.relay.start.remote(self.number, self.node.name).future()
        self.coming: Future[bytes] | None = None

    def await_start(self, deadline: float) -> Error | None:
        """Returns why it has not started."""
        if not wait([self.started], max(deadline - time.monotonic(), 0)).done:
            return Timeout("Ray has not started gpunap's agent in time; the node may be busy, or cut off")
        error = self.started.exception()
        return Error(f"cannot start gpunap's agent: {_cause(error)}") if error else None

    def send(self, line: bytes) -> None:
        # A failure shows in `receive`. Without a taker for it, Ray would print it.
        self.relay.write.remote(self.number, self.sent, line).future()
        self.sent, self.used = self.sent + 1, time.monotonic()

    def announce(self, news: "queue.SimpleQueue[Agent | None]") -> None:
        """Has this agent put into `news` once `receive` need not wait."""
        self.coming = self.coming or self.relay.read.remote(self.number).future()
        self.coming.add_done_callback(lambda _: news.put(self))

    def receive(self) -> bytes:
        """The next line for the coordinator: the agent's, or that it is lost."""
        coming = cast("Future[bytes]", self.coming)
        if not (error := coming.exception()) and (line := coming.result()):
            self.coming = None
            return line
        self.is_lost = True
        return _lost(self.node, _cause(error) if error else "its agent has ended")

    def replace(self) -> None:
        """The agent settles what it has open, and ends. A new one takes its place."""
        self.send(b"")
        self.start()

    def has_relay(self) -> bool:
        """Whether the next operation can count on the relay."""
        has_failed = any(it and it.done() and it.exception() for it in (self.started, self.coming))
        return not has_failed and time.monotonic() - self.used < IDLE_SECONDS - MARGIN_SECONDS

    def has_ended(self) -> bool:
        return self.coming is not None and self.coming.done() and not (self.coming.exception() or self.coming.result())


# The agents between operations, by Ray job and node. Starting one takes a Ray worker, and so longer than a turn may.
_idle: dict[tuple[str, Node], list[Agent]] = {}
_idle_lock = threading.Lock()


def coordinate(
    verb: str, nodes: dict[Node, dict[str, list[int]]], options: dict[str, Any], deadline: float
) -> dict[str, Any]:
    """Runs one operation on these pids, and returns its result. The agents have until `deadline` to start."""
    job = ray.get_runtime_context().get_job_id()
    plan = {"do": verb, "nodes": {node.name: pids for node, pids in nodes.items()}, "options": options}
    agents, sound = [_take(job, node) for node in nodes], set[str]()
    try:
        absent = {agent.node: error for agent in agents if (error := agent.await_start(deadline))}
        if absent and verb != "status":
            raise _refusal(absent)
        opening = b"".join([_line(plan), *(_lost(node, str(error)) for node, error in absent.items())])
        answer = _converse(opening, [agent for agent in agents if agent.node not in absent])
        at_fault = [*answer.get("error", {}).get("nodes", ()), *answer.get("result", {}).get("silent", ())]
        sound = {node.name for node in nodes} - set(at_fault)
    finally:
        for agent in agents:
            _put_back(job, agent, agent.node.name in sound)
    return dict(check(answer)["result"])


def _refusal(absent: dict[Node, Error]) -> Error:
    node, first = next(iter(absent.items()))
    refusal = type(first)(f"node {node.name}: {first}; nothing has changed")
    refusal.nodes = tuple(node.name for node in absent)
    return refusal


def _take(job: str, node: Node) -> Agent:
    with _idle_lock:
        waiting = _idle.get((job, node), [])
        while waiting:
            if (agent := waiting.pop()).has_relay():
                if agent.has_ended():
                    agent.replace()
                return agent
            ray.kill(agent.relay)
    return Agent(node)


def _put_back(job: str, agent: Agent, is_sound: bool) -> None:
    if not agent.has_relay():
        ray.kill(agent.relay)
        return
    # One that is still starting has heard nothing, and may be in time for the next operation.
    if not is_sound and agent.sent:
        agent.replace()
    with _idle_lock:
        _idle.setdefault((job, agent.node), []).append(agent)


def _converse(opening: bytes, agents: list[Agent]) -> dict[str, Any]:
    """Runs a coordinator, whose input begins with `opening`, and returns its last line."""
    pipe, news = subprocess.PIPE, queue.SimpleQueue[Agent | None]()
    coordinator = _command.spawn(["coordinate"], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    # Steps go out from another thread, where a KeyboardInterrupt cannot come between one node's commit and the next's.
    with contextlib.suppress(BrokenPipeError), coordinator, ThreadPoolExecutor(2) as threads:
        try:
            errors = threads.submit(cast(IO[bytes], coordinator.stderr).read)
            last = threads.submit(_pass_steps, cast(IO[bytes], coordinator.stdout), agents)
            last.add_done_callback(lambda _: news.put(None))
            _tell(coordinator, opening)
            for each in agents:
                each.announce(news)
            while agent := news.get():
                _tell(coordinator, agent.receive())
                if not agent.is_lost:
                    agent.announce(news)
        finally:
            coordinator.kill()
    if answer := last.result():
        return answer
    cause = errors.result().decode(errors="replace").strip() or f"status {coordinator.returncode}"
    raise Error(f"the coordinator has ended ({cause}); the nodes finish or go back by themselves, and `status` tells")


def _pass_steps(lines: IO[bytes], agents: list[Agent]) -> dict[str, Any] | None:
    for line in lines:
        if not line.endswith(b"\n"):
            break
        if "step" not in (message := json.loads(line)):
            return dict(message)
        _broadcast(agents, line)
    return None


def _broadcast(agents: list[Agent], line: bytes) -> None:
    for agent in agents:
        agent.send(line)


def _tell(coordinator: "subprocess.Popen[bytes]", line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        cast(IO[bytes], coordinator.stdin).write(line)
        cast(IO[bytes], coordinator.stdin).flush()


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _lost(node: Node, cause: str) -> bytes:
    return _line({"node": node.name, "lost": cause})


def _cause(error: BaseException) -> str:
    """Why a call to a relay has failed. Ray's own words speak of "the actor", which a user would take for theirs."""
    if isinstance(error, RayTaskError):
        return str(error).strip().rpartition("\n")[2]
    return f"the node has died or is cut off, or gpunap's relay there was ended ({type(error).__name__})"
