"""What is known to come before what, as vector clocks, and the errors when nothing says.

Work runs as soon as its stream is free, so timing shows few races. These checks need no timing:
an access is safe only if a stream, an event or a wait of the host orders it after the last one.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

Clock = dict[int, int]  # how many operations of each stream are known to be complete

_MOST_ACCESSES = 64  # remembered for a block. Forgetting one can only miss a race

lock = threading.RLock()  # the device does one thing at a time
counts: Counter[str] = Counter()
host: Clock = {}  # what some thread of this process has waited for
_effects: list[tuple[int, int, Callable[[], None]]] = []


class RaceError(AssertionError):
    """Two operations that need an order have none.

    On a GPU, this would read or leave garbage some of the time.
    """


class Access(NamedTuple):
    """A read or write of a range of a block's bytes, by one stream."""

    stream: int
    start: int
    end: int
    writes: bool


Ledger = dict[Access, tuple[int, str]]  # each one's place in its stream, and its operation


def merge(into: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        if tick > into.get(stream, 0):
            into[stream] = tick


def when_seen(stream: int, tick: int, effect: Callable[[], None]) -> None:
    """Calls `effect` once the host knows that this operation is complete."""
    _effects.append((stream, tick, effect))


def observe(clock: Clock) -> None:
    with lock:
        merge(host, clock)
        due = [entry for entry in _effects if entry[1] <= host.get(entry[0], 0)]
        _effects[:] = [entry for entry in _effects if entry[1] > host.get(entry[0], 0)]
        for *_, effect in due:
            effect()


def forget(ledger: Ledger, complete: Clock) -> None:
    for access, (tick, _) in list(ledger.items()):
        if tick <= complete.get(access.stream, 0):
            del ledger[access]


def check(ledger: Ledger, access: Access, clock: Clock, name: str) -> None:
    """Records an access, or raises RaceError if nothing orders it after one that it clashes with.

    `clock` is that of the operation which makes the access.
    """
    for other, (tick, other_name) in ledger.items():
        clashes = access.writes or other.writes
        overlaps = access.start < other.end and other.start < access.end
        if clashes and overlaps and tick > clock.get(other.stream, 0):
            raise RaceError(
                f"{name} {'writes' if access.writes else 'reads'} memory that {other_name} "
                f"{'writes' if other.writes else 'reads'} on another stream, and nothing orders "
                "the two. Use wait_stream or wait_event, and record_stream if it was freed since."
            )
    ledger.pop(access, None)
    ledger[access] = clock[access.stream], name
    if len(ledger) > _MOST_ACCESSES:
        del ledger[next(iter(ledger))]
