"""What a driver and an actor's host say to each other.

Only the first contact is a Ray call. The rest uses a socket, which works while the actor is busy,
and whose end tells either side that the other has died.
"""

from dataclasses import dataclass, field
from typing import Any

from cgraph.channels.listener import Address
from cgraph.channels.network import Network
from cgraph.compiler.placement import Place
from cgraph.plan import Group, Link, Program, Team

# A link's key is its graph's tag and its number. Tags start at 1.
CONTROL_KEY = (0, 0)
INBOX_KEY = (0, 1)

GRACE_SECONDS = 5.0  # how long teardown waits for submitted executions


def lifeline_number(group: int, dialler: int) -> int:
    """For the key of a lifeline, above all links' numbers."""
    return (group + 1) << 32 | dialler


@dataclass(frozen=True)
class Invitation:
    driver: str
    session: str
    secret: bytes = field(repr=False)
    network: Network
    tag: int
    peers: dict[int, Any]  # by party: the Ray handles of the actors that this one writes to
    kept: Any  # the refs and handles among the constants, which Ray must see us pass
    uses_devices: bool
    mock: str  # which stand-in for a GPU the driver asks for, if any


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
    constants: tuple[int, bytearray]  # a frame's kind and bytes
    groups: dict[int, Group]
    teams: dict[int, Team]
    communicators: dict[int, tuple[int, bytearray]]  # by group: the user's, and the members
    overlap: bool
    network: Network  # the driver's
