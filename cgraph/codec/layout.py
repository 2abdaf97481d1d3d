"""Where things lie in a frame.

Without buffers, a frame is just a pickle. With them it is the buffers, each padded to 64 bytes,
then the pickle, then each buffer's size and their count as 64-bit numbers. A tensor that
travels by a device transport, or is handed over, keeps its place in that table, with a size that
says so.
"""

import struct
from collections.abc import Container
from typing import Any

from cgraph.channels import INLINE_LIMIT, Buffer
from cgraph.codec.frames import Frame, Part
from cgraph.codec.native import (
    KIND_DROPPED,
    KIND_FAILURE,
    KIND_HANDLES,
    KIND_HANDOVER,
    KIND_HELD,
    KIND_PACKED,
)

PICKLE = 0x01
BUFFERS = 0x02
FAILURE = KIND_FAILURE  # not a value, and the flags 0x08 to 0x20 are the failure's own
FOR_GPU = 0x08  # the last buffer but for the handles says which others go to a GPU, and as what
PACKED = KIND_PACKED  # no frame, but a packed value that needs Python code to unpack it
HELD = KIND_HELD  # the value is a descriptor of a result that waits at its producer
TENSOR = 0x40  # one tensor, in a layout of its own
HANDLES = KIND_HANDLES  # the last buffer is a pickle of the Ray refs and handles in the value
HANDOVER = KIND_HANDOVER  # some buffers are not in the frame, but in blocks that came with it
DROPPED = KIND_DROPPED  # in place of a message that its reader had no memory for

_COPIED_SHARE = 16  # copying one part in this many of a message is not felt
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)
_DIVERTED = 2**64 - 1
_COUNT = struct.Struct("<Q")


class MalformedFrameError(ValueError):
    """A frame's table of buffers does not fit its bytes."""


def join(kind: int, pickled: list[Part], buffers: list[Part | None], *extras: Any) -> Frame:
    """Makes a frame of a pickle and its buffers.

    None stands for a diverted tensor. `extras` are the frame's last fields.
    """
    parts = pickled
    if buffers:
        kind |= BUFFERS
        parts, sizes = [], []
        for buffer in buffers:
            size = _DIVERTED if buffer is None else len(buffer)
            sizes.append(size)
            if buffer is not None:
                parts += (buffer, _PADDING[: -size % _ALIGNMENT])
        parts += pickled
        parts.append(struct.pack(f"<{len(sizes) + 1}Q", *sizes, len(sizes)))
    return Frame(kind, parts, sum(map(len, parts)), *extras)


def without(frame: Frame, moved: Container[int], manifest: bytes) -> Frame:
    """The frame for a reader that is handed these parts, by index, in their blocks."""
    kind, parts = frame.kind, frame.parts
    if kind == TENSOR:
        return Frame(kind, [parts[1], manifest], len(parts[1]) + len(manifest))
    end = 2 * (len(parts[-1]) // _COUNT.size - 1)  # of the buffers and their padding
    buffers = [None if index in moved else parts[index] for index in range(0, end, 2)]
    rest = join(kind, parts[end:-1], buffers)
    return Frame(kind, [*rest.parts, manifest], rest.size + len(manifest))


def split(kind: int, data: Any) -> tuple[Any, list[Any]]:
    """Returns the pickle and each buffer, of which none keeps the memory of the others."""
    if not kind & BUFFERS:
        return data, []
    table_end = len(data) - _COUNT.size
    count = _COUNT.unpack_from(data, table_end)[0] if table_end >= 0 else 0
    table_start = table_end - count * _COUNT.size
    if table_start < 0:
        raise MalformedFrameError("A frame's table of buffers is longer than the frame.")
    is_large = type(data) is Buffer and (table_end > INLINE_LIMIT or kind & HANDOVER)
    view = memoryview(data)
    room = max(table_end // _COPIED_SHARE, INLINE_LIMIT // 2)
    buffers: list[memoryview | None] = []
    start = 0
    for size in struct.unpack_from(f"<{count}Q", data, table_start):
        if size == _DIVERTED:
            buffers.append(None)
            continue
        end = start + size + -size % _ALIGNMENT
        if end > table_start:
            raise MalformedFrameError("A frame's buffers are longer than the frame.")
        if not is_large:
            buffers.append(view[start : start + size])
        elif size > room:
            buffers.append(memoryview(data.part(start, size)))
        else:  # so that the block can be reused at once, if only this is kept
            buffers.append(memoryview(data.part(start, size).copy()))
            room -= size
        start = end
    return data.part(start, table_start - start) if is_large else view[start:table_start], buffers
