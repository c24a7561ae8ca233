"""Suspends, resumes and switches groups of Ray actors, on whichever nodes they are: all of them or none.

The actors need `runtime_env()`. None of their methods is called, so one may be busy, or blocked in a CUDA call.
"""

import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import ray
import ray._private.state
import ray.util.client
from ray.actor import ActorHandle

from . import _command, _ray_relay
from ._command import Place
from ._errors import Error, NoJob, Timeout, Unsupported
from ._launch import Dirty
from ._results import ClusterStatus, ClusterTransfer, cluster_status, cluster_transfer

__all__ = ["Actors", "resume", "runtime_env", "status", "suspend", "suspended", "switch"]

Actors: TypeAlias = "ActorHandle[Any] | Iterable[ActorHandle[Any]]"
"""An actor's handle, or several."""

_TIMEOUT = 60.0
# How long Ray may take to learn that an actor has died.
_NOTICE = 1.0
_LAUNCHER = " -m gpunap run "


def runtime_env(
    base: Mapping[str, Any] | None = None,
    *,
    sim: bool = False,
    keeper_budget: int | str | None = None,
    dirty: Dirty | None = None,
    spill: Place | None = None,
) -> dict[str, Any]:
    """A runtime environment, for an actor or for `ray.init`, whose workers start under `gpunap run`.

    `base` is a runtime environment to add that to. The options are those of `gpunap.run`.
    """
    options = _command.flags(sim=sim, keeper_budget=_command.size(keeper_budget), dirty=dirty, spill=spill)
    # Ray would try for ever to start a worker whose command line is wrong.
    _command.check_usage("run", *options)
    inherited = ray.get_runtime_context().runtime_env if ray.is_initialized() else {}
    python = _interpreter({**inherited, **(base or {})})
    return {**(base or {}), "py_executable": f"{python}{_LAUNCHER}{shlex.join([*options, '--'])} {python}"}


def suspend(
    actors: Actors,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    full: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
    lease: float | None = None,
) -> ClusterTransfer:
    """Takes actors off their GPUs together. Their CUDA calls then wait. After an exception they run on.

    The options are those of `gpunap.suspend`, with `to` a folder on each node. `lease` is the seconds after which this
    process and a node give each other up if they hear nothing.
    """
    options = {"full": full, "check": check, "to": to and _command.text(to), "timeout": timeout, "lease": lease}
    return cluster_transfer(_do("suspend", {"out": actors}, contexts=_contexts(keep_context, free_context), **options))


def resume(
    actors: Actors,
    *,
    check: bool = False,
    drop_cache: bool = False,
    force: bool = False,
    wait: float | None = None,
    timeout: float | None = None,
    lease: float | None = None,
) -> ClusterTransfer:
    """Brings suspended actors back together. After an exception they stay suspended, unless it says otherwise.

    The options are those of `gpunap.resume`, and `lease` that of `suspend`.
    """
    times = {"wait": wait, "timeout": timeout, "lease": lease}
    return cluster_transfer(_do("resume", {"in": actors}, check=check, drop_cache=drop_cache, force=force, **times))


def switch(
    out: Actors,
    incoming: Actors,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    timeout: float | None = None,
    lease: float | None = None,
) -> ClusterTransfer:
    """Suspends `out` while it resumes `incoming`. After an exception all are as they were, unless it says otherwise.

    The options are those of `suspend`, for `out`.
    """
    options = {"contexts": _contexts(keep_context, free_context), "timeout": timeout, "lease": lease}
    return cluster_transfer(_do("switch", {"out": out, "in": incoming}, **options))


def suspended(
    actors: Actors,
    *,
    keep_context: bool = False,
    free_context: bool = False,
    check: bool = False,
    to: Place | None = None,
    timeout: float | None = None,
    wait: float = 60,
) -> AbstractContextManager[ClusterTransfer]:
    """As `gpunap.suspended`, for actors. If some die meanwhile, the others are resumed before `NoJob` is raised."""
    group = _command.several(actors)
    return _command.between(
        lambda: suspend(
            group, keep_context=keep_context, free_context=free_context, check=check, to=to, timeout=timeout
        ),
        lambda: _resume_survivors(group, wait),
        wait,
    )


def status(actors: Actors, *, timeout: float | None = None, lease: float | None = None) -> ClusterStatus:
    """The state of a group of actors, and its CUDA processes by node."""
    return cluster_status(_do("status", {"out": actors}, timeout=timeout, lease=lease))


