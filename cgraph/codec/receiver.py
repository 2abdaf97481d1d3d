"""The reading side of a link."""

from typing import Any

from cgraph.channels import Buffer
from cgraph.codec import layout, native, packing, values
from cgraph.codec.failure import Failure

_NO_VALUE = layout.FAILURE | layout.DROPPED


class Receiver(native.Receiver):
    """Receiving has two steps: read and decode. Only the second runs code of the user's."""

    __slots__ = ()

    def receive(self, timeout: float | None = None) -> Any:
        return self.decode(self.read(timeout))

    @staticmethod
    def decode(message: Any, unseen: bool = False) -> Any:
        """`unseen` says that the value leads from this reader to no output."""
        if type(message) is not Buffer:
            return message
        if (kind := message.kind) == layout.PACKED:
            return packing.unpack(message)
        if not kind & _NO_VALUE:
            return values.decode(kind, message)
        check_whole(message)
        return Failure.received(message, unseen)


def lacks_value(message: Any) -> bool:
    return type(message) is Buffer and bool(message.kind & _NO_VALUE)


def check_whole(message: Buffer) -> None:
    if message.kind == layout.DROPPED:
        raise MemoryError(
            "This process had no memory or address space for a message. Send less at once, hold "
            "fewer results, or raise its limit (ulimit -v)."
        )
