"""The two ends of an edge whose tensors go through a group.

A header goes first, over an ordinary link, and only once the value is known to be sendable. So
the two ends never disagree about whether tensors follow. The header is:

- with `direct_return`, the tensor's shape and requires_grad, as a plain value;
- otherwise the value's frame, then the shapes of the tensors left out of it, then their length.

With `static_shape`, only the first header has shapes.
"""

import marshal
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cgraph.channels._native import Parcel
from cgraph.channels.frames import Frame
from cgraph.codec import tensors, values
from cgraph.codec.tensors import DTYPE_NAMES, DTYPES
from cgraph.devices.group import Group, Pending, Shape
from cgraph.plan import Transfer

_LENGTH_BYTES = 4


class BrokenPromise(Exception):
    """A value contradicts its edge's `_static_shape` or `_direct_return`."""


def _show(shapes: list[Shape]) -> str:
    return (
        f"[{', '.join(f'(shape={torch.Size(shape)}, dtype={dtype})' for dtype, shape in shapes)}]"
    )


def _portable(shapes: list[Shape]) -> list[Any]:
    return [(DTYPE_NAMES[dtype], *shape) for dtype, shape in shapes]


class Packer:
    def __init__(self, edge: Transfer, group: Group) -> None:
        self._edge = edge
        self._group = group
        self._promised: list[Shape] | None = None  # the shapes that the reader remembers

    def _extract(self, value: Any) -> tuple[Frame | None, list[Tensor]]:
        if self._edge.direct_return:
            if (
                isinstance(value, Tensor)
                and value.layout is torch.strided
                and self._group.carries(value)
            ):
                return None, [value]
            found = f"one on {value.device}" if isinstance(value, Tensor) else type(value).__name__
            raise BrokenPromise(
                "Task annotated with _direct_return=True must return a CUDA torch.Tensor, "
                f"but this one returned {found}."
            )
        taken: list[Tensor] = []

        def divert(tensor: Tensor) -> bool:
            if carried := self._group.carries(tensor):
                taken.append(tensor)
            return carried

        return values.encode(value, self._edge.device, divert), taken

    def pack(self, value: Any) -> tuple[Any, list[Tensor], list[Shape]]:
        """Returns the header (a Frame or a plain value), the tensors to send, and their shapes."""
        frame, taken = self._extract(value)
        shapes: list[Shape] = [(tensor.dtype, tensor.shape) for tensor in taken]
        known = self._promised is not None
        if self._promised is not None and shapes != self._promised:
            raise BrokenPromise(
                f"Expected torch.Tensors with shapes and dtypes: {_show(self._promised)}, "
                f"found: {_show(shapes)}. Remove _static_shape=True if they may change."
            )
        outgoing = [tensors.packed(tensor) for tensor in taken]
        if not self._edge.waits:  # a later method may change the original in place
            outgoing = [
                t.clone() if t.data_ptr() == o.data_ptr() else t
                for t, o in zip(outgoing, taken, strict=True)
            ]
        if frame is None:
            status = value.requires_grad
            return (status if known else (status, _portable(shapes))), outgoing, shapes
        text = b"" if known else marshal.dumps(_portable(shapes))
        trailer = text + len(text).to_bytes(_LENGTH_BYTES, "little")
        header = Frame(
            frame.kind, [*frame.parts, trailer], frame.size + len(trailer), frame.handles
        )
        return header, outgoing, shapes

    def sent(self, shapes: list[Shape]) -> None:
        """Called once a header is sure to reach the reader."""
        if self._edge.static_shape:
            self._promised = shapes


@dataclass(slots=True)
class Arrival:
    """A value whose tensors may still be on their way."""

    wait: Pending
    tensors: list[Tensor]
    kind: int | None  # of the frame; None for a direct return
    content: Any  # the frame's bytes, or requires_grad


class Unpacker:
    def __init__(self, edge: Transfer, group: Group, sender: int) -> None:
        self._edge = edge
        self._group = group
        self._sender = sender
        self._shapes: list[Shape] = []

    def start(self, header: Any) -> Arrival:
        """Receives the tensors before anything is unpickled, as that may fail."""
        kind, content, shapes = None, header, None
        if type(header) is Parcel and self._edge.direct_return:  # too long for a small ring
            content = header = values.decode(header.kind, header)
        if type(header) is tuple:
            content, shapes = header
        elif type(header) is Parcel:
            view = memoryview(header)
            length = int.from_bytes(view[-_LENGTH_BYTES:], "little")
            kind, content = header.kind, view[: -_LENGTH_BYTES - length]
            shapes = marshal.loads(view[len(content) : -_LENGTH_BYTES]) if length else None
        if shapes is not None:
            self._shapes = [(DTYPES[dtype], shape) for dtype, *shape in shapes]
        received, wait = self._group.receive(self._shapes, self._sender)
        return Arrival(wait, received, kind, content)

    def open(self, arrival: Arrival) -> Any:
        """Needs `arrival.wait()` to have returned."""
        if arrival.kind is None:
            return tensors.adopt(arrival.tensors[0], self._edge.device == "cpu", arrival.content)
        return values.decode(arrival.kind, arrival.content, arrival.tensors)
