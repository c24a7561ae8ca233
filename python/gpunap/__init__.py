"""Checkpoint and restore for unmodified CUDA programs.

A job is a process that was started with `run` or `gpunap run`, and all below it. The functions here run the `gpunap`
command on one, given its pid, its name or its `Popen`; `snapshot_self` and `replica` are for the job itself.
`gpunap.ray` and `gpunap.slurm` act on jobs across machines, and `gpunap.torch` makes PyTorch's checkpoints smaller.
"""

from . import slurm
from ._command import Job
from ._control import doctor, resume, snapshot, status, suspend, suspended, switch
from ._errors import Busy, Damaged, Error, NoGpuMemory, NoHostMemory, NoJob, Timeout, Unsupported, WrongState
from ._launch import restore, run, start_replica
from ._results import (
    Check,
    ClusterStatus,
    ClusterTransfer,
    Damage,
    Diagnosis,
    Outcome,
    Port,
    Process,
    Replica,
    Restorable,
    RestoreCheck,
    Snapshot,
    SnapshotInfo,
    Store,
    Switch,
    Transfer,
    Upload,
    Verification,
)
from ._stores import check_restore, inspect, upload, verify
from ._within import replica, snapshot_self

__all__ = [
    "Busy",
    "Check",
    "ClusterStatus",
    "ClusterTransfer",
    "Damage",
    "Damaged",
    "Diagnosis",
    "Error",
    "Job",
    "NoGpuMemory",
    "NoHostMemory",
    "NoJob",
    "Outcome",
    "Port",
    "Process",
    "Replica",
    "Restorable",
    "RestoreCheck",
    "Snapshot",
    "SnapshotInfo",
    "Store",
    "Switch",
    "Timeout",
    "Transfer",
    "Unsupported",
    "Upload",
    "Verification",
    "WrongState",
    "check_restore",
    "doctor",
    "inspect",
    "replica",
    "restore",
    "resume",
    "run",
    "slurm",
    "snapshot",
    "snapshot_self",
    "start_replica",
    "status",
    "suspend",
    "suspended",
    "switch",
    "upload",
    "verify",
]
