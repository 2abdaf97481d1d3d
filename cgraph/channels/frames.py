"""A serialised value, and how it gets onto a link."""

import os
from typing import Any, NamedTuple, Protocol

from cgraph.channels._native import End, Parcel, Port

SIZE_LIMIT_VARIABLE = "CGRAPH_MAX_MESSAGE_BYTES"
SPARE_SECONDS = 1.0  # how long a pool keeps a block that nobody uses


def size_limit() -> int:
    """The largest message that a socket carries."""
    return int(os.environ.get(SIZE_LIMIT_VARIABLE, 16 << 30))


class Scattered(Protocol):
    """Bytes that are not contiguous in host memory, so gathering them is their one copy."""

    def __len__(self) -> int: ...
    def copy_to(self, target: memoryview) -> None: ...
    def gathered(self) -> memoryview: ...


Part = bytes | bytearray | memoryview | Parcel | Scattered
_CONTIGUOUS = (bytes, bytearray, memoryview, Parcel)


class Frame(NamedTuple):
    """Parts to be laid end to end. They may still point into the sender's objects."""

    kind: int
    parts: list[Part]
    size: int
    handles: Any = None  # what must stay alive until a reader has decoded the frame

    def copy_to(self, target: memoryview) -> None:
        start = 0
        for part in self.parts:
            end = start + len(part)
            if isinstance(part, _CONTIGUOUS):
                target[start:end] = part
            else:
                part.copy_to(target[start:end])
            start = end

    def joined(self) -> bytearray:
        whole = bytearray(self.size)
        self.copy_to(memoryview(whole))
        return whole


def stage(frame: Frame, end: End, inline_limit: int) -> Any:
    """Turns a frame into what `Port.write` takes for this end. Nothing is visible to it yet."""
    if frame.size > inline_limit:
        if end.shared:
            try:
                block = end.loan(frame.size)
            except OSError as error:
                raise MemoryError(
                    f"There is no shared memory for a message of {frame.size} bytes "
                    f"({error.strerror}). Send less at once, or hold fewer results."
                ) from error
            frame.copy_to(memoryview(block))
            return frame.kind, block
        if frame.size > size_limit():
            raise ValueError(
                f"A message of {frame.size} bytes is over the limit of {size_limit()} for "
                f"sockets. Raise {SIZE_LIMIT_VARIABLE} on every node, or send less at once."
            )
    return frame.kind, [p if isinstance(p, _CONTIGUOUS) else p.gathered() for p in frame.parts]


def stage_all(frame: Frame, port: Port) -> list[Any]:
    return [stage(frame, end, port.limit) for end in port.ends]


def write(port: Port, staged: list[Any]) -> None:
    """Writes staged messages, waiting for room in a full ring."""
    while port.write(staged) is None:
        port.wait_room(None)
