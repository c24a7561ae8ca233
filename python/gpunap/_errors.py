"""An exception for each kind of failure that the command reports."""

import json
from typing import Any


class Error(Exception):
    """An operation has failed. The message has the cause, and says where that leaves the job."""

    kind = "failed"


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


def parse(line: bytes) -> dict[str, Any]:
    """Reads a JSON answer, or raises the failure that it reports."""
    answer: dict[str, Any] = json.loads(line)
    if failure := answer.get("error"):
        raise _BY_KIND.get(failure["kind"], Error)(failure["message"])
    return answer
