"""What `get` tells the pulls that Ray runs inside it."""

from contextvars import ContextVar
from typing import Any

import ray

from cgraph.codec import memory
from cgraph.process.deadline import Deadline
from cgraph.rdt import into

_POLL_SECONDS = 1.0  # a timeout of 0 asks whether a ref is ready, and not for a pull in no time
_LEAST_SECONDS = 0.05  # so that getting it again and again always makes progress


class Request:
    def __init__(self, timeout: float | None, target: Any = None) -> None:
        self.timeout, self.target = timeout, target
        self.is_filled = False  # the target, by a pull
        self.pulled: dict[bytes, Any] = {}  # the tensors so far, by their ref's key
        self.has_timed_out = False
        self._whole = Deadline(timeout)
        self._pulls: Deadline | None = None

    def deadline(self) -> Deadline:
        """One for all of its pulls."""
        self._pulls = self._pulls or self.for_pulls(self._whole)
        return self._pulls

    @staticmethod
    def for_pulls(whole: Deadline | None) -> Deadline:
        if not whole or (left := whole.remaining()) is None:
            return Deadline(None)
        return Deadline(max(left, _POLL_SECONDS if whole.timeout == 0 else _LEAST_SECONDS))

    def get(self, refs: Any, **options: Any) -> Any:
        reset = current_request.set(self)
        try:
            return ray.get(refs, timeout=self._whole.remaining(), **options)
        finally:
            current_request.reset(reset)

    def fill(self, ref: Any, **options: Any) -> Any:
        """Works for any ObjectRef. Only a tensor ref is spared a second copy of its tensors."""
        if not isinstance(ref, ray.ObjectRef):
            raise TypeError(
                f"into= needs one ObjectRef, not {type(ref).__name__}. To hand a method the ref "
                "rather than its value, pass it inside a list."
            )
        value = self.get(ref, **options)
        if not self.is_filled:
            for pair in list(into.pairs(value, self.target)):
                memory.overwrite(*pair)
        return self.target


current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)
