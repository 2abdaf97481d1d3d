"""A member's connections to the rest of its named group, which show who has left or died."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cgraph.channels import Closed, links
from cgraph.comm.executions import Failures
from cgraph.comm.host import HostGroup
from cgraph.comm.pairing import PairingGroup, Unpaired
from cgraph.errors import ClosedByDeathError, GraphClosedError
from cgraph.process.connection import TICK_SECONDS, Connection, Fate, readable
from cgraph.process.state import spawn

_PATIENCE_SECONDS = 1.0
_FLUSH_SECONDS = 10.0  # a rank that has agreed to take a tensor is already reading it


@dataclass(frozen=True)
class _Published:
    key: str
    value: bytes


@dataclass(frozen=True)
class _Failed:
    latest: dict[str, int]
    sent: int  # messages on the link so far, which this may overtake


class Peers:
    def __init__(
        self,
        name: str,
        rank: int,
        connections: dict[int, Connection],
        sockets: dict[int, socket.socket],
        on_loss: Callable[[], None],
    ) -> None:
        """The sockets become the host group's links. Callers read those themselves."""
        self._name, self._connections, self._on_loss = name, connections, on_loss
        self._ends = {peer: links.open_stream(proven) for peer, proven in sockets.items()}
        self.host = PairingGroup(rank, self._ends)
        self._changed = threading.Condition()
        self._published: dict[str, bytes] = {}
        self._loss: str | None = None
        self._is_leaving = False
        self._ended = threading.Event()

    def start(self, on_tick: Callable[[], None]) -> None:
        self._thread = spawn("group", self._listen, on_tick)

    def _listen(self, on_tick: Callable[[], None]) -> None:
        live = self._connections.copy()
        while not self._ended.wait(0 if live else TICK_SECONDS):
            if live:
                readable(live.values(), TICK_SECONDS)
            live = {peer: connection for peer, connection in live.items() if self._hear(peer)}
            self.host.tend()
            on_tick()

    def _hear(self, peer: int) -> bool:
        """Returns whether the connection is still open."""
        connection = self._connections[peer]
        try:
            while message := connection.receive(0):
                with self._changed:
                    if isinstance(message, _Published):
                        self._published[message.key] = message.value
                    elif isinstance(message, _Failed):
                        self.host.reported[peer] = message.latest, message.sent
                    self._changed.notify_all()
        except Closed as closed:
            if connection.fate in (Fate.DIED, Fate.UNREACHABLE) and not self._is_leaving:
                self.lose(f"rank {peer} has died or cannot be reached ({closed.args[0]})")
            return False
        return True

    def lose(self, reason: str) -> None:
        """Breaks the group here. Hanging up breaks it for the others too."""
        with self._changed:
            self._loss = self._loss or reason
            self._changed.notify_all()
        self._hang_up()
        self._on_loss()

    def disown(self) -> None:
        self._changed = threading.Condition()
        self._loss = "it belongs to the process that this one was forked from"

    def _hang_up(self) -> None:
        self._ended.set()
        for connection in self._connections.values():
            connection.close()
        for end in self._ends.values():
            end.shutdown()

    def has_lost(self, *peers: int) -> bool:
        fates = (self._connections[peer].fate for peer in peers if peer in self._connections)
        return bool(self._loss) or Fate.LEFT in fates

    def is_broken(self) -> bool:
        return self._is_leaving or self.has_lost(*self._connections)

    def check(self, *needed: int) -> None:
        if self._loss:
            raise ClosedByDeathError(
                f"The collective group {self._name!r} is broken: {self._loss}. "
                "Destroy it, and make it again."
            )
        if self._is_leaving or self.has_lost(*needed):
            raise GraphClosedError(
                f"The collective group {self._name!r} has been destroyed. Make it again."
            )

    @contextlib.contextmanager
    def talking_to(self, peers: Sequence[int]) -> Iterator[HostGroup]:
        """A link that closes is explained by its connection, a moment later."""
        self.check(*peers)
        try:
            yield self.host
            return
        except Unpaired as unpaired:
            if not unpaired.is_in_step:
                self.lose(f"a graph's method failed on rank {unpaired.rank}, in a call with others")
                self.check()
            raise RuntimeError(
                f"Rank {unpaired.rank} of the group {self._name!r} takes no part in this execution "
                "of the graph: one of its methods failed or was skipped, or it made fewer calls. "
                "The group and the graph go on."
            ) from None
        except Closed as closed:
            reason = f"its link to another rank failed ({closed.args[0]})"
        with self._changed:
            explained = self._changed.wait_for(
                lambda: self._is_leaving or self.has_lost(*peers), _PATIENCE_SECONDS
            )
        if not explained:
            self.lose(reason)
        self.check(*peers)

    def report_failures(self) -> None:
        for peer, connection in self._connections.items():
            connection.send(_Failed(Failures.get().latest, self._ends[peer].sent))

    def publish(self, key: str, value: bytes) -> None:
        self._published[key] = value
        for connection in self._connections.values():
            connection.send(_Published(key, value))

    def await_key(self, key: str) -> bytes:
        with self._changed:
            while key not in self._published:
                self.check(*self._connections)
                self._changed.wait()
        return self._published[key]

    def leave(self) -> None:
        """Gives the others a moment to finish their side of the last operation."""
        for end in self._ends.values():
            links.flush(end, _FLUSH_SECONDS)
        self._is_leaving = True
        for peer, connection in self._connections.items():
            connection.say_goodbye()
            self._ends[peer].shutdown()
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: all(map(self.has_lost, self._connections)), _PATIENCE_SECONDS
            )
        self._hang_up()
        self._thread.join()
        self.host.close()
