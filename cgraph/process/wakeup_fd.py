"""Wakes a thread that polls descriptors."""

import contextlib
import os
from collections.abc import Callable


class WakeupFd:
    """An eventfd that one thread writes to wake another from `poll`.

    It closes when the last reference goes, so that a late wake-up can't hit a reused descriptor.
    """

    _fd = -1  # in case its making fails

    def __init__(self) -> None:
        self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        return self._fd

    def wake(self) -> None:
        os.eventfd_write(self._fd, 1)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._fd)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._fd >= 0:
            close(self._fd)
