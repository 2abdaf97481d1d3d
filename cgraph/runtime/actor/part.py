"""One graph's part in one actor: its life cycle, and what its steps share."""

import contextlib
import enum
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from cgraph.channels import Closed, End, links
from cgraph.codec import values
from cgraph.codec.failure import Failure
from cgraph.comm.abort import AbortSignal, GroupClosed
from cgraph.ir.plan import DRIVER
from cgraph.process.gate import Gate
from cgraph.process.state import spawn
from cgraph.runtime import borrowing, protocol
from cgraph.runtime.actor.group_calls import GroupCalls
from cgraph.runtime.actor.links import Links
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.recording import Recording
from cgraph.runtime.borrowing import Borrowed
from cgraph.runtime.lifecycle import Lifecycle

if TYPE_CHECKING:
    from cgraph.comm.group import TensorTransport
    from cgraph.comm.host import HostGroup

Slots = list[Any]  # an execution's values
Action = Callable[[Slots, int], None]  # takes the execution's number too

_CLOSE_SECONDS = 0.5
_MOST_IN_A_NOTICE = 1 << 20  # as all of the driver's graphs here share the connection


class State(enum.Enum):
    CONNECTING = enum.auto()  # its links, on a thread of its own
    JOINING = enum.auto()  # its device groups, on the loop's thread
    RUNNING = enum.auto()
    FAILED = enum.auto()  # the loop has dropped it, and the driver has been told
    UNLOADED = enum.auto()


_JOIN = {State.CONNECTING: State.JOINING}
_RUN = dict.fromkeys((State.CONNECTING, State.JOINING), State.RUNNING)
_FAIL = dict.fromkeys((State.CONNECTING, State.JOINING, State.RUNNING), State.FAILED)
_UNLOAD = dict.fromkeys({*State} - {State.UNLOADED}, State.UNLOADED)


@dataclass(eq=False)
class Part:
    """It must never hold its program: that cycle would pass through C, and never be freed."""

    graph: borrowing.Graph
    assignment: protocol.Assignment
    links: Links
    methods: Methods
    peers: dict[int, Any]
    tell_driver: Callable[[Any], None]
    # Until a device group is joined, its abort signal stands here.
    groups: "dict[int, TensorTransport | AbortSignal]" = field(default_factory=dict)
    host_groups: "dict[int, HostGroup]" = field(default_factory=dict)
    slot: dict[int, int] = field(default_factory=lambda: defaultdict(count().__next__))  # by value
    at_gate: bool = False  # the loop is waiting for an ordinary call to end
    recording: Recording | None = None
    # The inbox, once it may outlive this graph. Blocks that a killed reader had would stay in it.
    withheld: tuple[End, ...] = ()
    _lifecycle: Lifecycle[State] = field(default_factory=lambda: Lifecycle(State.CONNECTING))

    def __post_init__(self) -> None:
        self.group_calls = GroupCalls(self.graph)

    @property
    def name(self) -> str:
        return self.assignment.program.name

    @property
    def tag(self) -> int:
        return self.graph[1]

    def is_unloaded(self) -> bool:
        return self._lifecycle.state is State.UNLOADED

    def start_joining(self) -> bool:
        return self._lifecycle.advance(_JOIN)

    def start_running(self) -> bool:
        return self._lifecycle.advance(_RUN)

    def capture(self, error: BaseException, where: str, unseen: bool = False) -> Failure:
        """Fails the present execution, and tells the driver at once."""
        failure, program = Failure.capture(error, where, unseen), self.group_calls.program()
        room = min(_MOST_IN_A_NOTICE, links.size_limit() // 2)
        with contextlib.suppress(MemoryError):
            brief = failure if len(failure.payload) <= room else failure.abridged(error)
            if program and len(brief.payload) <= room:
                self.tell_driver(protocol.ExecutionFailed(self.tag, program.number, brief))
        return failure

    def fail(self, error: BaseException) -> None:
        """For what escapes a step. After an unload that is no news."""
        if not self._lifecycle.advance(_FAIL):
            return
        numbers = {end: number for number, end in self.links.ends.items()}
        if isinstance(error, Closed) and error.args[1] in numbers:
            self.tell_driver(protocol.LinkLost(self.tag, numbers[error.args[1]], error.args[0]))
        elif isinstance(error, GroupClosed):
            self._lose_transport("another rank closed it")
        else:
            text = "".join(traceback.format_exception(error))
            self.tell_driver(protocol.LoopFailed(self.tag, f"{self.name} failed:\n{text}"))

    def unload(self) -> None:
        """Ends every wait of the loop. Doing it again is harmless, and catches late additions."""
        self._lifecycle.advance(_UNLOAD)
        for end in self.links.own().values():
            end.close()
        # Aborting NCCL may wait for its other ranks, and a user's `destroy` may do anything.
        closers = [spawn("close", _close, group) for group in self._all_groups()]
        for closer in closers:
            closer.join(_CLOSE_SECONDS / len(closers))

    def tend(self) -> None:
        self.group_calls.tend()
        for number, end in self.links.own().items():
            if links.tend(end):
                self.tell_driver(protocol.LinkLost(self.tag, number, str(end.error)))
        for group in self._all_groups():
            try:
                group.tend()
            except Exception as error:
                self._lose_transport(str(error))

    def _all_groups(self) -> "list[TensorTransport | AbortSignal]":
        return [*self.groups.copy().values(), *self.host_groups.copy().values()]

    def _lose_transport(self, reason: str) -> None:
        text = f"The device transport of {self.name} failed: {reason}."
        self.tell_driver(protocol.TransportLost(self.tag, text))

    def slots(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.slot[number] for number in numbers)

    def is_unseen(self, *numbers: int) -> bool:
        return self.assignment.program.unseen.issuperset(numbers)

    def wait_at_gate(self) -> None:
        self.at_gate = True
        Gate.get().wait_and_shut(self.is_unloaded)
        self.at_gate = False

    @contextlib.contextmanager
    def gate_shut(self) -> Iterator[None]:
        self.wait_at_gate()
        try:
            yield
        finally:
            Gate.get().open()

    def lend(
        self, handles: values.Handles, numbers: tuple[int, ...], beyond: tuple[int, ...] = ()
    ) -> None:
        """To the readers of these links, and to the parties beyond them."""
        for reader in (*(self.assignment.links[number].reader for number in numbers), *beyond):
            if reader == DRIVER:
                Borrowed.get().keep_for_driver(self.graph, handles)
            else:
                borrowing.lend(self.peers[reader], self.graph, handles)

    def borrow(self, kind: int, frame: Any) -> None:
        """For a frame with handles, once it has been decoded."""
        Borrowed.get().hold(self.graph, values.decode_handles(kind, frame))


def _close(group: "TensorTransport | AbortSignal") -> None:
    with contextlib.suppress(Exception):  # a transport that has failed may fail to close, too
        group.close()
