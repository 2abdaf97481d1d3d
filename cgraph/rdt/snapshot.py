"""The copy of a large frame, which a reader can follow while it is still being made."""

import threading
from typing import Any

import numpy as np

from cgraph.codec.frames import CONTIGUOUS, Frame

_STEP = 2 << 20  # small enough to stay in the cache between its two copies


def _bytes_of(buffer: Any) -> Any:
    """numpy copies without the GIL."""
    return np.frombuffer(buffer, np.uint8)


class Snapshot:
    def __init__(self, frame: Frame, block: Any) -> None:
        """Does at once whatever can fail. `finish` must follow."""
        self.size, self._block = frame.size, block
        self._changed, self._done = threading.Condition(), 0
        self._left: list[tuple[int, Any]] = []
        start = 0
        for part in frame.parts:
            if isinstance(part, CONTIGUOUS) and len(part) > _STEP:
                self._left.append((start, _bytes_of(part)))
            else:
                Frame(0, [part], len(part)).copy_to(memoryview(block)[start : start + len(part)])
            start += len(part)

    def finish(self) -> None:
        whole, left, self._left = _bytes_of(self._block), self._left, []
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

    # It is a scattered part of a frame.

    def __len__(self) -> int:
        return self.size

    def copy_to(self, target: memoryview) -> None:
        source, into, start = _bytes_of(self._block), _bytes_of(target), 0
        while start < self.size:
            end = self._await_beyond(start)
            into[start:end], start = source[start:end], end

    def gathered(self) -> memoryview:
        self._await_beyond(self.size - 1)
        return memoryview(self._block)
