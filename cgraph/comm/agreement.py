"""How ranks agree before any result is made, so that all go ahead or none does.

NCCL hangs on a size mismatch, so it may never see one.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from cgraph.codec.failure import first_failure
from cgraph.comm.host import HostGroup

# By rank: an execution's number, a proposal, and the bytes of a small tensor or None.
Gathered = dict[int, tuple[int, Any, Any]]


class Disagreement(Exception):
    """The ranks proposed different things for one collective."""

    def __init__(self, proposals: dict[int, Any]) -> None:
        self.proposals = proposals  # each different one, by a rank that made it


def agree(
    host: HostGroup,
    number: int,
    mine: Hashable,
    peers: Sequence[int] | None = None,
    payload: bytearray | None = None,
) -> tuple[Any, bool, Gathered]:
    """Returns what all propose for this execution, and whether some abstained with None.

    If any rank proposes a failure, all get that. `peers` defaults to every other rank.
    """
    gathered = host.share((number, mine, payload), peers)
    for their_number, proposal, _ in gathered.values():
        if their_number != number or proposal != mine:
            return *_decide(gathered, number), gathered
    return mine, False, gathered


def _decide(gathered: Gathered, number: int) -> tuple[Any, bool]:
    proposals = {}
    for rank, (their_number, proposal, _) in gathered.items():
        if their_number != number:
            raise RuntimeError(f"Rank {rank} is in execution {their_number}, not {number}.")
        if proposal is not None:
            proposals[rank] = proposal
    agreed, *others = proposals.values()
    failure = first_failure(proposals.values())
    if not failure and others.count(agreed) < len(others):
        raise Disagreement(proposals)
    return failure or agreed, len(proposals) < len(gathered)
