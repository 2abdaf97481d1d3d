"""Refuses a wait that could never end, as the thread that waits holds up its own actor."""

import threading
from collections.abc import Iterable

from cgraph.comm.executions import current_execution
from cgraph.compat import handles
from cgraph.runtime.native import ResultSlot
from cgraph.runtime.worker.loop import Loops


def _holds_up_own_actor(blocks: bool) -> bool:
    if Loops.get().runs_this_thread() or current_execution():
        return True
    if handles.is_async_actor():
        is_alone = handles.max_concurrency() == 1
        return (blocks or is_alone) and handles.running_event_loop() is handles.event_loop()
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and handles.runs_one_call_at_a_time()


def unfinished(self_calls: Iterable[ResultSlot]) -> list[ResultSlot]:
    return [slot for slot in self_calls if not slot.poll()]


def check_wait(blocks: bool) -> None:
    """Call before waiting for a direct call to this process's own actor.

    `blocks` is false for an `await`, which lets the event loop go on.
    """
    if _holds_up_own_actor(blocks):
        name = handles.users_class(handles.own_instance()).__name__
        raise RuntimeError(
            f"A method of {name} is waiting for a direct call to its own actor, which cannot run "
            "until that method returns. Call self.method() instead, or get the ref in a later "
            "call. An async method may await it, if it is in no graph and its actor's "
            "max_concurrency is over 1."
        )