def _resume_survivors(group: list["ActorHandle[Any]"], wait: float) -> None:
    living = group
    while living:
        try:
            resume(living, wait=wait)
            break
        except Error:
            time.sleep(_NOTICE)
            if not (dead := _dead(living)):
                raise
            living = [actor for actor in living if actor not in dead]
    if dead := [actor for actor in group if actor not in living]:
        raise NoJob(_name_dead(dead) + ("; the others run again" if living else ""))


def _interpreter(environment: Mapping[str, Any]) -> str:
    """The words of a shell that run a worker's Python on any node."""
    if chosen := environment.get("py_executable"):
        return str(chosen).partition(_LAUNCHER)[0]
    if any(environment.get(name) for name in ("pip", "uv", "conda")):
        # Ray activates the environment first.
        return "python"
    return f'"$(command -v {shlex.quote(sys.executable)} || echo python3)"'


def _contexts(keep: bool, free: bool) -> str:
    if keep and free:
        raise ValueError("keep_context and free_context rule each other out")
    return "keep" if keep else "free" if free else "free_if_safe"


def _do(verb: str, sides: dict[str, Actors], **given: Any) -> dict[str, Any]:
    """Finds the actors, and has the coordinator act on their processes."""
    options = {name: value for name, value in given.items() if value is not None}
    for name in options.keys() & {"wait", "timeout", "lease"}:
        if not options[name] >= 0:
            raise ValueError(f"{name} is {options[name]}, which is not a duration")
        options[name] = _command.finite(options[name])
    if options.get("lease") == 0:
        raise ValueError("lease must be longer than 0")
    groups = {side: _handles(actors) for side, actors in sides.items()}
    if both := set(groups.get("out", ())) & set(groups.get("in", ())):
        raise ValueError(f"{both.pop()} is on both sides of the switch")
    if not ray.is_initialized():
        raise Error("this process is not connected to Ray")
    if ray.util.client.ray.is_connected():
        raise Unsupported("Ray Client cannot see the actors' processes; call this from a task or an actor")

    deadline = time.monotonic() + options.get("timeout", _TIMEOUT)
    nodes: dict[_ray_relay.Node, dict[str, list[int]]] = {}
    everybody = [actor for handles in groups.values() for actor in handles]
    for side, handles in groups.items():
        for node, pid in (_locate(handle, everybody, deadline) for handle in handles):
            nodes.setdefault(node, {}).setdefault(side, []).append(pid)
    try:
        return _ray_relay.coordinate(verb, nodes, options, deadline)
    except NoJob as error:
        if "without gpunap" in str(error) or "gpunap run" in str(error):
            error.args = (f"{error}; an actor gets gpunap by runtime_env=gpunap.ray.runtime_env()",)
        raise


def _handles(actors: Actors) -> list["ActorHandle[Any]"]:
    handles = _command.several(actors)
    for handle in handles:
        if not isinstance(handle, ActorHandle):
            raise TypeError(f"{handle!r} is not the handle of an actor")
    if not handles:
        raise ValueError("there are no actors in the group")
    return list(dict.fromkeys(handles))


def _entry(actor: "ActorHandle[Any]") -> dict[str, Any]:
    """What Ray knows of an actor. Its public table would need the dashboard."""
    return dict(ray._private.state.actors(actor._actor_id.hex()))


def _dead(actors: Iterable["ActorHandle[Any]"]) -> list["ActorHandle[Any]"]:
    return [actor for actor in actors if _entry(actor).get("State") == "DEAD"]


def _name_dead(dead: list["ActorHandle[Any]"]) -> str:
    return f"{', '.join(map(str, dead))} {'has' if len(dead) == 1 else 'have'} died"


def _locate(
    actor: "ActorHandle[Any]", everybody: list["ActorHandle[Any]"], deadline: float
) -> tuple[_ray_relay.Node, int]:
    """An actor's node and pid, once its constructor has returned. If it has died, all who have are named."""
    while (found := _entry(actor)).get("State") != "ALIVE":
        if found.get("State") == "DEAD":
            raise NoJob(f"{_name_dead(_dead(everybody))}; nothing has changed, so try again with the others")
        if time.monotonic() >= deadline:
            raise Timeout(
                f"{actor} has not started yet; it may be waiting for resources, or be in its constructor, or the "
                "raylet's log may say why its worker does not start"
            )
        time.sleep(0.02)
    return _ray_relay.Node(found["Address"]["NodeID"], found["Address"]["IPAddress"]), found["Pid"]
