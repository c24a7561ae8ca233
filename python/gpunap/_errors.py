"""An exception for each kind of failure that the command reports."""

import json
from typing import Any


class Error(Exception):
    """An operation has failed. The message has the cause, and says where that leaves the job.

    For a job across machines, `nodes` names those at fault.
    """

    kind = "failed"
    nodes: tuple[str, ...] = ()


class NoJob(Error):
    """The process is gone, has no CUDA yet, was not started under gpunap or belongs to someone else."""

    kind = "no_job"


class WrongState(Error):
    """The job is not in a state that allows the operation."""

    kind = "wrong_state"


class Busy(Error):
    """Another operation is at work on the job or the folder."""

    kind = "busy"


class Timeout(Error):
    """The job's GPU work did not end in time."""

    kind = "timeout"


class NoGpuMemory(Error):
    """The GPU lacks free memory."""

    kind = "no_gpu_memory"


class NoHostMemory(Error):
    """The host lacks free memory."""

    kind = "no_host_memory"


class Unsupported(Error):
    """The driver, the machine or something that the job does rules the operation out."""

    kind = "unsupported"


class Damaged(Error):
    """Data is not what was saved."""

    kind = "damaged"


_BY_KIND = {error.kind: error for error in Error.__subclasses__()}


def check(answer: dict[str, Any]) -> dict[str, Any]:
    """Returns an answer, or raises the failure that it reports."""
    if failure := answer.get("error"):
        raise exception(failure)
    return answer


def exception(failure: dict[str, Any]) -> Error:
    """The exception for an answer's `error`."""
    error = _BY_KIND.get(failure["kind"], Error)(failure["message"])
    error.nodes = tuple(failure.get("nodes", ()))
    return error


def parse(line: bytes) -> dict[str, Any]:
    """Reads a JSON answer, or raises the failure that it reports."""
    return check(json.loads(line))
