"""The native channels. A timeout is in seconds: None waits for ever, and 0 polls."""

from collections.abc import Callable, Sequence
from typing import Any, final

CARGO_BYTES: int
HEADER_SIZE: int
INLINE_LIMIT: int
KIND_CARGO: int
KIND_NOTED: int
RING_ALIGN: int
RING_OVERHEAD: int
STEP_CALL: int
STEP_DROP: int
STEP_OTHER: int
STEP_READ: int
STEP_RELAY: int
STEP_WRITE: int

class Closed(Exception):
    """A link carries no more messages. The arguments are the reason and the End."""

@final
class Parcel:
    """A message's bytes, writable. A pool block goes back when its parcel is freed."""

    kind: int
    size: int
    cargo: dict[int, Parcel] | None  # with KIND_CARGO: what `consign` moved
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Cell:
    """The place for a reply. `End.collect` fills an end's cells in order."""

    value: Any  # unset until the reply comes
    kept: Any  # anything that must live as long as the cell
    end: End | None  # None once the cell is filled, or its end has closed
    index: int  # `end.count` when it is filled
    number: int
    def wait(self, timeout: float | None, /) -> bool:
        """Collects up to this cell. False means a timeout or a dead link."""

@final
class End:
    """One end of a ring or a socket. Reading gives a plain value itself, and else a Parcel."""

    shared: bool  # a ring
    closed: bool  # on this side
    error: str | None  # why the link failed
    tag: int  # of the last message read
    number: int  # of the last message read
    quiet_tag: int  # the graph whose tickets, after the first, are left out
    duplex: bool  # a write to a peer that has left does not keep its last messages from being read
    count: int  # messages read
    sent: int  # messages written
    expected: int  # cells made
    noted: list[Cell]  # collected cells whose kind has KIND_NOTED
    def read(self, timeout: float | None, /) -> Any:
        """Returns the next message, or raises TimeoutError or Closed."""
    def expect(self, number: int, /) -> Any:
        """Waits for the next message. One of another execution fails the link."""
    def collect(self, count: int, timeout: float | None, /) -> bool:
        """Moves messages to their cells until `count` have been read in all."""
    def poke(self) -> None:
        """Makes a dispatcher that waits on this ring look again."""
    def loan(self, size: int, /) -> Parcel:
        """Takes a block of a ring's pool, to fill and then write."""
    def consign(self, parts: list[Any], /) -> tuple[bytes, dict[int, Parcel]] | None:
        """Picks the slices among `parts` whose blocks nothing else refers to, if there are any.

        Returns a manifest to end the message with, and those slices by their indices.
        """
    def trim(self, age: float, /) -> None:
        """Frees the pool's blocks that have been spare for this many seconds."""
    def check_silence(self) -> bool:
        """Call a few times a second. Fails a stream, once, that is silent beyond its patience."""
    def traffic(self) -> tuple[int, int]:
        """Returns the bytes taken from the link so far, and the bytes waiting in it."""
    def has_backlog(self) -> bool:
        """Whether closing now would drop messages that a slow socket has yet to take."""
    def fileno(self) -> int: ...
    def close(self) -> None:
        """Wakes all who wait, on both sides. Parcels stay valid."""

@final
class Port:
    """Writes one message to each of `ends`, all or none, under the next execution number.

    A write returns one cell for each of `replies`. It returns None, and writes nothing, if a ring
    is full, `depth` executions await replies, or the port is stopped. Ordered ports of one process
    never interleave.
    """

    ends: tuple[End, ...]
    replies: tuple[End, ...]
    limit: int  # the most bytes that go inline
    count: int  # executions written
    stopped: bool
    def __init__(
        self,
        ends: Sequence[End],
        limit: int,
        *,
        sources: list[int] = ...,
        arity: int = 1,
        replies: Sequence[End] = (),
        depth: int = ...,
        tag: int = 0,
        ordered: bool = False,
    ) -> None: ...
    def send(self, *values: object) -> tuple[Cell, ...] | None:
        """Writes values[sources[i]] to ends[i], or None for a negative source.

        Also returns None unless every value is plain and within the limit.
        """
    def write(self, messages: list[Any], /) -> tuple[Cell, ...] | None:
        """Each message is what `pack` gave, (kind, [buffers]), or (kind, loan).

        A third item is the slices that `consign` picked, whose blocks now pass to the reader.
        """
    def wait_room(self, timeout: float | None, /) -> None:
        """Waits a while for the ring that was full at the last write."""

class Script:
    """What an actor does in each execution. See `runtime/actor/steps.py` for the steps.

    The first step takes its message from the dispatcher. Slots start as `blank`. A call with an
    argument of the class `failure` goes to `skip` instead. `gate` is the flags of `gate.py`.
    """

    number: int  # of the execution under way, or else of the next
    position: int  # of the step under way, or -1
    recorder: Callable[[int, int], None] | None  # told each finished position, and the number
    stopped: bool  # no further step runs
    def __init__(
        self,
        steps: tuple[Any, ...],
        blank: tuple[Any, ...],
        failure: type,
        skip: Callable[..., Any],
        gate: bytearray | None,
        wait_at_gate: Callable[[], None],
        announce_gate: Callable[[], None],
        /,
    ) -> None: ...

class Dispatcher:
    """From execution 1 until `follow_until`, a message on `lead` starts `follower`, unticketed."""

    current: Any  # the script that is running, or that has just raised
    follower: Any
    lead: End | None
    follow_until: int
    def serve(self, inbox: End, scripts: dict[int, Any], /) -> None:
        """Runs the script of each message's tag, until the inbox closes or a script raises."""

def create_ring_file(capacity: int, /) -> int:
    """Makes unnamed memory, which vanishes with its last user however that user ends."""

def open_ring(fd: int, capacity: int, reads: bool, courier: int = -1, /) -> End:
    """Takes over the descriptors, even on failure. Cargo needs a Unix socket as its courier."""

def open_stream(fd: int, size_limit: int, heartbeat: float, patience: float, /) -> End:
    """Takes over the descriptor, even on failure. 0 turns a heartbeat or patience off."""

def pack(value: object, limit: int, /) -> bytes | None:
    """Encodes a small value of built-in types."""

def unpack(data: bytes, /) -> Any: ...
def borrow(owner: object, address: int, size: int, /) -> Parcel:
    """Exposes memory that stays valid while its owner lives."""

def unhook(parts: list[Any], /) -> bool:
    """Replaces each view into a large block by a slice, which refers to the block alone."""
