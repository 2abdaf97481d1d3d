"""What a driver and an actor's agent say to each other.

Only the first contact is a Ray call. The rest uses a connection, which works while the actor is
busy, and whose end tells either side that the other has died.
"""

from dataclasses import dataclass, field
from typing import Any

from cgraph.accelerators import StandIn
from cgraph.codec.failure import Failure
from cgraph.codec.frames import Flat
from cgraph.compiler.placement import Place
from cgraph.insight.status import ActorStatus
from cgraph.ir.plan import DeviceGroup, HostGroup, Link, Program
from cgraph.process.connection import Request
from cgraph.process.network import Network
from cgraph.process.service import Address

# A link's key is its graph's tag and its number. Tags start at 1.
CONTROL_KEY = (0, 0)
INBOX_KEY = (0, 1)

GRACE_SECONDS = 5.0  # how long teardown waits for submitted executions

# Direct calls are loaded as a graph is, with these two links.
CALLS_LINK, ANSWERS_LINK = range(2)
MOST_TAGS = 2**31 - 1
STREAM = 0  # in place of a call's number of results
WINDOW = 32  # a stream's credit. Each item spends 1, and its reader grants it back
HEAVY = WINDOW // 2  # what an item spends that is large, or on a device

CallKey = str | tuple[str, int]  # a method, and its number of results unless that is 1
CallMessage = tuple[CallKey, tuple[Any, ...], dict[str, Any]]


def parse_key(key: CallKey) -> tuple[str, int]:
    return (key, 1) if isinstance(key, str) else key


def credit_tag(tag: int) -> int:
    """Of the inbox's messages that grant a stream credit: its call's number, and how much."""
    return tag + MOST_TAGS


@dataclass(frozen=True)
class Invitation:
    """The argument of the Ray call, whose result is Welcome or Occupied."""

    driver: str
    session: int
    lane: int  # 0, or the tag of an unordered graph, which has the session to itself
    secret: bytes = field(repr=False)
    network: Network
    tag: int
    stand_in: StandIn
    is_graph: bool = False  # or else it is for direct calls, which need none of the rest
    peers: dict[int, Any] = field(default_factory=dict)  # the actors that it writes to, by party
    kept: Any = None  # the refs and handles among the constants, which Ray must see us pass
    uses_devices: bool = False


@dataclass(frozen=True)
class Welcome:
    address: Address
    place: Place
    pid: int


@dataclass(frozen=True)
class Occupied:
    """The actor still serves an earlier session, which may be about to end."""

    by_other_driver: bool
    call: str | None  # what its loop is finishing, if that session is over
    stuck: bool


@dataclass(frozen=True)
class Assignment:
    """One actor's share of a plan."""

    party: int
    program: Program
    links: dict[int, Link]
    names: dict[int, str]  # by party
    addresses: dict[int, Address]  # by party
    constants: Flat
    groups: dict[int, DeviceGroup]
    host_groups: dict[int, HostGroup]
    communicators: dict[int, Flat]  # by group: the user's, and the members
    overlap: bool
    network: Network  # the driver's


# From the driver.


@dataclass
class Load(Request[Failure | Flat | None]):
    """An actor with device groups replies with the ids of those that it leads."""

    tag: int
    assignment: Assignment
    lead: int | None  # the link whose messages start executions, in place of tickets


class JoinGroups(Request[Failure | None]):
    """Goes by the inbox, with all the ids."""


@dataclass
class ResumeTickets:
    number: int  # the first execution that is sure to have one


@dataclass
class Unload(Request[bool]):
    """The reply says whether the driver has handles to claim."""

    tag: int
    patience: float  # until a call that is still running counts as stuck


@dataclass
class AskStatus(Request[tuple[ActorStatus, dict[int, int]] | None]):
    """The reply also has the number of messages that have passed each of the actor's ends."""

    tag: int
    submitted: int  # an actor that gets no tickets cannot tell whether work is due, or since when
    busy_seconds: float


@dataclass
class AskBusy(Request[float | None]):
    """The reply is the seconds that the graph's methods have taken."""

    tag: int


@dataclass
class Cancel(Request[frozenset[int]]):
    """A graph's calls in this execution wait for a Verdict. The reply has those that have started.

    Calls go by their first result. A direct call needs no verdict.
    """

    tag: int
    number: int


@dataclass
class Verdict:
    tag: int
    number: int
    spared: frozenset[int]


@dataclass
class Grant:
    """A stream's credit, when it must not wait in the inbox."""

    tag: int
    number: int
    credit: int


@dataclass
class Release:
    """Nothing will read this held result again."""

    tag: int
    key: bytes


class AskClock(Request[int]):
    pass


@dataclass
class Record(Request[Any]):
    """Turning it off gives the rows."""

    tag: int
    on: bool


# From an actor.


@dataclass(frozen=True)
class Stuck:
    call: str | None  # one that has outlived its graph's teardown, or None once it has returned


@dataclass(frozen=True)
class LinkLost:
    tag: int
    link: int
    reason: str


@dataclass(frozen=True)
class TransportLost:
    """Like a lost link, it may only be the first sign of a death."""

    tag: int
    text: str


@dataclass(frozen=True)
class LoopFailed:
    tag: int
    text: str


@dataclass(frozen=True)
class ExecutionFailed:
    """The failure also travels down the graph, where a peer that waits may hold it up."""

    tag: int
    number: int
    failure: Failure


@dataclass(frozen=True)
class Holding:
    """An answer has been written whose result waits at the actor."""

    tag: int


@dataclass(frozen=True)
class PromiseBroken:
    tag: int
    failure: Failure
