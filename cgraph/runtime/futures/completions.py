"""Waits for many refs at once, with no look at those that have not changed."""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import ray

from cgraph.process.deadline import Deadline
from cgraph.process.waking import Callback, Sleeper
from cgraph.runtime.futures.events import SlotChange
from cgraph.runtime.futures.ref import Ref

_RAY_POLL_SECONDS = 0.002  # Ray cannot tell of a ready ObjectRef without fetching its value


class Completions:
    """Gives each of some refs and ObjectRefs once, as it becomes ready. Close it after use."""

    def __init__(self, refs: Iterable[Any], fetch_local: bool = True) -> None:
        refs = list(refs)
        self._changed = deque(ref for ref in refs if isinstance(ref, Ref))  # since the last look
        self._watched: dict[Ref[Any], Callback] = {}  # with what undoes each watch
        self._of_ray = [ref for ref in refs if not isinstance(ref, Ref)]
        self._fetch_local, self._sleeper = fetch_local, Sleeper()
        self._next_ray_poll = Deadline(0)

    def _note_change(self, ref: Ref[Any]) -> None:
        self._changed.append(ref)
        self._sleeper.wake()

    def _ready_of_ours(self) -> list[Any]:
        ready = []
        for _ in range(len(self._changed)):
            ref = self._changed.popleft()
            if slot := ref._poll_pending():
                self._watched[ref] = SlotChange(slot).watch(
                    functools.partial(self._note_change, ref)
                )
            else:
                self._watched.pop(ref, None)
                ready.append(ref)
        return ready

    def _ready_of_ray(self, count: int, timeout: float | None) -> list[Any]:
        if not self._of_ray:
            return []
        ready: list[Any]
        ready, self._of_ray = ray.wait(
            self._of_ray, num_returns=count, timeout=timeout, fetch_local=self._fetch_local
        )
        return ready

    def wait(self, deadline: Deadline) -> list[Any]:
        """Returns those that have become ready, or none at the deadline."""
        while True:
            ready = self._ready_of_ours()
            if self._next_ray_poll.passed() or not ready:
                ready += self._ready_of_ray(len(self._of_ray), 0)
                self._next_ray_poll = Deadline(_RAY_POLL_SECONDS)
            if ready or deadline.passed():
                return ready
            if not self._watched:
                return self._ready_of_ray(1, deadline.remaining())
            longest = _RAY_POLL_SECONDS if self._of_ray else None
            self._sleeper.sleep(Deadline(deadline.remaining(longest)))

    def close(self) -> None:
        for unwatch in self._watched.values():
            unwatch()
        self._watched.clear()
        self._changed.clear()
        self._of_ray = []
