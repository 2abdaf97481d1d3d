import os
import stat
import subprocess
import sys

from cgraph.channels import links
from cgraph.channels._native import CARGO_BYTES, Port, unhook
from tests.channels.conftest import open_ring
from tests.support import ROOT


def test_a_port_writes_to_every_ring_or_to_none():
    roomy, full = open_ring(), open_ring()
    while full.port.send(1) is not None:
        pass
    both = Port([roomy.writer, full.writer], 100)
    assert both.send("x") is None
    assert roomy.reader.traffic() == (0, 0)
    full.reader.read(0)
    assert both.send("x") == ()
    assert roomy.reader.read(0) == "x"


def test_shared_memory_is_private_to_the_user_and_has_no_name():
    channel = open_ring()
    status = os.fstat(channel.reader.fileno())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not os.get_inheritable(channel.reader.fileno())


def test_a_reader_may_be_dropped_unclosed_with_a_large_message_unread():
    code = "from tests.channels.conftest import open_ring\n"
    code += "channel = open_ring(); channel.send(bytes(10**6)); del channel.reader"
    environment = os.environ | {"PYTHONMALLOC": "debug"}
    assert subprocess.call([sys.executable, "-c", code], cwd=ROOT, env=environment) == 0


def test_a_block_can_be_handed_on_while_stale_parcels_cover_its_memory():
    pool, channel = links.open_pool(), open_ring()
    stale = [memoryview(pool.loan(CARGO_BYTES)) for _ in range(4)]
    assert unhook(stale)
    manifest, moved = channel.writer.consign(stale)
    channel.port.write([(1, [manifest], moved)])
    channel.reader.read(10)
    pool.trim(0)
    block = pool.loan(4 * CARGO_BYTES)  # in the place of all four
    del stale, moved
    for start in range(0, len(block), CARGO_BYTES):
        assert unhook([memoryview(block)[start:]])
