"""Where things lie in a frame.

Without buffers, a frame is just a pickle. With them it is the buffers, each padded to 64 bytes,
then the pickle, then each buffer's size and their count as 64-bit numbers.
"""

import struct
from typing import Any

from cgraph.channels._native import KIND_NOTED
from cgraph.channels.frames import Frame, Part

PICKLE = 0x01
BUFFERS = 0x02
FAILURE = 0x04  # not a value, and the flags 0x08 and 0x10 are the failure's own
HANDLES = KIND_NOTED  # the last buffer is a pickle of the Ray refs and handles in the value

_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)
_COUNT = struct.Struct("<Q")


class MalformedFrameError(ValueError):
    pass


def join(kind: int, pickled: list[Part], buffers: list[Part], handles: Any = None) -> Frame:
    parts = pickled
    if buffers:
        kind |= BUFFERS
        sizes = list(map(len, buffers))
        parts = []
        for buffer, size in zip(buffers, sizes, strict=True):
            parts.append(buffer)
            if padding := -size % _ALIGNMENT:
                parts.append(_PADDING[:padding])
        parts += pickled
        parts.append(struct.pack(f"<{len(sizes) + 1}Q", *sizes, len(sizes)))
    return Frame(kind, parts, sum(map(len, parts)), handles)


def split(kind: int, data: memoryview) -> tuple[memoryview, list[Any]]:
    """Returns views of the pickle and of each buffer."""
    if not kind & BUFFERS:
        return data, []
    table_end = len(data) - _COUNT.size
    count = _COUNT.unpack_from(data, table_end)[0] if table_end >= 0 else 0
    table_start = table_end - count * _COUNT.size
    if table_start < 0:
        raise MalformedFrameError("A frame's table of buffers is longer than the frame.")
    buffers, start = [], 0
    for size in struct.unpack_from(f"<{count}Q", data, table_start):
        buffers.append(data[start : start + size])
        start += size + -size % _ALIGNMENT
    if start > table_start:
        raise MalformedFrameError("A frame's buffers are longer than the frame.")
    return data[start:table_start], buffers
