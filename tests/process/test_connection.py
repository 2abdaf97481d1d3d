import contextlib
import socket
from dataclasses import dataclass

import pytest

from cgraph.channels import Closed
from cgraph.process.connection import CloseNotice, Connection, PeerState, Request, readable
from tests.support import wait_until


@dataclass
class Double(Request[int]):
    number: int


def over_tcp():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda *pair: [stack.enter_context(contextlib.closing(Connection(s))) for s in pair]


def test_the_last_words_of_a_peer_are_heard_even_after_a_write_to_it_has_failed(connect):
    leaver, stayer = connect(*socket.socketpair())
    leaver.announce_close("why")
    leaver.close()
    stayer.send("too late")
    assert stayer.receive(10) == CloseNotice("why")
    with pytest.raises(Closed):
        stayer.receive(10)
    assert stayer.peer_state is PeerState.LEFT


def test_replies_find_their_requests_in_any_order(connect):
    asker, answerer = connect(*socket.socketpair())
    futures = [asker.request(Double(number)) for number in range(3)]
    for request in [answerer.receive(10) for _ in futures][::-1]:
        answerer.reply(request, 2 * request.number)
    answerer.send("done")
    assert asker.receive(10) == "done"
    assert [future.wait(0) and future.result() for future in futures] == [0, 2, 4]


@pytest.mark.parametrize(
    ("pair", "fate"), [(socket.socketpair, PeerState.DIED), (over_tcp, PeerState.UNREACHABLE)]
)
def test_a_hang_up_without_a_goodbye_is_a_death_only_within_a_node(connect, pair, fate):
    gone, other = connect(*pair())
    assert (other.receive(0), other.peer_state, readable([other], 0)) == (None, PeerState.ALIVE, [])
    gone.close()
    assert readable([gone, other], 10)[0] is gone
    for connection in (gone, other):
        with pytest.raises(Closed):
            connection.receive(10)
    assert (gone.peer_state, other.peer_state) == (PeerState.ALIVE, fate)


def test_a_silent_peer_becomes_unreachable():
    silent, ours = over_tcp()
    with silent, contextlib.closing(Connection(ours, 0.2)) as connection:
        with pytest.raises(Closed, match="silent"):
            wait_until(lambda: connection.receive(0.05))
        assert connection.peer_state is PeerState.UNREACHABLE
