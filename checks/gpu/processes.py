"""Ends exactly the processes that descend from this one.

Ray's daemons and workers leave their process group, and outlive their parents. So this process
adopts its orphans, and only ever signals its own children, whose ids nobody else can be given.
"""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def _set(option: int, value: int) -> None:
    if _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """If the supervisor is killed outright, its worker goes too, and Ray follows its driver."""
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)


def parents() -> dict[int, int]:
    """By process id."""
    found = {}
    for path in Path("/proc").iterdir():
        if path.name.isdigit():
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
                found[int(path.name)] = int(fields[1])
    return found


def children() -> set[int]:
    return {pid for pid, parent in parents().items() if parent == os.getpid()}


def descendants() -> set[int]:
    table, found, generation = parents(), set(), {os.getpid()}
    while generation := {pid for pid, parent in table.items() if parent in generation} - found:
        found |= generation
    return found


def kill_descendants(spared: set[int], seconds: float = 10) -> set[int]:
    """Goes a generation at a time. Returns those that would not die, as in a wedged driver."""
    deadline = time.monotonic() + seconds
    while (left := children() - spared) and time.monotonic() < deadline:
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
        for pid in left:
            os.waitpid(pid, os.WNOHANG)
    return left
