import os
import resource
import socket
import stat
import subprocess
import sys

import pytest

from cgraph._native import HANDOVER_BYTES, slice_blocks
from cgraph.channels import Pool, links
from cgraph.codec.sender import Sender
from tests.channels.conftest import memory_file, open_ring
from tests.support import ROOT


def test_a_sender_writes_to_every_ring_or_to_none():
    roomy, full = open_ring(), open_ring()
    while full.sender.try_send(1) is not None:
        pass
    both = Sender([roomy.writer, full.writer], 100)
    assert both.try_send("x") is None
    assert roomy.reader.traffic() == (0, 0)
    full.receiver.read(0)
    assert both.try_send("x")
    assert roomy.receiver.read(0) == "x"


def test_shared_memory_is_private_to_the_user_and_has_no_name():
    channel = open_ring()
    status = os.fstat(memory_file())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not any(map(os.get_inheritable, (memory_file(), channel.reader.fileno())))


def test_a_reader_may_be_dropped_unclosed_with_a_large_message_unread():
    code = "from tests.channels.conftest import open_ring\n"
    code += (
        "channel = open_ring(); channel.send(bytes(10**6)); del channel.reader, channel.receiver"
    )
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    assert subprocess.call([sys.executable, "-c", code], cwd=ROOT, env=environment) == 0


def test_a_block_can_be_handed_on_while_stale_buffers_cover_its_memory():
    pool, channel = Pool(), open_ring()
    stale = [memoryview(pool.loan(HANDOVER_BYTES)) for _ in range(4)]
    assert slice_blocks(stale)
    manifest, moved = channel.writer.offer_blocks(stale)
    channel.sender.try_write([(1, [manifest], moved)])
    channel.receiver.read(10)
    pool.trim(0)
    block = pool.loan(4 * HANDOVER_BYTES)  # in the place of all four
    del stale, moved
    for start in range(0, len(block), HANDOVER_BYTES):
        assert slice_blocks([memoryview(block)[start:]])


def test_each_sender_on_a_full_ring_waits_only_for_its_own_room():
    channel = open_ring()
    while channel.sender.try_send(1):
        pass
    large = Sender([channel.writer], 10_000)
    assert large.try_send(bytes(9000)) is None
    channel.receiver.read(0)
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    for _ in range(20):
        channel.sender.wait_room(None)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw < sleeps + 20


def test_accepting_gives_up_on_a_peer_that_never_offers():
    silent, ours = socket.socketpair()
    with silent, pytest.raises(ConnectionAbortedError):
        links.accept(ours, reads=True, give_up=lambda: True)
    assert ours.fileno() == -1
