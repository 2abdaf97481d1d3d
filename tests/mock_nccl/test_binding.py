"""The mock follows NCCL's rules, and raises where NCCL would hang or corrupt."""

import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cgraph.mock_nccl import binding as nccl
from cgraph.mock_nccl.streams import Stream
from tests.support import wait_until

FLOAT = nccl.NCCL_FLOAT32


class Rank:
    def __init__(self, identifier, rank):
        self.comm = nccl.NcclCommunicator(2, identifier, rank)
        self.peer, self.stream = 1 - rank, Stream()

    def move(self, name, tensor, datatype=FLOAT, stream=None):
        stream = stream or self.stream
        getattr(self.comm, name)(
            tensor.data_ptr(), len(tensor), datatype, self.peer, stream.cuda_stream
        )
        return stream.record_event()

    def swap(self, outgoing, incoming):
        nccl.groupStart()
        self.move("send", outgoing)
        self.move("recv", incoming)
        nccl.groupEnd()
        self.stream.synchronize()


@pytest.fixture
def cold():
    identifier = nccl.get_unique_id()
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(Rank, [identifier] * 2, range(2)))
    yield ranks
    for rank in ranks:
        rank.comm.abort()


@pytest.fixture
def pair(cold):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: rank.swap(torch.ones(1), torch.ones(1)), cold))
    return cold


@pytest.fixture
def small_messages(monkeypatch):
    monkeypatch.setenv("CGRAPH_MAX_MESSAGE_BYTES", "100000")


@pytest.mark.parametrize("count", [0, 25_000, 100_001])
def test_a_transfer_may_exceed_the_limit_on_a_sockets_messages(small_messages, pair, count):
    sent, received = torch.arange(count, dtype=torch.float32), torch.zeros(count)
    pair[0].move("send", sent)
    pair[1].move("recv", received).synchronize()
    assert torch.equal(received, sent)


def test_signatures_and_constants_are_cupys():
    from cupy.cuda import nccl as real

    def parameters(function):
        """CuPy's functions are compiled, and give their signature in their first line."""
        listed = re.match(r".*?\((.*)\)", function.__doc__)[1]
        return [item.split("=")[0].split()[-1] for item in listed.split(",") if item]

    constants = [name for name in vars(nccl) if name.startswith("NCCL_")]
    assert len(constants) == 15
    assert [getattr(nccl, name) for name in constants] == [
        getattr(real, name) for name in constants
    ]
    methods = [name for name in vars(nccl.NcclCommunicator) if not name.startswith("_")]
    pairs = [
        (getattr(nccl.NcclCommunicator, m), getattr(real.NcclCommunicator, m)) for m in methods
    ]
    pairs += [
        (getattr(nccl, f), getattr(real, f)) for f in ("get_unique_id", "groupStart", "groupEnd")
    ]
    for mocked, original in [*pairs, (nccl.NcclCommunicator, real.NcclCommunicator)]:
        assert list(inspect.signature(mocked).parameters) == parameters(original)
    assert nccl.NcclError.__bases__ == real.NcclError.__bases__


def test_first_use_blocks_the_host_until_the_peer_calls(cold):
    data, result = torch.ones(1), torch.zeros(1)
    sending = threading.Thread(target=cold[0].move, args=("send", data))
    sending.start()
    sending.join(0.1)
    assert sending.is_alive()
    with pytest.raises(nccl.NcclError, match="two threads"):
        wait_until(lambda: cold[0].comm._in_use.locked() and cold[0].move("recv", result))
    cold[1].move("recv", result).synchronize()
    sending.join()
    assert result.item() == 1


def test_sends_wait_for_their_receiver_match_in_order_and_are_read_late(pair):
    first, second, results = torch.ones(1), torch.full((1,), 2.0), torch.zeros(2)
    pair[0].move("send", first)
    sent = pair[0].move("send", second, stream=Stream())
    first += 10
    assert not sent.query()
    pair[1].move("recv", results[:1])
    pair[1].move("recv", results[1:]).synchronize()
    assert results.tolist() == [11, 2]


@pytest.mark.parametrize(
    ("call", "theirs"),
    [
        (lambda rank, t: rank.move("recv", t[:1]), r"recv\(1 x torch.float32\)"),
        (lambda rank, t: rank.move("recv", t, nccl.NCCL_INT32), r"recv\(2 x torch.int32\)"),
        (lambda rank, t: rank.move("send", t), r"send\(2 x torch.float32\)"),
        (
            lambda rank, t: rank.comm.allReduce(t.data_ptr(), t.data_ptr(), 2, FLOAT, 0, 0),
            "allReduce",
        ),
    ],
    ids=["count", "dtype", "crossing sends", "order"],
)
def test_a_mismatch_raises_on_both_sides_and_names_both(pair, call, theirs):
    buffer = torch.ones(2)
    sent = pair[0].move("send", buffer)
    call(pair[1], buffer)
    with pytest.raises(nccl.NcclError, match=rf"rank 0 called send\(2 x .*rank 1 called {theirs}"):
        sent.synchronize()
    with pytest.raises(nccl.NcclError, match=rf"rank 1 called {theirs}.*rank 0 called send"):
        wait_until(pair[1].comm.check_async_error)


def test_one_communicator_is_one_queue_across_streams(pair):
    buffers = torch.ones(4).split(1)
    for rank, (incoming, outgoing) in zip(pair, (buffers[:2], buffers[2:]), strict=True):
        received = rank.move("recv", incoming, stream=Stream())
        rank.move("send", outgoing, stream=Stream())
    with pytest.raises(nccl.NcclError, match=r"called recv.*called recv"):
        received.synchronize()


def test_groups_nest_and_may_pair_with_single_calls(pair):
    outgoing, incoming, echoed = torch.ones(1), torch.zeros(1), torch.zeros(1)
    nccl.groupStart()
    nccl.groupStart()
    pair[0].move("recv", incoming)
    nccl.groupEnd()
    pair[0].move("send", outgoing)
    nccl.groupEnd()
    pair[1].move("recv", echoed)
    pair[1].move("send", echoed)
    pair[0].stream.synchronize()
    assert incoming.item() == 1


def test_an_empty_send_needs_a_partner_and_an_empty_collective_does_not(pair):
    pair[0].comm.allReduce(0, 0, 0, FLOAT, nccl.NCCL_SUM, pair[0].stream.cuda_stream)
    assert pair[0].stream.record_event().query()
    sent = pair[0].move("send", torch.ones(0))
    assert not sent.query()
    pair[1].move("recv", torch.ones(0))
    sent.synchronize()


def test_only_its_own_abort_releases_a_rank_and_leaves_garbage(pair):
    buffer = torch.full((1,), -1.0)
    received = pair[0].move("recv", buffer)
    pair[1].comm.abort()
    pair[0].comm.check_async_error()
    assert not received.query()
    pair[0].comm.abort()
    received.synchronize()
    assert buffer.item() == -1
    with pytest.raises(nccl.NcclError, match="INVALID_ARGUMENT") as caught:
        pair[0].move("recv", buffer)
    assert caught.value.status == 4
