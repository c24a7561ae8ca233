"""What operations return. `raw` is the command's whole JSON object."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, cast

from ._errors import Error

State = Literal["running", "paused", "suspending", "suspended", "resuming", "snapshotting", "locked", "failed"]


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
    shared_bytes: int
    link_bytes: int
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
    suspended: bool
    stall_seconds: float
    written_bytes: int
    reused_bytes: int
    cpu_bytes: int
    uploaded_bytes: int | None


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
    state: State
    tracked_bytes: int
    driver_bytes: int
    host_bytes: int
    shared_bytes: int
    disk_bytes: int
    spill: str | None
    suspended_seconds: float | None
    checkpoints: int
    restores: int
    blockers: tuple[str, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Switch:
    """The account of a switch. `overlapped` says whether `incoming` began to come before `out` had left."""

    seconds: float
    overlapped: bool
    out: Transfer
    incoming: Transfer
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Check:
    """One of the doctor's checks. `detail` says what was found, and what to do about it."""

    name: str
    verdict: Literal["ok", "warning", "blocks"]
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """What the doctor has found. `keeps_context` and `can_snapshot` are None without a job."""

    can_suspend: bool
    keeps_context: bool | None
    can_snapshot: bool | None
    checks: tuple[Check, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class SnapshotInfo:
    """A snapshot in a store. `time` is in seconds since 1970. `problems` is what is known without reading its data."""

    id: int
    time: int | None
    command: tuple[str, ...]
    processes: int
    gpus: tuple[str, ...]
    gpu_bytes: int
    written_bytes: int
    zero_bytes: int
    cpu_bytes: int
    problems: tuple[str, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Store:
    """A store's job, and its snapshots, the oldest first."""

    path: str
    command: tuple[str, ...]
    finished: bool
    snapshots: tuple[SnapshotInfo, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Damage:
    """A fault in a store. `snapshot` is None if it is in a file of the store as a whole."""

    snapshot: int | None
    file: str
    offset: int | None
    problem: str
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Verification:
    """What reading a whole store has shown. It is true if nothing is damaged. `whole` are the sound snapshots."""

    ok: bool
    whole: tuple[int, ...]
    damage: tuple[Damage, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class Upload:
    """The account of an upload. `snapshots` are those that the bucket has now."""

    snapshots: tuple[int, ...]
    uploaded_bytes: int
    upload_seconds: float
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Restorable:
    """Whether one snapshot could be restored, or why not. `notes` says what that would do to files and sockets."""

    id: int
    restorable: bool
    reason: str | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RestoreCheck:
    """The snapshot that a restore would take, or what it would raise. It is true if there is such a snapshot."""

    chosen: int | None
    error: Error | None
    snapshots: tuple[Restorable, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.chosen is not None


@dataclass(frozen=True)
class Port:
    """Connections to `address` and `outer` reach the port `inner` of a replica."""

    address: str
    outer: int
    inner: int


@dataclass(frozen=True)
class Replica:
    """A copy of a job that is ready. `replica` is its id, `files` has what it writes, and `log` its output."""

    pid: int
    snapshot: int
    replica: str
    ports: tuple[Port, ...]
    files: str
    log: str
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class ClusterTransfer:
    """The account of an operation across machines: by node, what has left its GPUs and what has come back."""

    seconds: float
    out: dict[str, Transfer]
    incoming: dict[str, Transfer]
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True)
class ClusterStatus:
    """The state of a job across machines, and its processes by node. `silent` says why a node has not answered."""

    state: State | Literal["mixed", "unknown"]
    nodes: dict[str, list[Process]]
    silent: dict[str, str]
    raw: dict[str, Any] = field(repr=False, compare=False)


Result = TypeVar("Result")


def build(kind: type[Result], raw: dict[str, Any], **instead: Any) -> Result:
    """Fills a result's fields from a JSON object, with tuples for its arrays."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in raw.items()}
    values |= {**instead, "raw": raw}
    return kind(**{each.name: values[each.name] for each in fields(cast(Any, kind))})


def build_each(kind: type[Result], rows: list[dict[str, Any]]) -> tuple[Result, ...]:
    """The same for an array of objects."""
    return tuple(build(kind, row) for row in rows)


def processes(overview: dict[str, Any]) -> list[Process]:
    """From the JSON of `status`."""
    rows = overview["processes"]
    return [build(Process, row, blockers=tuple(blocker["message"] for blocker in row["blockers"])) for row in rows]


def cluster_transfer(raw: dict[str, Any]) -> ClusterTransfer:
    """From the coordinator's result."""
    nodes = raw["nodes"].items()
    out, incoming = ({name: build(Transfer, it[side]) for name, it in nodes if it.get(side)} for side in ("out", "in"))
    return build(ClusterTransfer, raw, out=out, incoming=incoming)


def cluster_status(raw: dict[str, Any]) -> ClusterStatus:
    """From the coordinator's result."""
    return build(ClusterStatus, raw, nodes={name: processes(overview) for name, overview in raw["nodes"].items()})
