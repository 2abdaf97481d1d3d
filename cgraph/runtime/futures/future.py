"""The `concurrent.futures.Future` that `Ref.future` returns."""

import contextlib
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

from cgraph import accelerators
from cgraph.process.waking import Callback, SafeFuture
from cgraph.rdt.background import Background

T = TypeVar("T")


class RefFuture(Future[T]):
    """Reads a ref on a thread of the background pool, so that it holds up no other wait."""

    def __init__(
        self,
        read: Callable[[], T],
        pool: Callable[[], Hashable],
        check_wait: Callback,
        on_cancel: Callback | None,
    ) -> None:
        """`check_wait` raises if the calling thread must not wait for the ref."""
        super().__init__()
        self._is_over = SafeFuture[None]()
        self._device = accelerators.current.chosen_device() if "torch" in sys.modules else None
        # These keep the ref, so they go once the future is done.
        self._read: Callable[[], T] | None = read
        self._check_wait: Callback | None = check_wait
        self._pool: Callable[[], Hashable] | None = pool
        self._on_cancel = on_cancel
        self.add_done_callback(RefFuture._let_go)  # type: ignore[arg-type]

    def start_reading(self) -> None:
        """Call this once the ref is ready."""
        if pool := self._pool:
            Background.get().run(pool(), self._complete)

    def _complete(self) -> None:
        read = self._read
        with contextlib.suppress(InvalidStateError):  # it has been cancelled
            try:
                if self._device:  # as the thread that asked would have it
                    accelerators.current.use(self._device)
                if read:
                    self.set_result(read())
            except Exception as error:
                self.set_exception(error.with_traceback(None))

    def _let_go(self) -> None:
        on_cancel = self._on_cancel
        self._read = self._pool = self._check_wait = self._on_cancel = None
        self._is_over.set_result(None)
        if self.cancelled():
            if on_cancel:
                on_cancel()
            self.set_running_or_notify_cancel()

    def _wait(self, timeout: float | None) -> None:
        """Waits outside the base class, where Ctrl-C could leave its lock held."""
        check_wait = self._check_wait
        if check_wait and timeout != 0:
            check_wait()
        self._is_over.wait(timeout)

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)
