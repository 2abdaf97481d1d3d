"""What a reader asks of a producer.

Requests go over a connection. Their answers may be large, so they come in order over a link beside
it. Each answer is a value, or an exception.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

REQUESTS, ANSWERS = range(2)  # the second half of a connection's key
ANSWERS_IN_FLIGHT = 4
PROMPT_SECONDS = 0.05  # how long a pull waits for its device, before it goes by the host

Piece = tuple[int, slice | None]  # a tensor, and some of its rows or all of it


@dataclass(frozen=True)
class PullRequest:
    key: bytes  # of the ref


@dataclass(frozen=True)
class ReadPieces(PullRequest):
    """Answered with tensors on the host."""

    pieces: list[Piece]


class ReadBlock(PullRequest):
    """Answered with the bytes of a held result's frame. It is a whole pull."""


@dataclass(frozen=True)
class Export(PullRequest):
    """Answered with a Shared, or an error, for each."""

    indices: list[int]
    reader: str


@dataclass(frozen=True)
class SendByNccl(PullRequest):
    """Answered with whether the producer is ready. If so, it sends on hearing `Go`."""

    indices: list[int]
    group: bytes
    rank: int


class Go:
    """A reader may give up at any time before it sends this."""


class EndPull(PullRequest):
    """Answered with whether the tensors have changed."""


@dataclass(frozen=True)
class Expired:
    """From the producer: exports that the reader must drop."""

    numbers: list[int]


class Changed(Exception):
    """A ref's tensors had been changed in place before its pull began."""


class Freed(LookupError):
    """The producer no longer has it."""


class Shared(NamedTuple):
    """Where a tensor lies in GPU memory that its producer has exported."""

    storage: int
    export: Any  # None if the reader has had it
    is_kept: bool  # mapped, after this pull
    offset: int
    strides: tuple[int, ...]
    is_conjugated: bool
    is_negated: bool
