"""Suspends and resumes the tasks of a Slurm job that were started by `srun gpunap run`, on all its nodes or on none."""

from contextlib import AbstractContextManager

from . import _command
from ._command import Place, seconds
from ._results import ClusterStatus, ClusterTransfer, cluster_status, cluster_transfer

__all__ = ["resume", "status", "suspend", "suspended"]


def suspend(
    job: int | str,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    full: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
    lease: float | None = None,
) -> ClusterTransfer:
    """As `gpunap.suspend`, for the job with this Slurm id.

    `to` is a folder on each node. `lease` is the seconds after which the command and a node give each other up if they
    hear nothing.
    """
    contexts = {"keep_context": keep_context, "free_context": free_context}
    times = {"timeout": seconds(timeout), "lease": seconds(lease)}
    return cluster_transfer(_command.run("suspend", slurm=str(job), **contexts, full=full, check=check, to=to, **times))


def resume(
    job: int | str,
    *,
    check: bool = False,
    drop_cache: bool = False,
    force: bool = False,
    wait: float | None = None,
    timeout: float | None = None,
    lease: float | None = None,
) -> ClusterTransfer:
    """As `gpunap.resume`, for the job with this Slurm id."""
    times = {"wait": seconds(wait), "timeout": seconds(timeout), "lease": seconds(lease)}
    return cluster_transfer(
        _command.run("resume", slurm=str(job), check=check, drop_cache=drop_cache, force=force, **times)
    )


def suspended(
    job: int | str,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
    wait: float = 60,
) -> AbstractContextManager[ClusterTransfer]:
    """As `gpunap.suspended`, for the job with this Slurm id."""
    return _command.between(
        lambda: suspend(job, keep_context=keep_context, free_context=free_context, check=check, to=to, timeout=timeout),
        lambda: resume(job, wait=wait),
        wait,
    )


def status(job: int | str, *, lease: float | None = None) -> ClusterStatus:
    """The state of the job with this Slurm id, and its CUDA processes by node."""
    return cluster_status(_command.run("status", slurm=str(job), lease=seconds(lease)))
