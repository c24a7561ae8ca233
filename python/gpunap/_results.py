"""What operations return. `raw` is the command's whole JSON object."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar


@dataclass(frozen=True)
class Transfer:
    """The account of a suspend or resume. On the simulated driver, times mean nothing and rates are None."""

    pid: int
    simulated: bool
    seconds: float
    tracked_bytes: int
    moved_bytes: int
    zero_bytes: int
    unchanged_bytes: int
    checked_bytes: int
    gb_per_s: float | None
    context_stays: bool
    context_reason: str | None
    stayed_bytes: int
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Snapshot(Transfer):
    """The account of a snapshot, whose number in its folder is `snapshot`."""

    snapshot: int
    stopped: bool
    stall_seconds: float
    written_bytes: int
    reused_bytes: int
    cpu_bytes: int


@dataclass(frozen=True)
class Outcome:
    """How `snapshot_self` has returned: in a restored job, or with the snapshot that has just been taken."""

    restored: bool
    taken: Snapshot | None


@dataclass(frozen=True)
class Process:
    """A process that uses CUDA under gpunap.

    `job` is its job's name, if that has one. `blockers` says what rules the driver's checkpoint out.
    """

    pid: int
    name: str
    job: str | None
    state: Literal["running", "paused", "suspending", "suspended", "resuming", "snapshotting", "locked", "failed"]
    tracked_bytes: int
    driver_bytes: int
    host_bytes: int
    checkpoints: int
    restores: int
    blockers: tuple[str, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


Result = TypeVar("Result", Transfer, Snapshot, Process)


def build(kind: type[Result], raw: dict[str, Any], **instead: Any) -> Result:
    """Fills a result's fields from a JSON object."""
    values = {**raw, **instead, "raw": raw}
    return kind(**{each.name: values[each.name] for each in fields(kind)})
