"""Ways for one thread to wake another, which Ctrl-C cannot break.

Ctrl-C can come between any two bytecodes, so inside `threading.Event`, `Condition` or
`concurrent.futures.Future` it can leave a lock held for ever. These classes take no lock, and each
of their changes is one call into C. So finalisers may use them too.
"""

import contextlib
import functools
import queue
from collections.abc import Callable
from typing import Generic, TypeVar

from cgraph.process.deadline import Deadline

T = TypeVar("T")

Callback = Callable[[], object]

# A signal may be delivered to another thread, which would not end the main thread's sleep.
_LONGEST_SLEEP_SECONDS = 0.1


class Sleeper:
    """Lets one thread sleep until it is woken. A wake-up that comes early is not lost."""

    def __init__(self) -> None:
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        self._wake_ups.put(None)

    def sleep(self, deadline: Deadline) -> None:
        """Sleeps until woken. It may return early, so check again whatever was awaited."""
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=deadline.remaining(_LONGEST_SLEEP_SECONDS))


class Notifier:
    """Tells whoever watches it that something has changed."""

    def __init__(self) -> None:
        self._callbacks: set[Callback] = set()

    def watch(self, callback: Callback) -> Callback:
        """Calls back at every change, on the thread that made it. Returns what undoes this."""
        self._callbacks.add(callback)
        return functools.partial(self._callbacks.discard, callback)

    def notify(self) -> None:
        for callback in self._callbacks.copy():
            callback()

    def wait_until(self, condition: Callable[[], object], timeout: float | None) -> bool:
        """Waits for a condition, and returns whether it came true in time."""
        sleeper = Sleeper()
        deadline = Deadline(timeout)
        unwatch = self.watch(sleeper.wake)
        try:
            while not condition():
                if deadline.passed():
                    return False
                sleeper.sleep(deadline)
            return True
        finally:
            unwatch()


class SafeFuture(Generic[T]):
    """A value or an error that one thread sets once, and that others wait for."""

    _value: T

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._is_done = False
        self._changed = Notifier()

    def set_result(self, value: T) -> None:
        self._value = value
        self._finish()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._finish()

    def _finish(self) -> None:
        self._is_done = True
        changed, self._changed = self._changed, Notifier()  # so that the callbacks are freed
        changed.notify()

    def done(self) -> bool:
        return self._is_done

    def add_done_callback(self, callback: Callback) -> None:
        """Calls back once the future is set, and perhaps twice if that happens just now."""
        if not self._is_done:
            self._changed.watch(callback)
        if self._is_done:
            callback()

    def wait(self, timeout: float | None) -> bool:
        """Waits for the future, and returns whether it has been set."""
        return self._is_done or self._changed.wait_until(self.done, timeout)

    def result(self) -> T:
        """Waits for the value, or raises the error."""
        self.wait(None)
        if self._error:
            raise self._error
        return self._value


def wait_for_all(futures: "list[SafeFuture[T]]", timeout: float) -> None:
    deadline = Deadline(timeout)
    for future in futures:
        future.wait(deadline.remaining())
