"""The one thread that reads result links for those who do not block on them.

A blocking `get` reads its link itself. An `await`, a future, `cgraph.wait` and the backlog leave a
callback here instead. Callbacks run on this thread, so they must not wait.
"""

import logging
import threading
from collections import deque
from functools import partial

from cgraph.process.deadline import Deadline
from cgraph.process.state import ProcessLocal, spawn
from cgraph.process.waking import Callback
from cgraph.runtime.native import Poller, ResultQueue, ResultSlot, do_nothing

logger = logging.getLogger("cgraph")

RETRY_SECONDS = 0.001

_LINGER_SECONDS = 1.0  # with no work, in case more comes
_JOIN_SECONDS = 0.2  # as another thread may give it work meanwhile


class Dispatcher(ProcessLocal):
    """Runs callbacks as slots and links change. Its thread lives only while it has work."""

    def __init__(self) -> None:
        self._poller = Poller()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_started = False
        self._holders: set[object] = set()
        self._retries: deque[Callback] = deque()
        self._may_linger = True

    def _start(self) -> None:
        """With the lock held. If Ctrl-C cuts it short, the next start makes a spare thread."""
        if not self._is_started:
            self._poller.open()
            spawn("dispatcher", self._serve)
            self._is_started = True

    def watch(self, watched: ResultSlot | ResultQueue, callback: Callback) -> Callback:
        """Calls back once: when a slot is sent or ready, or a queue takes a message or closes.

        Returns what undoes this.
        """
        with self._lock:
            self._start()
            callbacks = self._poller.watch(watched, callback)
        return partial(callbacks.discard, callback)

    def keep_running(self, holder: object, callback: Callback) -> None:
        """Calls back soon, and then keeps the thread running until `release`."""
        with self._lock:
            self._start()
            self._poller.post(callback)
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)

    def call_soon(self, callback: Callback) -> None:
        """Any thread or finaliser may ask this, while somebody holds the dispatcher."""
        self._poller.post(callback)

    def retry(self, callback: Callback) -> None:
        """Calls back within `RETRY_SECONDS`. Only this object's own thread may ask this."""
        self._retries.append(callback)

    def stop_if_idle(self) -> None:
        """Ends the thread now, if it is only lingering."""
        thread = self._thread
        is_busy = self._holders or self._poller.watched
        if thread and thread is not threading.current_thread() and not is_busy:
            self._may_linger = False
            self._poller.post(do_nothing)
            thread.join(_JOIN_SECONDS)

    def disown(self) -> None:
        self._poller.close()  # or the child would wake the parent's thread

    def _serve(self) -> None:
        with self._lock:
            if self._thread:
                return
            self._poller.open()
            self._thread, self._is_started = threading.current_thread(), True
        linger = Deadline(_LINGER_SECONDS)
        while True:
            if self._run_callbacks():
                linger = Deadline(_LINGER_SECONDS)
            if (linger.passed() or not self._may_linger) and self._end_if_idle():
                return

    def _run_callbacks(self) -> bool:
        """Waits a while for some to be due, and returns whether any were."""
        due = self._poller.poll(RETRY_SECONDS if self._retries else None)
        callbacks = [callback for callbacks in due for callback in callbacks.copy()]
        callbacks += [self._retries.popleft() for _ in range(len(self._retries))]
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("A callback failed.")
        return bool(callbacks)

    def _end_if_idle(self) -> bool:
        with self._lock:
            if self._holders or self._poller.watched or self._poller.due:
                return False
            self._poller.close()
            self._thread, self._is_started, self._may_linger = None, False, True
            return True
