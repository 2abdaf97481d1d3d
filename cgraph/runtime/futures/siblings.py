"""How the other results of an execution bear on what one of its refs gives."""

from collections.abc import Callable, Sequence

from cgraph.codec.failure import Failure
from cgraph.errors import TornDownError
from cgraph.runtime.native import ResultSlot


class Siblings:
    """Shared by the unread refs of one execution, which raise a failure in any of some slots."""

    def __init__(
        self,
        watched: Sequence[ResultSlot],
        awaited: Sequence[ResultSlot],
        fail_fast: Callable[[int, Failure], None] | None,
    ) -> None:
        """The refs wait for the `awaited` among the `watched` slots.

        With `fail_fast`, which fails the rest of an execution, they stop waiting at any failure.
        """
        self._failed: list[ResultSlot] = []  # which the slots join as they fail
        for slot in watched:
            slot.report_to(self._failed)
        self._awaited, self._fail_fast = awaited, fail_fast
        self._checked = 0  # how many of the awaited slots have their values

    @property
    def has_failed_fast(self) -> bool:
        return bool(self._fail_fast and self._first_failed())

    def _first_failed(self) -> ResultSlot | None:
        """A teardown that cuts one output short leaves the others readable."""
        if self._failed and not isinstance(self._failed[0].error, TornDownError):
            return self._failed[0]
        return None

    def _first_without_value(self) -> ResultSlot | None:
        index = self._checked
        while index < len(self._awaited) and self._awaited[index].wait(0):
            index += 1
        self._checked = index
        return self._awaited[index] if index < len(self._awaited) else None

    def pending(self) -> ResultSlot | None:
        """A slot that the refs must still wait for."""
        slot = self._first_without_value()
        return None if not slot or slot.is_ready or self._first_failed() else slot

    def to_blame(self) -> ResultSlot | None:
        """The slot whose failure the refs raise, once they need wait no longer."""
        return self._first_failed() or self._first_without_value()

    def add_failure(self, number: int, failure: Failure) -> None:
        """For a result that arrived whole, and then failed to unpickle."""
        if self._fail_fast:
            slot = ResultSlot()
            slot.report_to(self._failed)
            slot.fail(failure)
            self._fail_fast(number, failure)
