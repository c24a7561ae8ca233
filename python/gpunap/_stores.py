"""Looking at a store's snapshots."""

from collections.abc import Iterable, Mapping

from . import _command
from ._command import Place
from ._errors import check, exception
from ._results import Damage, Restorable, RestoreCheck, SnapshotInfo, Store, Upload, Verification, build, build_each


def inspect(store: Place) -> Store:
    """Lists a store's snapshots, without reading their data."""
    answer = _command.run("inspect", store)
    return build(Store, answer, snapshots=build_each(SnapshotInfo, answer["snapshots"]))


def verify(store: Place) -> Verification:
    """Reads every byte of a store. Damage is a finding, not an exception: the result is then false."""
    answer = _command.run("verify", store)
    return build(Verification, answer, damage=build_each(Damage, answer["damage"]))


def upload(store: str) -> Upload:
    """Sends an `s3://` store the snapshots that this machine could not upload before."""
    return build(Upload, _command.run("upload", store))


def check_restore(
    store: Place,
    *,
    snapshot: int | None = None,
    device_map: Mapping[str, str] | None = None,
    leave: Place | Iterable[Place] = (),
) -> RestoreCheck:
    """Says whether `restore` with these arguments would work here and now, and changes nothing."""
    options = {"snapshot": snapshot, "device_map": _command.pairs(device_map), "leave": _command.several(leave)}
    answer = _command.answer("restore", store, env=None, check=True, **options)
    if "snapshots" not in answer:
        check(answer)
    error = exception(answer["error"]) if "error" in answer else None
    return build(RestoreCheck, answer, error=error, snapshots=build_each(Restorable, answer["snapshots"]))
