"""The owner of all that is process-wide, with the one hook for a fork and the one for shutdown."""

import _thread
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from cgraph.process.waking import SafeFuture

S = TypeVar("S", bound="ProcessLocal")

_instances: "dict[type, Any]" = {}
_parents: "list[Any]" = []  # never freed, as a finaliser might act on what the parent still uses
no_fork = threading.RLock()  # a fork waits for whoever holds this


class ProcessLocal:
    """The base of per-process singletons, which `get` makes on first use.

    Making one must start nothing, as two threads may do so at once.
    """

    is_inherited = False  # or else the child of a fork starts with a new one

    @classmethod
    def get(cls: type[S]) -> S:
        instance: S = _instances.get(cls) or _instances.setdefault(cls, cls())
        return instance

    def prepare_to_shut_down(self) -> None:
        """Finishes its work as the process exits, before anything shuts down."""

    def shut_down(self, wait: bool) -> None:
        """Ends what makes no sense without Ray. It stays usable, as Ray may be started again."""

    def disown(self) -> None:
        """Runs in the child of a fork, where the parent's threads are gone."""


def spawn(name: str, target: Callable[..., Any], *args: Any) -> threading.Thread:
    """Starts a thread: a daemon, since a user's method or a dead peer may keep it from ending."""
    thread = threading.Thread(target=target, args=args, name=f"cgraph-{name}", daemon=True)
    if threading.current_thread() is not threading.main_thread():
        thread.start()
        return thread
    # Ctrl-C inside `start` could leave the new thread blocked for ever, so another thread calls it.
    started = SafeFuture[None]()
    _thread.start_new_thread(_start, (thread, started))
    started.result()
    return thread


def _start(thread: threading.Thread, started: SafeFuture[None]) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        started.set_exception(error)
    else:
        started.set_result(None)


def _after_fork() -> None:
    global no_fork
    no_fork = threading.RLock()
    with contextlib.ExitStack() as hooks:  # so that one which fails stops no other
        for cls, instance in list(_instances.items()):
            if not instance.is_inherited:
                _parents.append(_instances.pop(cls))
            hooks.callback(instance.disown)


def shut_down(wait: bool = True) -> None:
    if wait:
        for instance in list(_instances.values()):
            instance.prepare_to_shut_down()
    for instance in list(_instances.values()):
        try:
            instance.shut_down(wait)
        except Exception:
            logging.getLogger("cgraph").exception("%s failed to shut down.", instance)


def shut_down_if_ray_has() -> None:
    """Shuts cgraph down if Ray has been shut down.

    `ray.shutdown()` has no hook, so the threads that it must end call this as they tick.
    """
    if not ray.is_initialized():
        shut_down(wait=False)


os.register_at_fork(
    before=lambda: no_fork.acquire(),
    after_in_parent=lambda: no_fork.release(),
    after_in_child=_after_fork,
)
atexit.register(shut_down)
