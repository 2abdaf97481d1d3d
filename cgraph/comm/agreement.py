"""How ranks agree before any result is made, so that all go ahead or none does.

NCCL hangs on a size mismatch, so it may never see one.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from cgraph.codec.failure import first_failure
from cgraph.comm.host import HostGroup

# By rank: an execution's number, a proposal, and the bytes of a small tensor or None.
Heard = dict[int, tuple[int, Any, Any]]


class Disagreement(Exception):
    def __init__(self, proposals: dict[int, Any]) -> None:
        self.proposals = proposals  # each different one, by a rank that made it


def agree(
    host: HostGroup,
    number: int,
    mine: Hashable,
    peers: Sequence[int] | None = None,
    payload: bytearray | None = None,
) -> tuple[Any, bool, Heard]:
    """Returns what all propose for this execution, and whether some abstained with None.

    If any rank proposes a failure, all get that. `peers` defaults to every other rank.
    """
    heard = host.share((number, mine, payload), peers)
    for their_number, proposal, _ in heard.values():
        if their_number != number or proposal != mine:
            return *_settle(heard, number), heard
    return mine, False, heard


def _settle(heard: Heard, number: int) -> tuple[Any, bool]:
    proposals = {}
    for rank, (their_number, proposal, _) in heard.items():
        if their_number != number:
            raise RuntimeError(f"Rank {rank} is in execution {their_number}, not {number}.")
        if proposal is not None:
            proposals[rank] = proposal
    agreed, *others = proposals.values()
    failure = first_failure(proposals.values())
    if not failure and others.count(agreed) < len(others):
        raise Disagreement(proposals)
    return failure or agreed, len(proposals) < len(heard)
