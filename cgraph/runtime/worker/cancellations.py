"""An actor's side of cancelling an execution.

Its calls are first frozen, so that the driver can learn from all actors which have started. The
driver's commit then says which of the others must still run.
"""

from collections.abc import Callable

from cgraph.process.waking import SafeFuture

_LOOK_SECONDS = 0.05


class Cancellations:
    """Tracks the calls that must still run in each execution that is being cancelled."""

    def __init__(self) -> None:
        self._must_run: dict[int, SafeFuture[frozenset[int]]] = {}  # calls, by their first result

    def __bool__(self) -> bool:
        return bool(self._must_run)

    def freeze(self, number: int) -> None:
        self._must_run.setdefault(number, SafeFuture())

    def commit(self, number: int, must_run: frozenset[int]) -> None:
        decision = self._must_run.get(number)
        if decision and not decision.done():
            decision.set_result(must_run)

    def forget_before(self, number: int) -> None:
        for earlier in [each for each in self._must_run.copy() if each < number]:
            del self._must_run[earlier]

    def skips(self, number: int, call: int, give_up: Callable[[], bool]) -> bool:
        """Waits for the commit, if this execution is frozen."""
        decision = self._must_run.get(number)
        if not decision:
            return False
        while not decision.wait(_LOOK_SECONDS):
            if give_up():
                return True
        return call not in decision.result()
