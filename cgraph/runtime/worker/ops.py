"""The instructions of a program, as the native loop takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Op(NamedTuple):
    """One instruction. What its fields mean depends on its kind:

    - READ puts the next message of the receiver `target` in `slot`, through `helper` if a buffer.
    - RELAY does the same, but passes plain values through `helper` too.
    - CALL takes the actor lock, and puts `target(*sources)` in `slot`, or else `helper(exception)`.
    - WRITE sends `slot` by the sender `target` if it is plain, and else runs the action `helper`.
    - DROP empties `sources`.
    - AWAIT goes on once the receiver `target` has a message. Like a read, it lets other queues run.
    - OTHER runs the action `helper`.
    """

    kind: int
    helper: Callable[..., Any] | None = None
    target: Any = None
    slot: int = 0
    sources: tuple[int, ...] = ()
    releases_lock: bool = False  # afterwards


def split(result: Any, expected: int) -> tuple[Any, ...]:
    """The results of a method that has this `num_returns`."""
    found = len(result) if hasattr(result, "__len__") else f"one {type(result).__name__}"
    if found != expected:
        raise ValueError(f"The method has num_returns={expected}, but returned {found}.")
    return tuple(item for item, _ in zip(result, range(expected), strict=True))
