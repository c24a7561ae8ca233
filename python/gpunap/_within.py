"""What a job calls about itself."""

from pathlib import Path

from . import _mailbox
from ._results import Outcome, Snapshot, build

REPLICA_FILE = Path("/dev/shm/gpunap-replica")


def snapshot_self() -> Outcome:
    """Has `gpunap run --to DIR` save the job that this process belongs to, with the calling thread at this point.

    It returns here once the snapshot is durable, and again, with `restored` set, in every job that is restored from
    that snapshot. After an exception the job is unharmed.
    """
    answer = _mailbox.ask()
    return Outcome(True, None) if answer.get("restored") else Outcome(False, build(Snapshot, answer))


def replica() -> str | None:
    """The id of the replica that this process is in, as 16 random hex digits, or None if the job is no copy.

    Copies share their random state, and `int(id, 16)` is a seed of their own. The answer changes at a restore.
    """
    try:
        return REPLICA_FILE.read_text().strip()
    except FileNotFoundError:
        return None
