"""The copy of a large frame, which a reader can follow while it is still being made."""

import threading
from typing import Any

import numpy as np

from cgraph.codec.frames import CONTIGUOUS, Frame

_STEP = 2 << 20  # small enough to stay in the cache between its two copies


def _bytes_of(buffer: Any) -> Any:
    """Views a buffer as a numpy array, because numpy copies without the GIL."""
    return np.frombuffer(buffer, np.uint8)


class Snapshot:
    """Copies a frame into a block in steps, and lets other threads read as far as it has got."""

    def __init__(self, frame: Frame, block: Any) -> None:
        """Does at once whatever can fail. `finish` must follow."""
        self.size, self._block = frame.size, block
        self._changed = threading.Condition()
        self._done = 0
        self._left: list[tuple[int, Any]] = []
        start = 0
        for part in frame.parts:
            if isinstance(part, CONTIGUOUS) and len(part) > _STEP:
                self._left.append((start, _bytes_of(part)))
            else:
                Frame(0, [part], len(part)).copy_to(memoryview(block)[start : start + len(part)])
            start += len(part)

    def finish(self) -> None:
        whole = _bytes_of(self._block)
        left, self._left = self._left, []
        for start, part in left:
            for at in range(0, len(part), _STEP):
                piece = part[at : at + _STEP]
                whole[start + at : start + at + len(piece)] = piece
                self._advance(start + at + len(piece))
        self._advance(self.size)

    def _advance(self, done: int) -> None:
        with self._changed:
            self._done = done
            self._changed.notify_all()

    def _await_beyond(self, position: int) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._done > position)
            return self._done

    # These methods make it a `Scattered` part of a frame.

    def __len__(self) -> int:
        return self.size

    def copy_to(self, target: memoryview) -> None:
        source, into = _bytes_of(self._block), _bytes_of(target)
        start = 0
        while start < self.size:
            end = self._await_beyond(start)
            into[start:end] = source[start:end]
            start = end

    def gathered(self) -> memoryview:
        self._await_beyond(self.size - 1)
        return memoryview(self._block)
