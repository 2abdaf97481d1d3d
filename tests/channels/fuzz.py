"""Feeds mangled input to every parser, under a memory cap. Prints how many inputs were refused."""

import collections
import contextlib
import http
import mmap
import random
import resource
import socket
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import psutil

from cgraph import _native
from cgraph._native import Buffer, Closed
from cgraph.channels import Pool, links
from cgraph.codec import layout, values
from cgraph.codec.receiver import Receiver
from tests.channels.conftest import Channel, memory_file, open_ring

generator = random.Random(0)
VALUE = [1, 2**40, 1.5, None, True, "text", b"bytes", (1, [2, {"key": ()}])]
Point = collections.namedtuple("Point", "x y")
SHARED = [bytearray(b"shared")]
OBJECTS = [Point(SHARED, np.arange(3)), Channel.__new__(Channel), SHARED, http.HTTPStatus.OK]
vars(OBJECTS[1]).update(scalar=np.float32(1), itself=OBJECTS[1])
EXTREMES = [0, 1, 2**14 + 1, 2**16 - 1, 2**20, 2**31, 2**33, 2**34 + 1, 2**63, 2**64 - 1]


def mangle(data):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        place = generator.randrange(len(data)) if data else 0
        match generator.randrange(4):
            case 0:
                del data[place:]
            case 1:
                data[place : place + 1] = generator.randbytes(1)
            case 2:
                data[place & ~7 : (place & ~7) + 8] = struct.pack("<Q", generator.choice(EXTREMES))
            case 3:
                data[place:place] = generator.choice([b"(\xff\x3f", b"[\1\0"]) * 40
    return bytes(data)


def drain(end):
    """Reads to the end, touching every byte that the parser vouches for."""
    with contextlib.closing(end):
        try:
            while True:
                if type(message := Receiver(end).read(10)) is Buffer:
                    for part in (message, *(message.slices or {}).values()):
                        bytes(part)
        except Closed as closed:
            return "other side" not in closed.args[0]


def write_some(channel):
    channel.sender.try_send(VALUE)
    channel.send(b"small")
    channel.send(bytes(20_000))


def plain():
    try:
        _native.unpack(mangle(_native.pack(VALUE, 1000)))
    except ValueError:
        return True
    return False


def objects():
    """Only the value is mangled. A definition is a pickle, which may do anything."""
    packed = _native.pack(OBJECTS, 10_000)
    end = int.from_bytes(packed[1:3], "little")
    value = mangle(packed[3:end])
    try:
        _native.unpack(b"D" + struct.pack("<H", 3 + len(value)) + value + packed[end:])
    except Exception:
        return True
    return False


def links_of_objects():
    """Mangles the place and id of a definition, which the link looks up."""
    channel, packed = open_ring(), _native.pack(Point(1, 2), 10_000)
    short = packed[: int.from_bytes(packed[1:3], "little") + 18]
    for message in (packed, short, mangle(short)):
        channel.send(message, kind=0)
    channel.writer.close()
    return drain(channel.reader)


def frame():
    encoded = values.encode([np.arange(3), np.ones(20)])
    data = memoryview(mangle(encoded.joined()[::-1])[::-1])  # the table is at the end
    try:
        pickled, buffers = layout.split(encoded.kind, data)
    except layout.MalformedFrameError:
        return True
    assert sum(len(part or b"") for part in (pickled, *buffers)) <= len(data)
    return False


def stream():
    ours, tap = socket.socketpair()
    write_some(Channel(links.open_stream(ours), None))
    with tap:
        wire = tap.recv(1 << 20)
    source, target = socket.socketpair()
    with source:
        source.sendall(mangle(wire[:140]) + wire[140:] * generator.randrange(2))
    return drain(links.open_stream(target))


def ring():
    write_some(channel := open_ring())
    with mmap.mmap(memory_file(), _native.RING_OVERHEAD + 256) as memory:
        start = generator.choice([0, _native.RING_OVERHEAD])  # the write cursor, or the records
        size = 8 if start == 0 else 256
        mangled = mangle(memory[start : start + size])
        memory[start : start + size] = mangled[:size].ljust(size, b"\0")
    channel.writer.close()
    return drain(channel.reader)


def manifest():
    channel, pool = open_ring(), Pool()
    parts = [memoryview(pool.loan(_native.HANDOVER_BYTES))]
    _native.slice_blocks(parts)
    text, moved = channel.writer.offer_blocks(parts)
    channel.sender.try_write([(1, [mangle(text)], moved)])
    channel.writer.close()
    with contextlib.closing(pool):
        return drain(channel.reader)


class Tensor(np.ndarray):
    """As much of torch's as the C uses. torch itself would take minutes to load in a sanitizer."""

    is_cpu, layout, is_nested, requires_grad = True, "strided", False, False
    is_contiguous, is_neg, storage_offset = (lambda _: True), (lambda _: False), (lambda _: 0)

    def data_ptr(self):
        return self.ctypes.data

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.nbytes)


def from_dlpack(capsule):
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def tensor():
    entry, sent = ("int16", 0, 2), np.arange(6, dtype=np.int16).reshape(2, 3).view(Tensor)
    _native.set_torch(Tensor, "strided", from_dlpack, {"int16": entry, sent.dtype: entry})
    memory, spec = _native.export_tensor(sent, 100)
    assert _native.tensor_over(memory, spec).tolist() == sent.tolist()
    assert _native.sum_into(bytearray(12), [memory] * 2, generator.choice(["bfloat16", "int64"]))
    try:
        _native.tensor_over(memory, _native.unpack(mangle(_native.pack(spec, 100)))).tolist()
    except (ValueError, TypeError, OverflowError, AttributeError, zlib.error):
        return True
    return False


def feed(share=1.0):
    plan = {plain: 30_000, frame: 5000, stream: 3000, ring: 3000, manifest: 1000}
    plan |= {objects: 30_000, links_of_objects: 2000, tensor: 3000}
    for parser, runs in plan.items():
        print(sum(parser() for _ in range(int(runs * share))) / int(runs * share))


if __name__ == "__main__":
    before = psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (before.vms + (256 << 20),) * 2)
    feed()
    assert psutil.Process().memory_info().rss < before.rss + (32 << 20)
