"""Checkpoint and restore for unmodified CUDA programs.

A job is a process that was started with `gpunap run`, and all below it. `suspend`, `resume`, `snapshot` and `status`
run the `gpunap` command on one, given its pid or its name; `snapshot_self` is for the job itself. `gpunap.torch` makes
PyTorch's checkpoints smaller.
"""

import os

from . import _command, _mailbox
from ._errors import Busy, Damaged, Error, NoGpuMemory, NoHostMemory, NoJob, Timeout, Unsupported, WrongState
from ._results import Outcome, Process, Snapshot, Transfer, build

__all__ = [
    "Busy",
    "Damaged",
    "Error",
    "NoGpuMemory",
    "NoHostMemory",
    "NoJob",
    "Outcome",
    "Process",
    "Snapshot",
    "Timeout",
    "Transfer",
    "Unsupported",
    "WrongState",
    "resume",
    "snapshot",
    "snapshot_self",
    "status",
    "suspend",
]


def suspend(
    pid: int | str,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    full: bool = False,
    check: bool = False,
    to: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> Transfer:
    """Moves a job's GPU state to the host and frees the GPU.

    The CUDA contexts stay on the GPU where the driver's checkpoint would be refused or would kill the job.
    `keep_context` has them stay anyway, which is faster, and `free_context` raises `Unsupported` instead.
    `full` copies zeros and unchanged chunks too. `check` has the next resume prove that every chunk is as it was. `to`
    is a folder to keep the data in, in place of memory. `timeout` is the seconds to wait for the job's GPU work to end.
    """
    contexts = {"keep_context": keep_context, "free_context": free_context}
    answer = _command.run("suspend", pid, **contexts, full=full, check=check, to=to, timeout=_seconds(timeout))
    return build(Transfer, answer)


def resume(pid: int | str, *, check: bool = False, drop_cache: bool = False, wait: float | None = None) -> Transfer:
    """Brings a suspended job back to the GPU.

    `check` proves that every chunk is as it was. `drop_cache` gives the host copy back. `wait` is the seconds to wait
    for the GPU to have room, and may be `math.inf`.
    """
    return build(Transfer, _command.run("resume", pid, check=check, drop_cache=drop_cache, wait=_seconds(wait)))


def snapshot(
    pid: int | str,
    to: str | os.PathLike[str],
    *,
    stop: bool = False,
    keep: int | None = None,
    timeout: float | None = None,
) -> Snapshot:
    """Saves another job to the folder `to`, and returns when the snapshot is durable.

    The job runs on, unless `stop` is set. `keep` then removes all but that many snapshots.
    """
    pids = [process.pid for process in status(pid)] if isinstance(pid, str) else [pid]
    if set(pids) & set(_mailbox.lineage()):
        raise Unsupported("a job cannot be saved from within; use gpunap.snapshot_self() under `gpunap run --to DIR`")
    return build(Snapshot, _command.run("snapshot", pid, to=to, stop=stop, keep=keep, timeout=_seconds(timeout)))


def status(pid: int | str | None = None) -> list[Process]:
    """The CUDA processes of a job, or of every job that this user may see."""
    rows = _command.run("status", pid)["processes"]
    return [build(Process, row, blockers=tuple(blocker["message"] for blocker in row["blockers"])) for row in rows]


def snapshot_self() -> Outcome:
    """Has `gpunap run --to DIR` save the job that this process belongs to, with the calling thread at this point.

    It returns here once the snapshot is durable, and again, with `restored` set, in every job that is restored from
    that snapshot. After an exception the job is unharmed.
    """
    answer = _mailbox.ask()
    return Outcome(True, None) if answer.get("restored") else Outcome(False, build(Snapshot, answer))


def _seconds(seconds: float | None) -> str | None:
    decade = 10 * 365 * 86400.0
    return None if seconds is None else f"{min(seconds, decade):f}s"
