"""The reading side of a link."""

from typing import Any

from cgraph import _native
from cgraph.channels import Buffer
from cgraph.codec import layout, values
from cgraph.codec.failure import Failure


class Receiver(_native.Receiver):
    """Receiving has two steps: read and decode. Only the second runs code of the user's."""

    __slots__ = ()

    def receive(self, timeout: float | None = None) -> Any:
        return self.decode(self.read(timeout))

    @staticmethod
    def decode(message: Any, unseen: bool = False) -> Any:
        """`unseen` says that the value leads from this reader to no output."""
        if type(message) is not Buffer:
            return message
        if message.kind & layout.FAILURE:
            return Failure.received(message, unseen)
        return values.decode(message.kind, message)
