import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cgraph._native import INLINE_LIMIT, Closed, pack, unpack
from cgraph.channels import links
from tests.channels.conftest import open_unix_stream
from tests.support import ROOT, shared_bytes


def test_mangled_input_is_refused_promptly_under_a_memory_cap():
    run = subprocess.run(
        [sys.executable, "-m", "tests.channels.fuzz"], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    refused = list(map(float, run.stdout.split()))
    assert len(refused) == 8
    assert min(refused) > 0.1


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**63), 2**63 - 1)
        | st.floats()
        | st.text()
        | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    ),
    st.integers(0, 200),
)
def test_a_plain_value_fits_its_limit_and_comes_back_the_same(value, limit):
    packed = pack(value, INLINE_LIMIT)
    assert repr(unpack(packed)) == repr(value)
    assert pack(value, limit) == (packed if len(packed) <= limit else None)
    assert pack(value, len(packed)) == packed
    assert pack(value, len(packed) - 1) is None


def test_an_announced_size_is_checked_and_gets_pages_only_as_bytes_come():
    source, target = socket.socketpair()
    end, before = links.open_stream(target), shared_bytes()
    source.sendall(struct.pack("<QQII", 0, 8 << 30, 0, 1))
    with source, pytest.raises(TimeoutError):
        end.read(0.05)
    assert shared_bytes() - before < 9 << 20
    end.close()
    source, target = socket.socketpair()
    source.sendall(struct.pack("<QQII", 0, (16 << 30) + 1, 0, 1))
    with source, pytest.raises(Closed, match="size limit"):
        links.open_stream(target).read(10)


def test_a_sender_refuses_what_the_reader_would(monkeypatch):
    monkeypatch.setenv("CGRAPH_MAX_MESSAGE_BYTES", "100000")
    channel = open_unix_stream()
    with pytest.raises(ValueError, match="CGRAPH_MAX_MESSAGE_BYTES"):
        channel.send(bytes(100_001))
    channel.send(bytes(100_000))
    assert channel.receiver.read(10).size == 100_000
    channel.close()
