"""Finds and runs the `gpunap` command."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ._errors import Error, parse

USAGE_ERROR = 2


def find() -> str:
    """$GPUNAP_COMMAND, else the command that was installed with this package, else the one on PATH."""
    if chosen := os.environ.get("GPUNAP_COMMAND"):
        return chosen
    site = Path(__file__).absolute().parent.parent
    # pip puts it into SITE/bin with --target, and otherwise into PREFIX/bin for PREFIX/lib/pythonX.Y/site-packages.
    folders = [str(site / "bin"), str(site.parent.parent.parent / "bin"), *os.get_exec_path()]
    found = shutil.which("gpunap", path=os.pathsep.join(folders))
    if found is None:
        raise Error("the gpunap command is not on PATH; install the wheel, or set GPUNAP_COMMAND to its path")
    return found


def run(verb: str, pid: int | str | None, **options: object) -> dict[str, Any]:
    """Runs a subcommand, with the options that are neither None nor False."""
    words = [find(), verb, "--json"]
    for name, value in options.items():
        if value is not None and value is not False:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            words.append("--" + name.replace("_", "-") + ("" if value is True else f"={text}"))
    words += [] if pid is None else ["--", str(pid)]
    # Called from a job, the command must not become one of its CUDA processes.
    preloads = re.split("[ :]", os.environ.get("LD_PRELOAD", ""))
    environment = {**os.environ, "LD_PRELOAD": ":".join(path for path in preloads if not path.endswith("libgpunap.so"))}
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False)
    except OSError as error:
        raise Error(f"cannot run {words[0]}: {error.strerror}") from error
    if done.stdout.startswith(b"{"):
        return parse(done.stdout)
    message = done.stderr.decode(errors="replace").strip()
    if done.returncode == USAGE_ERROR:
        raise ValueError(message.partition("\n")[0].removeprefix("error: "))
    raise Error(message or f"{words[0]} ended with status {done.returncode} and no answer")
