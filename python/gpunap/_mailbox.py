"""Asks the supervisor for a snapshot. `src/snapshot/mailbox.rs` is the other side, and describes the exchange."""

import ctypes
import os
import re
import socket
import time
from pathlib import Path
from typing import Any

from . import _library
from ._errors import Error, Unsupported, parse

POLL_SECONDS = 0.01
POLLS_PER_RING = 50
# How often to look in vain for a supervisor, which begins to listen just after the job starts or is restored.
PATIENCE = 10
NO_SUPERVISOR = "this job has nobody to save it; start it with `gpunap run --to DIR -- COMMAND`"

# Remembered, so that no file of /proc is open when a snapshot comes: it might not exist where the job is restored.
_doorbell = b""


def lineage() -> list[int]:
    """This process and its ancestors, as far as they can be seen."""
    pids = [os.getpid()]
    try:
        while parent := int(Path(f"/proc/{pids[-1]}/stat").read_bytes().rpartition(b")")[2].split()[1]):
            pids.append(parent)
    except OSError:
        pass
    return pids


def _find_doorbells(prefix: bytes) -> list[bytes]:
    """Those of the supervisors above this process, nearest first."""
    pids, sockets = lineage(), Path("/proc/net/unix").read_bytes()
    return [name for pid in pids for name in re.findall(rb" @(%b%d/[0-9a-f]+)\n" % (prefix, pid), sockets)]


def _ring(doorbell: bytes) -> bool:
    """Whether anybody listens there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as finger:
        try:
            finger.sendto(b"!", b"\0" + doorbell)
        except BlockingIOError:
            pass
        except OSError:
            return False
    return True


def _ring_supervisor() -> bool:
    global _doorbell
    # A copy that is restored beside its original has the same pids, in another namespace.
    prefix = b"gpunap/supervisor/%d/" % os.stat("/proc/self/ns/pid").st_ino
    if not (_doorbell.startswith(prefix) and _ring(_doorbell)):
        _doorbell = next(filter(_ring, _find_doorbells(prefix)), b"")
    return bool(_doorbell)


def _new_mailbox() -> int:
    # A Python that was built for an old glibc, as conda's is, has no os.memfd_create.
    memfd_create, close_on_exec = ctypes.c_long(319), ctypes.c_long(1)
    mailbox = int(ctypes.CDLL(None, use_errno=True).syscall(memfd_create, b"gpunap-mailbox", close_on_exec))
    if mailbox < 0:
        raise Error(f"cannot ask for a snapshot: {os.strerror(ctypes.get_errno())}")
    return mailbox


def ask() -> dict[str, Any]:
    """The supervisor's answer, or that of the command that has restored this process."""
    mailbox = _new_mailbox()
    try:
        misses = 0
        while misses < PATIENCE:
            misses = 0 if _ring_supervisor() else misses + 1
            # After a restore, this waits until the GPU memory is back. Only then does the new supervisor listen.
            if misses and not _library.is_present():
                break
            for _ in range(POLLS_PER_RING):
                content = os.pread(mailbox, os.fstat(mailbox).st_size, 0)
                if content.endswith(b"\n"):
                    return parse(content)
                time.sleep(POLL_SECONDS)
        if os.fstat(mailbox).st_size:
            raise Error("`gpunap run` has ended before the snapshot was complete")
        raise Unsupported(NO_SUPERVISOR)
    finally:
        os.close(mailbox)
