"""A state that only moves forward."""

from collections.abc import Mapping
from typing import Generic, TypeVar

S = TypeVar("S")


class Lifecycle(Generic[S]):
    """It takes no lock, so any thread, finaliser or signal handler may advance it."""

    def __init__(self, first: S) -> None:
        self._first = first
        self._after: dict[S, list[S]] = {}  # whoever writes a state's entry first has left it

    @property
    def state(self) -> S:
        state = self._first
        while state in self._after:
            [state] = self._after[state]
        return state

    def advance(self, moves: Mapping[S, S]) -> bool:
        """Makes the move from the present state, if there is one. No state may come twice."""
        while (state := self.state) in moves:
            mine = [moves[state]]
            if self._after.setdefault(state, mine) is mine:
                return True
        return False
