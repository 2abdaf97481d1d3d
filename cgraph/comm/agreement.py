"""How ranks agree before any tensor moves, so that all go ahead or none does.

Gloo aborts the process on a size mismatch, and NCCL hangs, so neither may ever see one.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from cgraph.codec.failure import first_failure
from cgraph.comm.host import HostGroup


class Disagreement(Exception):
    def __init__(self, proposals: dict[int, Any]) -> None:
        self.proposals = proposals  # each different one, by a rank that made it


def agree(
    host: HostGroup, number: int, mine: Hashable, peers: Sequence[int] | None = None
) -> tuple[Any, bool]:
    """Returns what all propose for this execution, and whether some abstained with None.

    If any rank proposes a failure, all get that. `peers` defaults to every other rank.
    """
    heard, proposals = host.share((number, mine), peers), {}
    for rank, (their_number, proposal) in heard.items():
        if their_number != number:
            raise RuntimeError(f"Rank {rank} is in execution {their_number}, not {number}.")
        if proposal is not None:
            proposals[rank] = proposal
    agreed, *others = proposals.values()
    failure = first_failure(proposals.values())
    if not failure and others.count(agreed) < len(others):
        raise Disagreement(proposals)
    return failure or agreed, len(proposals) < len(heard)
