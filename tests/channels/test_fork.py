"""After a fork, parent and child each have their own copy of a message, as of any memory."""

import os
import random
import socket
import threading

import numpy as np
import pytest

from cgraph._native import HANDOVER_BYTES, private_copy, slice_blocks
from cgraph.channels import Pool
from tests.channels.conftest import open_ring
from tests.support import footprint, shared_bytes, wait_until

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Child:
    """Forks at once. The child runs `check` when the parent asks for the result."""

    def __init__(self, check):
        self._socket, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            code = 1
            try:
                theirs.recv(1)
                code = int(not check())
            finally:
                os._exit(code)
        theirs.close()

    def agrees(self):
        with self._socket:
            self._socket.send(b".")
        return os.waitpid(self._pid, 0)[1] == 0


def carry(channel, fill, size=MIB):
    channel.send(bytes([fill]) * size)
    return np.frombuffer(channel.receiver.read(10), np.uint8)


def is_full_of(array, fill):
    return bool((array == fill).all())


@pytest.mark.parametrize("link", ["open", "closed"])
def test_neither_side_sees_what_the_other_writes_or_drops(channel, link):
    def in_child():
        unchanged = all(is_full_of(array, 7) for array in held.values())
        held["theirs"][:] = 8
        del held["kept"]
        return unchanged

    held = {name: carry(channel, 7) for name in ("ours", "theirs", "dropped", "kept")}
    if link == "closed":
        channel.close()
    child = Child(in_child)
    held["ours"][:] = 9
    del held["dropped"]
    if link == "open":  # which reuses the dropped block, and then frees its pages
        assert all(is_full_of(carry(channel, fill), fill) for fill in range(3))
        channel.writer.trim(0)
        channel.reader.trim(0)
    assert child.agrees()
    assert {name: {*array[::1000]} for name, array in held.items()} == {
        "ours": {9},
        "theirs": {7},
        "kept": {7},
    }


def test_any_mix_of_messages_and_forks_stays_right_and_leaves_nothing(open_channel):
    before, chance, held, children = footprint(with_values=True), random.Random(0), {}, []
    channel, empty = open_channel(), shared_bytes()
    for step in range(300):
        if (fill := chance.randrange(10)) in held:
            assert is_full_of(held.pop(fill), fill)
        else:
            held[fill] = carry(channel, fill, int(2 ** chance.uniform(14.1, 20)))
        if step % 40 == 20:
            children.append(Child(lambda: all(is_full_of(a, f) for f, a in held.items())))
    held.clear()
    channel.writer.trim(0)
    channel.reader.trim(0)
    assert shared_bytes() - empty < 20_000
    assert all([child.agrees() for child in children])  # noqa: C419
    channel.close()
    wait_until(lambda: {*footprint(with_values=True)} <= {*before})


def test_a_write_by_another_thread_is_never_lost_to_a_fork():
    def count():
        while not stop.is_set():
            np.add(array, 1, out=array)  # without the GIL
            counts.append(1)

    channel = open_ring()
    for _ in range(5):
        array, counts, stop = carry(channel, 0, 16 * MIB), [], threading.Event()
        (thread := threading.Thread(target=count)).start()
        wait_until(counts.__len__)
        assert Child(lambda: True).agrees()
        stop.set()
        thread.join()
        assert is_full_of(array, len(counts) % 256)
    channel.close()


def test_a_block_that_was_held_at_a_fork_is_copied_and_not_handed_over():
    pool, channel = Pool(), open_ring()
    parts = [memoryview(pool.loan(HANDOVER_BYTES))]
    assert Child(lambda: True).agrees()
    parts[0][:3] = b"new"
    assert slice_blocks(parts)
    assert channel.writer.offer_blocks(parts) is None


def test_a_message_that_is_being_staged_at_a_fork_arrives_whole():
    channel = open_ring()
    block = channel.writer.loan(MIB)
    assert Child(lambda: True).agrees()
    memoryview(block)[:] = b"x" * MIB
    channel.sender.write([(1, block)])
    assert bytes(channel.receiver.read(10)) == b"x" * MIB


def test_a_block_that_is_being_handed_over_at_a_fork_arrives_whole():
    pool, channel = Pool(), open_ring()
    parts = [memoryview(pool.loan(HANDOVER_BYTES))]
    parts[0][:] = b"x" * HANDOVER_BYTES
    assert slice_blocks(parts)
    manifest, moved = channel.writer.offer_blocks(parts)
    assert Child(lambda: True).agrees()
    channel.sender.write([(1, [manifest], moved)])
    assert bytes(channel.receiver.read(10).slices[0]) == b"x" * HANDOVER_BYTES


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_a_private_copy_is_apart_from_its_message_and_from_a_child(channel, size):
    message = carry(channel, 7, size + 5)[5:]  # which starts inside a page
    held = {name: np.frombuffer(private_copy(message), np.uint8) for name in ("kept", "changed")}
    held["changed"][:] = 8
    assert is_full_of(message, 7) and is_full_of(held["kept"], 7)
    del message
    child = Child(lambda: is_full_of(held["kept"], 7) and is_full_of(held["changed"], 8))
    held["changed"][:] = 9
    held.clear()  # so that the next messages reuse the block
    assert all(is_full_of(carry(channel, fill, size + 5), fill) for fill in range(3))
    assert child.agrees()
