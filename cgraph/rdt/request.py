"""What `get` tells the pulls that Ray runs inside it."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import ray

from cgraph.process.deadline import Deadline
from cgraph.rdt.descriptor import Descriptor

_POLL_SECONDS = 1.0  # a timeout of 0 asks whether a ref is ready, and not for a pull in no time
_LEAST_SECONDS = 0.05  # so that getting it again and again always makes progress


class Described(NamedTuple):
    """Stands in for a tensor ref's value, in a `get` that will pull only parts of it."""

    descriptor: Descriptor


class GetRequest:
    """The state that all pulls of one `get` share: its deadline, and what has arrived."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.only_describes = False
        self.has_written = False  # to a target
        self.pulled: dict[bytes, Any] = {}  # the tensors so far, by their ref's key
        self.has_timed_out = self._has_given_up = False
        self._whole = Deadline(timeout)
        self._pulls: Deadline | None = None

    def deadline(self) -> Deadline:
        """Returns the one deadline for all of its pulls."""
        self._pulls = self._pulls or self.for_pulls(self._whole)
        if self._has_given_up:
            self._pulls.cut_short()
        return self._pulls

    @staticmethod
    def for_pulls(whole: Deadline | None) -> Deadline:
        if not whole:
            return Deadline(None)
        left = whole.remaining()
        if left is None:
            return Deadline(None)
        return Deadline(max(left, _POLL_SECONDS if whole.timeout == 0 else _LEAST_SECONDS))

    def get(self, refs: Any, **options: Any) -> Any:
        reset = current_request.set(self)
        try:
            return ray.get(refs, timeout=self._whole.remaining(), **options)
        finally:
            current_request.reset(reset)

    def describe(self, refs: list[Any], **options: Any) -> list[Any]:
        """Gets the refs, with a `Described` in place of each tensor ref's value."""
        self.only_describes = True
        waiting = list(dict.fromkeys(refs))
        while waiting and not self._whole.passed():  # in slices, as it may be told to give up
            timeout = self._whole.remaining(0.1)
            ready, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=timeout)
            if ready and waiting:
                self.get(ready)  # for any error
        return self.get(refs, **options)  # type: ignore[no-any-return]

    def note_write(self) -> None:
        self.has_written = True

    def give_up(self) -> None:
        """Makes its waits end as if the time were up. Any thread may call it."""
        self._has_given_up = True
        self._whole.cut_short()
        if self._pulls:
            self._pulls.cut_short()


current_request: ContextVar[GetRequest | None] = ContextVar("current_request", default=None)
