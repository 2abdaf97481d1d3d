"""An actor's side of cancelling an execution.

Its calls are first frozen, so that the driver can learn from all actors which have started. The
driver's verdict then says which of the others must still run.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait

_LOOK_SECONDS = 0.05


class Verdicts:
    def __init__(self) -> None:
        self._spared: dict[int, Future[frozenset[int]]] = {}  # calls, by their first result

    def __bool__(self) -> bool:
        return bool(self._spared)

    def freeze(self, number: int) -> None:
        self._spared.setdefault(number, Future())

    def hear(self, number: int, spared: frozenset[int]) -> None:
        if (verdict := self._spared.get(number)) and not verdict.done():
            verdict.set_result(spared)

    def forget_before(self, number: int) -> None:
        for earlier in [each for each in self._spared.copy() if each < number]:
            del self._spared[earlier]

    def skips(self, number: int, call: int, give_up: Callable[[], bool]) -> bool:
        if not (verdict := self._spared.get(number)):
            return False
        while not wait([verdict], _LOOK_SECONDS).done:
            if give_up():
                return True
        return call not in verdict.result()
