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

Graph = tuple[str, int]  # a driver, and its tag for the graph

_lock = threading.RLock()
_meetings: dict[Graph, dict[bytes, list[Any]]] = {}
_for_driver: dict[Graph, dict[bytes, list[Any]]] = {}


def _call(actor: Any, *args: Any) -> None:
    # If the actor or Ray has gone, the graph is failing anyway.
    with contextlib.suppress(Exception):
        if ray.is_initialized():  # or the call would start a new cluster
            actor.__ray_call__.remote(*args)


def begin(graph: Graph) -> None:
    with _lock:
        _meetings[graph], _for_driver[graph] = {}, defaultdict(list)


def end(graph: Graph, driver_lives: bool) -> bool:
    """Returns whether the driver still has handles to claim."""
    with _lock:
        _meetings.pop(graph, None)
        if not (driver_lives and _for_driver.get(graph)):
            _for_driver.pop(graph, None)
        return graph in _for_driver


def send_to_actor(actor: Any, graph: Graph, handles: Handles) -> None:
    _call(actor, hold, graph, handles)


def hold(instance: Any, graph: Graph, handles: Handles) -> None:
    """Runs twice for a message: in Ray's call, and after decoding. The later run lets go."""
    with _lock:
        meetings = _meetings.get(graph, {})
        if meetings.pop(handles.token, None) is None:
            meetings[handles.token] = handles.items


def keep_for_driver(graph: Graph, handles: Handles) -> None:
    with _lock:
        if graph in _meetings:
            _for_driver[graph][handles.token].append(handles.items)


def claim(actor: Any, graph: Graph, tokens: list[bytes] | None) -> None:
    """Called by the driver, once it holds these messages' handles. None claims all that remain."""
    _call(actor, surrender, graph, tokens)


def surrender(instance: Any, graph: Graph, tokens: list[bytes] | None) -> list[Any]:
    with _lock:
        if tokens is None:
            return list(_for_driver.pop(graph, {}).values())
        kept, given = _for_driver.get(graph, {}), []
        for token in filter(kept.__contains__, tokens):
            given.append(kept[token].pop())
            if not kept[token]:
                del kept[token]
        return given
