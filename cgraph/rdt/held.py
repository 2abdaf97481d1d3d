"""A direct call's large result, or its device tensors, kept at the producer for readers to pull.

Only device tensors need torch. The caller owns the result, and says when to release it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cgraph.channels import HANDOVER_BYTES, Buffer, Closed, Pool
from cgraph.codec import layout, values
from cgraph.codec.frames import Frame
from cgraph.errors import ClosedByDeathError, GraphTimeoutError
from cgraph.process.deadline import Deadline
from cgraph.rdt import protocol
from cgraph.rdt.client import ProducerClients
from cgraph.rdt.descriptor import Descriptor, TensorInfo
from cgraph.rdt.server import TensorServer
from cgraph.rdt.snapshot import Snapshot
from cgraph.rdt.store import Entry, Store

Finish = Callable[[], None]


def hold(key: bytes, frame: Frame, pool: Pool | None, name: str) -> tuple[Descriptor, Finish]:
    """Stores a result here for readers to pull.

    Returns its descriptor, and a function that ends the snapshot which this begins. The frame's
    diverted tensors are on devices.
    """
    block = None
    rest = b""
    if frame.size <= HANDOVER_BYTES:
        rest = bytes(frame.joined())
    else:
        block = Snapshot(frame, pool.loan(frame.size) if pool else bytearray(frame.size))
    tensors = [tensor.detach().clone() for tensor in frame.diverted]
    described: tuple[list[TensorInfo], dict[Any, Any], dict[bytes, int]] = [], {}, {}
    if tensors:
        from cgraph.rdt.producer import describe

        described = describe(tensors)
    infos, ready, groups = described
    Store.get().entries[key] = Entry(tensors, [], ready, shared=True, block=block)
    source = TensorServer.get().source()
    made = Descriptor(key, name, source, "AUTO", groups, infos, (frame.kind, rest), frame.handles)
    return made, block.finish if block else lambda: None


def release(key: bytes) -> None:
    Store.get().remove(key)


def encode(descriptor: Descriptor) -> Frame:
    frame = values.encode(descriptor)
    return frame._replace(kind=frame.kind | layout.HELD)


def is_held(message: object) -> bool:
    """Whether a message only says where its value waits."""
    return type(message) is Buffer and message.kind & (layout.HELD | layout.FAILURE) == layout.HELD


def descriptor_in(message: Buffer) -> Descriptor:
    return decode(message.kind, message.copy())


def decode(kind: int, data: Any) -> Descriptor:
    descriptor: Descriptor = values.decode(kind ^ layout.HELD, data)
    return descriptor


@contextlib.contextmanager
def _explained(descriptor: Descriptor, deadline: Deadline) -> Iterator[None]:
    try:
        yield
    except (Closed, ConnectionError, TimeoutError, protocol.Freed) as error:
        if isinstance(error, TimeoutError) and deadline.passed():
            raise GraphTimeoutError(
                f"The result of {descriptor.name} did not arrive within {deadline.timeout:g} s. "
                "Its actor is busy or stopped, or it is large. Get the ref again, or use a longer "
                "timeout."
            ) from None
        raise ClosedByDeathError(
            f"The result of {descriptor.name} was waiting at its actor, which has died, restarted "
            "or become unreachable. Submit that call again."
        ) from error


def _read_block(descriptor: Descriptor, deadline: Deadline) -> Any:
    resumes = descriptor.key + b"block"  # apart from a pull of its tensors
    with ProducerClients.get().of(descriptor.source, resumes, deadline) as client:
        if not client.unfinished.pop(resumes, None):
            client.ask(protocol.ReadBlock(descriptor.key))
        try:
            return client.hear_block()
        except TimeoutError:
            client.unfinished[resumes] = True
            raise


class Fetch:
    """One reader's pull of a result that waits at its producer.

    `run` gives a new copy of the value. After a timeout, it goes on from where it was.
    """

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self._data: Any = None

    def run(self, deadline: Deadline) -> Any:
        descriptor = self.descriptor
        kind, rest = descriptor.rest
        if entry := Store.get().entries.get(descriptor.key):  # this process made it
            data = bytearray(entry.block.gathered() if entry.block else rest)
            return values.decode(kind, data, [tensor.clone() for tensor in entry.tensors])
        tensors = None
        data, self._data = self._data, None
        with _explained(descriptor, deadline):
            data = data or bytearray(rest) or _read_block(descriptor, deadline)
            if descriptor.tensors:
                from cgraph.rdt.reader import pull

                self._data = data
                tensors = pull(descriptor, None, deadline)
                self._data = None
        return values.decode(kind, data, tensors)
