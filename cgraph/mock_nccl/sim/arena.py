"""The memory behind a process's GPUs: one sparse file, which other processes can map."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import pickle
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from cgraph.mock_nccl.sim.order import lock

_SIZE = 256 << 30
_CELL_BYTES = 32 << 10


class Arena:
    """A mapping of the file that holds one process's simulated GPU memory."""

    def __init__(self, fd: int, path: str) -> None:
        self.fd, self.path = fd, path
        self.bytes = memoryview(mmap.mmap(fd, _SIZE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self.top = 0
        weakref.finalize(self, os.close, fd).atexit = False

    def cut(self, size: int) -> int:
        with lock:
            self.top += size
            return self.top - size


@cache
def own() -> Arena:
    fd = os.memfd_create("simulated-gpu")
    os.ftruncate(fd, _SIZE)
    return Arena(fd, f"/proc/{os.getpid()}/fd/{fd}")


_foreign: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()
_spare_cells: list[int] = []


def _open(path: str) -> Arena:
    if path == own().path:
        return own()
    try:
        os.stat(path)
        return _foreign.get(path) or _foreign.setdefault(
            path, Arena(os.open(path, os.O_RDWR), path)
        )
    except OSError as error:
        raise RuntimeError(f"The process that made this IPC handle has gone: {error}") from error


@dataclass(frozen=True)
class Cell:
    """A small dictionary that processes share. It lasts as long as its maker holds it."""

    arena: Arena
    offset: int
    name: str

    @staticmethod
    def make(**state: Any) -> "Cell":
        with lock:
            offset = _spare_cells.pop() if _spare_cells else own().cut(_CELL_BYTES)
            cell = Cell(own(), offset, uuid.uuid4().hex)
            with cell._locked() as space:
                cell._write(space, state)
        weakref.finalize(cell, _spare_cells.append, offset)
        return cell

    @property
    def handle(self) -> tuple[str, int, str]:
        return self.arena.path, self.offset, self.name

    @staticmethod
    def open(path: str, offset: int, name: str) -> "Cell":
        return Cell(_open(path), offset, name)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[memoryview]:
        with lock:
            fcntl.flock(self.arena.fd, fcntl.LOCK_EX)
            try:
                yield self.arena.bytes[self.offset : self.offset + _CELL_BYTES]
            finally:
                fcntl.flock(self.arena.fd, fcntl.LOCK_UN)

    def _write(self, space: memoryview, state: dict[str, Any]) -> None:
        data = pickle.dumps((self.name, state))
        space[: len(data)] = data

    @contextlib.contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with self._locked() as space:
            name, state = pickle.loads(space)
            if name != self.name:
                raise RuntimeError("The original of this IPC handle has been freed.")
            yield state
            self._write(space, state)
