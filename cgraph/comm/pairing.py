"""Keeps a call that a graph's method makes from pairing with one of another execution.

Each message is stamped with its execution, if it has one, and lists the latest execution of each
graph in which a method of its rank has failed or was skipped. Two ranks judge the same two
messages by the same rule, so they agree on whether those pair.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from cgraph.channels import End
from cgraph.comm.executions import Execution, Failures, current_execution
from cgraph.comm.host import HostGroup

_LOOK_SECONDS = 0.05

Stamp = tuple[Execution | None, dict[str, int]]  # an execution, and the failures


class Unpaired(Exception):
    """A rank will make no call in this execution."""

    def __init__(self, rank: int, is_in_step: bool = True) -> None:
        self.rank = rank
        self.is_in_step = is_in_step  # unless a rank outside the execution has taken our message


def _has_passed(stamp: Stamp, execution: Execution | None) -> bool:
    if not execution:
        return False
    (graph, number), (present, failures) = execution, stamp
    is_ahead = present is not None and present[0] == graph and present[1] > number
    return is_ahead or failures.get(graph, -1) >= number


class PairingGroup(HostGroup):
    def __init__(self, rank: int, ends: dict[int, End]) -> None:
        super().__init__(rank, len(ends) + 1, ends, ends)
        self._early: dict[int, Any] = {}  # by peer: a message for a later call
        # By peer: its failures, as its connection brought them, and the messages sent by then.
        self.reported: dict[int, tuple[dict[str, int], int]] = {}

    def share(self, value: Hashable, peers: Sequence[int] | None = None) -> dict[int, Any]:
        mine = current_execution(), Failures.get().latest
        if _has_passed(mine, mine[0]):
            raise Unpaired(self.rank)
        peers = self._others if peers is None else peers
        for peer in peers:
            self._senders[peer].send((mine, value))
        heard = {peer: self._pair(peer, mine) for peer in peers}
        for peer in (peer for peer, message in heard.items() if message is None):
            raise Unpaired(peer, all(m[0][0] == mine[0] for m in heard.values() if m))
        values = {peer: message[1] for peer, message in heard.items()} | {self.rank: value}
        return dict(sorted(values.items()))

    def _pair(self, peer: int, mine: Stamp) -> Any:
        """Returns the peer's message for this call, or None if there will be none."""
        while message := self._early.pop(peer, None) or self._await(peer, mine[0]):
            is_stale = _has_passed(mine, message[0][0])
            if _has_passed(message[0], mine[0]):
                self._early[peer] = None if is_stale else message
                return None
            if not is_stale:
                return message
        return None

    def _await(self, peer: int, execution: Execution | None) -> Any:
        receiver = self._receivers[peer]
        while True:
            try:
                return receiver.receive(_LOOK_SECONDS if execution else None)
            except TimeoutError:
                failures, sent = self.reported.get(peer, ({}, 0))
                if receiver.end.count >= sent and _has_passed((None, failures), execution):
                    return None
