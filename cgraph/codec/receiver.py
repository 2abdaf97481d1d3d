"""The reading side of a link."""

from typing import Any

from cgraph.channels import Buffer
from cgraph.codec import layout, native, packing, values
from cgraph.codec.failure import Failure

_NO_VALUE = layout.FAILURE | layout.DROPPED


def decode(kind: int, data: Any, copies: bool = False) -> Any:
    """The value that these bytes encode. With `copies`, no change to it reaches the bytes."""
    if kind == layout.PACKED:
        return packing.unpack(data)
    return values.decode(kind, data, copies=copies)


class Receiver(native.Receiver):
    """Reads the messages of one link, and turns them back into values.

    Receiving has two steps: read and decode. Only the second runs code of the user's.
    """

    __slots__ = ()

    def receive(self, timeout: float | None = None) -> Any:
        return self.decode(self.read(timeout))

    @staticmethod
    def decode(message: Any, unseen: bool = False) -> Any:
        """Turns a message into its value, or its Failure.

        `unseen` says that the value leads from this reader to no output.
        """
        if type(message) is not Buffer:
            return message
        if not message.kind & _NO_VALUE:
            return decode(message.kind, message)
        check_whole(message)
        return Failure.received(message, unseen)

    @staticmethod
    def decode_copy(message: Any) -> Any:
        """Decodes a message that has a value, and must stay as it is to be passed on."""
        return decode(message.kind, message, copies=True) if type(message) is Buffer else message


def check_whole(message: Buffer) -> None:
    if message.kind == layout.DROPPED:
        raise MemoryError(
            "This process had no memory or address space for a message. Send less at once, hold "
            "fewer results, or raise its limit (ulimit -v)."
        )
