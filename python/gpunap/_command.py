"""Finds and runs the `gpunap` command."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, Union

from ._errors import Error, NoJob, check

USAGE_ERROR = 2
T = TypeVar("T")

Job: TypeAlias = Union[int, str, "subprocess.Popen[Any]"]
"""A job's pid, its name, or what `run` or `restore` has returned."""
Place: TypeAlias = str | os.PathLike[str]
"""A folder, or as a `str` the address of an object store."""


def find() -> str:
    """$GPUNAP_COMMAND, else the command that was installed with this package, else the one on PATH."""
    if chosen := os.environ.get("GPUNAP_COMMAND"):
        # A job may be started in another folder.
        return os.path.abspath(chosen) if os.sep in chosen else chosen
    site = Path(__file__).absolute().parent.parent
    # pip puts it into SITE/bin with --target, and otherwise into PREFIX/bin for PREFIX/lib/pythonX.Y/site-packages.
    folders = [str(site / "bin"), str(site.parent.parent.parent / "bin"), *os.get_exec_path()]
    found = shutil.which("gpunap", path=os.pathsep.join(folders))
    if found is None:
        raise Error("the gpunap command is not on PATH; install the wheel, or set GPUNAP_COMMAND to its path")
    return found


def environment(given: Mapping[str, str] | None = None) -> dict[str, str]:
    """The command's variables. Called from a job, it must not become one of the job's CUDA processes."""
    variables = dict(os.environ if given is None else given)
    preloads = re.split("[ :]", variables.pop("LD_PRELOAD", ""))
    others = ":".join(path for path in preloads if path and not path.endswith("libgpunap.so"))
    return variables | ({"LD_PRELOAD": others} if others else {})


def flags(**options: object) -> list[str]:
    """The words for the options that are neither None nor False. A list repeats its option."""
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={text(value)}")
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None and value is not False
    ]


def spawn(words: list[str], env: Mapping[str, str] | None = None, **how: Any) -> "subprocess.Popen[Any]":
    """Starts the command."""
    command = find()
    try:
        return subprocess.Popen([command, *words], env=environment(env), **how)
    except OSError as error:
        if error.filename != command:
            raise
        raise Error(f"cannot run {command}: {error.strerror}") from error


def answer(verb: str, *operands: object, env: Mapping[str, str] | None = None, **options: object) -> dict[str, Any]:
    """Runs a subcommand, and returns its JSON, which may report a failure. Operands that are None are left out."""
    words = [verb, "--json", *flags(**options), "--", *(text(each) for each in operands if each is not None)]
    with spawn(words, env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            process.kill()
            raise
    if output.startswith(b"{"):
        return dict(json.loads(output))
    raise no_answer(process.returncode, errors)


def run(verb: str, *operands: object, **options: Any) -> dict[str, Any]:
    """The same, and raises that failure."""
    return check(answer(verb, *operands, **options))


def check_usage(verb: str, *options: str) -> None:
    """Raises ValueError if a subcommand would not take these options. It reads them up to the `--help`."""
    with spawn([verb, *options, "--help"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.communicate()[1]
    if process.returncode:
        raise no_answer(process.returncode, errors)


def no_answer(status: int, errors: bytes) -> Exception:
    """The exception for a command that has ended without a word on its standard output."""
    message = errors.decode(errors="replace").strip()
    if status == USAGE_ERROR:
        return misuse(message)
    return Error(message or f"the gpunap command ended with status {status} and no answer")


def misuse(usage: str) -> ValueError:
    """The exception for what the command prints about a wrong command line."""
    return ValueError(" ".join(usage.partition("\n\n")[0].split()).removeprefix("error: "))


def pid_or_name(job: Job) -> int | str:
    """What the command takes for a job."""
    if not isinstance(job, subprocess.Popen):
        return job
    if job.returncode is not None:
        # Its pid may be another's by now.
        raise NoJob(f"process {job.pid} has ended")
    return job.pid


def seconds(value: float | None) -> str | None:
    """A duration as the command takes it."""
    return None if value is None else f"{finite(value):f}s"


def finite(seconds: float) -> float:
    """Ten years stand for any longer time."""
    if not isinstance(seconds, Real):
        raise TypeError(f"a duration is a number of seconds, not {seconds!r}")
    return min(seconds, 10 * 365 * 86400.0)


@contextmanager
def between(leave: Callable[[], T], come_back: Callable[[], object], wait: float) -> Iterator[T]:
    """A suspend before a `with` and a resume after it. A `wait` that the resume would refuse is refused first.

    Both run in a thread that Ctrl-C does not reach, since either could leave the job suspended if it were cut short.
    """
    if not finite(wait) >= 0:
        raise ValueError(f"wait is a number of seconds from 0 up, not {wait!r}")
    left, back, block_over = Future[T](), Future[object](), threading.Event()

    def both() -> None:
        # The commands inherit this.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        _settle(left, leave)
        block_over.wait()
        _settle(back, lambda: left.exception() or come_back())

    def finish() -> None:
        block_over.set()
        # A forked child does not have the thread.
        if thread.is_alive() or back.done():
            try:
                wait_for([back])
            finally:
                back.result()

    thread = threading.Thread(target=both, name="gpunap-suspended", daemon=True)
    # A block in a generator can outlast the program. The thread would no longer run when that is closed.
    finish_now_or_at_exit = weakref.finalize(thread, finish)
    try:
        thread.start()
        yield left.result()
    finally:
        finish_now_or_at_exit()


def _settle(outcome: "Future[T]", work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def port(given: object) -> str:
    """The value of `--port` for a tuple."""
    if not isinstance(given, tuple | list):
        raise TypeError(f"ports is a list of (outer, inner) or (address, outer, inner), and has {given!r}")
    return ":".join(f"[{part}]" if ":" in str(part) else str(part) for part in given)


def size(value: int | str | None) -> str | None:
    """Bytes, or a size such as "8G", as the command takes it."""
    return f"{value}B" if isinstance(value, int) else value


def several(given: object) -> list[Any]:
    """The values of an option that takes one or more."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def pairs(given: Mapping[str, str] | None) -> list[str]:
    """The values of an option that takes OLD=NEW."""
    return [f"{old}={new}" for old, new in (given or {}).items()]


def text(value: object) -> str:
    """One word of a command line. A store's address is never taken for a path."""
    if isinstance(value, subprocess.Popen):
        return str(pid_or_name(value))
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
