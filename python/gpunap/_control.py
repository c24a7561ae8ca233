"""Operations on a job that runs on this machine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from . import _command, _mailbox
from ._command import Job, Place, seconds
from ._errors import Unsupported
from ._results import Check, Diagnosis, Process, Snapshot, Switch, Transfer, build, build_each, processes


def suspend(
    pid: Job,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    full: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
) -> Transfer:
    """Moves a job's GPU state to the host and frees the GPU.

    The CUDA contexts stay on the GPU where the driver's checkpoint would be refused or would kill the job.
    `keep_context` has them stay anyway, which is faster, and `free_context` raises `Unsupported` instead.
    `full` copies zeros and unchanged chunks too. `check` has the next resume prove that every chunk is as it was. `to`
    is a folder to keep the data in, in place of memory. `timeout` is the seconds to wait for the job's GPU work to end.
    """
    contexts = {"keep_context": keep_context, "free_context": free_context}
    answer = _command.run("suspend", pid, **contexts, full=full, check=check, to=to, timeout=seconds(timeout))
    return build(Transfer, answer)


def resume(
    pid: Job,
    *,
    check: bool = False,
    drop_cache: bool = False,
    force: bool = False,
    wait: float | None = None,
    timeout: float | None = None,
) -> Transfer:
    """Brings a suspended job back to the GPU.

    `check` proves that every chunk is as it was. `drop_cache` gives the host copy back. `wait` is the seconds to wait
    for the GPU to have room, and may be `math.inf`; `timeout` those to wait for other commands and for a process that
    makes no progress. `force` goes ahead despite a failed check, lost shared memory or too little room for the driver's
    state, at the risk of losing the job.
    """
    times = {"wait": seconds(wait), "timeout": seconds(timeout)}
    return build(Transfer, _command.run("resume", pid, check=check, drop_cache=drop_cache, force=force, **times))


def suspended(
    job: Job,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
    wait: float = 60,
) -> AbstractContextManager[Transfer]:
    """Keeps a job off the GPU within the `with`, and resumes it however that ends. Gives the suspend's account.

    The options are those of `suspend`. The resume waits `wait` seconds for the GPU to have room.
    """
    return _command.between(
        lambda: suspend(job, keep_context=keep_context, free_context=free_context, check=check, to=to, timeout=timeout),
        lambda: resume(job, wait=wait),
        wait,
    )


def switch(
    out: Job, incoming: Job, *, keep_context: bool = False, free_context: bool = False, timeout: float | None = None
) -> Switch:
    """Suspends `out` while it resumes `incoming`. After an exception both are as they were.

    The options are those of `suspend`, for `out`.
    """
    contexts = {"keep_context": keep_context, "free_context": free_context}
    answer = _command.run("switch", out, incoming, **contexts, timeout=seconds(timeout))
    return build(Switch, answer, out=build(Transfer, answer["out"]), incoming=build(Transfer, answer["in"]))


def snapshot(
    pid: Job,
    to: Place,
    *,
    stop: bool = False,
    keep: int | None = None,
    timeout: float | None = None,
    file_budget: int | str | None = None,
    leave: Place | Iterable[Place] = (),
) -> Snapshot:
    """Saves another job to the store `to`, and returns when the snapshot is durable.

    The job runs on, unless `stop` is set. `keep` then removes all but that many snapshots. `file_budget` is the most
    bytes of the job's files to copy, and `leave` the files and folders that are neither saved nor rolled back.
    """
    job = _command.pid_or_name(pid)
    pids = [process.pid for process in status(job)] if isinstance(job, str) else [job]
    if set(pids) & set(_mailbox.lineage()):
        raise Unsupported("a job cannot be saved from within; use gpunap.snapshot_self() under `gpunap run --to DIR`")
    files = {"file_budget": _command.size(file_budget), "leave": _command.several(leave)}
    answer = _command.run("snapshot", job, to=to, stop=stop, keep=keep, timeout=seconds(timeout), **files)
    return build(Snapshot, answer)


def status(pid: Job | None = None) -> list[Process]:
    """The CUDA processes of a job, or of every job that this user may see."""
    return processes(_command.run("status", pid))


def doctor(job: Job | None = None) -> Diagnosis:
    """Checks this machine, and a job if one is given. What would block a suspend is a finding, not an exception."""
    answer = _command.run("doctor", job)
    return build(Diagnosis, answer, checks=build_each(Check, answer["checks"]))
