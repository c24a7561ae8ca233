"""Starting jobs, afresh or from a snapshot."""

import fcntl
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from . import _command
from ._command import Place, pairs, seconds, several, size
from ._errors import parse
from ._results import Port, Replica, build, build_each

Dirty = Literal["auto", "verified", "shadow", "scan"]


def run(
    command: Sequence[Place],
    *,
    name: str | None = None,
    sim: bool = False,
    keeper: bool = True,
    keeper_budget: int | str | None = None,
    dirty: Dirty | None = None,
    spill: Place | None = None,
    snapshots: bool = False,
    to: Place | None = None,
    every: float | None = None,
    keep: int | None = None,
    restart: int | None = None,
    on_signal: int | str | Iterable[int | str] = (),
    timeout: float | None = None,
    file_budget: int | str | None = None,
    leave: Place | Iterable[Place] = (),
    **popen: Any,
) -> "subprocess.Popen[Any]":
    """Starts a program under gpunap, and returns once it runs. It may not have begun to use CUDA by then.

    `command` is the program and its arguments. The options are those of `gpunap run`; with `to`, the job is supervised
    and continues from that store's snapshots. All others go to `subprocess.Popen`: `cwd`, `env`, `stdout` and so on.
    """
    if isinstance(command, str | bytes | os.PathLike):
        raise TypeError(f"the command is a list of words, as in [{command!r}]; no shell runs it")
    options = _command.flags(
        name=name,
        sim=sim,
        no_keeper=not keeper,
        keeper_budget=size(keeper_budget),
        dirty=dirty,
        spill=spill,
        snapshots=snapshots,
        to=to,
        every=seconds(every),
        keep=keep,
        restart=restart,
        on_signal=[int(signal) if isinstance(signal, int) else signal for signal in several(on_signal)],
        timeout=seconds(timeout),
        file_budget=size(file_budget),
        leave=several(leave),
    )
    return _start(["run", *options, "--", *map(_command.text, command)], popen)


def restore(
    store: Place,
    *,
    snapshot: int | None = None,
    device_map: Mapping[str, str] | None = None,
    keeper_budget: int | str | None = None,
    leave: Place | Iterable[Place] = (),
    **popen: Any,
) -> "subprocess.Popen[Any]":
    """Brings a job back from the newest snapshot that can be restored, or from `snapshot`, and returns once it runs.

    The result stands for the job: it passes signals on, and ends with the job's status. `device_map` says which GPU
    replaces which, by UUID. `leave` are files that are not rolled back. Other options go to `subprocess.Popen`.
    """
    options = _command.flags(
        snapshot=snapshot, device_map=pairs(device_map), keeper_budget=size(keeper_budget), leave=several(leave)
    )
    return _start(["restore", *options, "--", _command.text(store)], popen)


def start_replica(
    store: Place,
    *,
    ports: Iterable[tuple[int, int] | tuple[str, int, int]] = (),
    name: str | None = None,
    snapshot: int | None = None,
    device_map: Mapping[str, str] | None = None,
    keeper_budget: int | str | None = None,
    env: Mapping[str, str] | None = None,
) -> Replica:
    """Starts one more copy of a saved job beside any others, and returns once it is ready. It outlives this process.

    Each of `ports` is `(outer, inner)` or `(address, outer, inner)`, where the job listens on `inner`; an `outer` of 0
    picks a free port. The copy takes the GPUs that CUDA_VISIBLE_DEVICES shows in `env`, by default this process's.
    """
    answer = _command.run(
        "restore",
        store,
        env=env,
        replica=True,
        detach=True,
        port=[_command.port(port) for port in ports],
        name=name,
        snapshot=snapshot,
        device_map=pairs(device_map),
        keeper_budget=size(keeper_budget),
    )
    return build(Replica, answer, ports=build_each(Port, answer["ports"]))


def _start(words: list[str], popen: dict[str, Any]) -> "subprocess.Popen[Any]":
    """Spawns the command, and waits for its report. `src/start_report.rs` is the other side."""
    reading, writing = os.pipe()
    with open(reading, "rb") as report:
        # Where a standard stream is closed, the pipe has taken its number.
        with open(writing, "wb"), open(fcntl.fcntl(writing, fcntl.F_DUPFD_CLOEXEC, 3), "wb") as theirs:
            inherited = [*popen.pop("pass_fds", ()), theirs.fileno()]
            env = _command.environment(popen.pop("env", None)) | {"GPUNAP_REPORT_FD": str(theirs.fileno())}
            process = _command.spawn(words, env, pass_fds=inherited, **popen)
        try:
            if usage := parse(report.readline() or b"{}").get("usage"):
                raise _command.misuse(usage)
        except BaseException:
            # Leaving this closes its pipes and waits for it.
            with process:
                process.terminate()
            raise
    return process
