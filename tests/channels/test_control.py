import socket

import pytest

from cgraph.channels._native import Closed
from cgraph.channels.control import Control


def test_the_last_words_of_a_peer_are_heard_even_after_a_write_to_it_has_failed():
    leaver, stayer = map(Control, socket.socketpair())
    leaver.send("quit", "why")
    leaver.end.close()
    stayer.send("too late")
    assert stayer.receive(10) == ("quit", ("why",))
    with pytest.raises(Closed):
        stayer.receive(10)
