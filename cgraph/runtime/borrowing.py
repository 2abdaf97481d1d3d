"""Keeps the ObjectRefs and actor handles inside a message alive, and no longer than that.

Ray counts only the references that it has carried itself. So a message with handles also sends
them through a Ray call, off the critical path: to an actor as an argument of `hold`, and to the
driver as the result of `surrender`. The reader can use them at once, as the writer holds on.
"""

import contextlib
import threading
from collections import defaultdict
from typing import Any

import ray

from cgraph.codec.values import Handles
from cgraph.process.state import ProcessLocal
from cgraph.runtime.protocol import Key


class Borrowed(ProcessLocal):
    """An actor's handles, by attachment and by their message's token."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[Key, dict[bytes, list[Any]]] = {}
        self._for_driver: dict[Key, dict[bytes, list[Any]]] = {}

    def begin(self, key: Key) -> None:
        with self._lock:
            self._held[key], self._for_driver[key] = {}, defaultdict(list)

    def end(self, key: Key, driver_lives: bool) -> bool:
        """Returns whether the driver still has handles to claim."""
        with self._lock:
            self._held.pop(key, None)
            if not (driver_lives and self._for_driver.get(key)):
                self._for_driver.pop(key, None)
            return key in self._for_driver

    def hold(self, key: Key, handles: Handles) -> None:
        """Runs twice for a message: in Ray's call, and after decoding. The later run lets go."""
        with self._lock:
            held = self._held.get(key, {})
            if held.pop(handles.token, None) is None:
                held[handles.token] = handles.items

    def keep_for_driver(self, key: Key, handles: Handles) -> None:
        with self._lock:
            if key in self._held:
                self._for_driver[key][handles.token].append(handles.items)

    def surrender(self, key: Key, tokens: list[bytes] | None) -> list[Any]:
        with self._lock:
            if tokens is None:
                return list(self._for_driver.pop(key, {}).values())
            kept, given = self._for_driver.get(key, {}), []
            for token in filter(kept.__contains__, tokens):
                given.append(kept[token].pop())
                if not kept[token]:
                    del kept[token]
            return given


def _run(instance: Any, method: Any, *args: Any) -> Any:
    return method(Borrowed.get(), *args)


def _call(actor: Any, *args: Any) -> None:
    # If the actor or Ray has gone, the graph is failing anyway.
    with contextlib.suppress(Exception):
        if ray.is_initialized():  # or the call would start a new cluster
            actor.__ray_call__.remote(_run, *args)


def lend(actor: Any, key: Key, handles: Handles) -> None:
    _call(actor, Borrowed.hold, key, handles)


def claim(actor: Any, key: Key, tokens: list[bytes] | None) -> None:
    """Called by the driver, once it holds these messages' handles. None claims all that remain."""
    _call(actor, Borrowed.surrender, key, tokens)
