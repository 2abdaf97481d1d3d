import contextlib
import socket

import pytest

from cgraph.channels import frames, links
from cgraph.channels._native import Port
from cgraph.channels.frames import Frame
from cgraph.channels.listener import Listener, dial
from cgraph.channels.network import Network
from tests.support import tls_variables

MESSAGES = 8
SECRET = b"secret"
LOOPBACK = Network("127.0.0.1")


class Channel:
    def __init__(self, writer, reader):
        self.writer, self.reader = writer, reader
        self.port = Port([writer], links.inline_limit(MESSAGES))

    def send(self, *parts, kind=1):
        frame = Frame(kind, list(parts), sum(map(len, parts)))
        frames.write(self.port, frames.stage_all(frame, self.port))

    def close(self):
        self.writer.close()
        self.reader.close()


def open_ring():
    one, other = socket.socketpair()
    writer = links.offer(one, reads=False, messages=MESSAGES)
    return Channel(writer, links.accept(other, reads=True))


def open_dialled(nearby=False):
    with contextlib.closing(Listener(SECRET, LOOPBACK)) as door:
        connection = dial(door.address, SECRET, (1, 2), LOOPBACK, nearby)
        writer = links.offer(connection, reads=False, messages=MESSAGES)
        return Channel(writer, links.accept(door.take((1, 2), bool), reads=True))


def open_unix_stream():
    return Channel(*map(links.open_stream, socket.socketpair()))


OPENERS = {"ring": open_ring, "unix": open_unix_stream, "tcp": open_dialled, "tls": open_dialled}


@pytest.fixture
def use_tls(monkeypatch, tmp_path):
    for name, value in tls_variables(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=OPENERS)
def open_channel(request):
    if request.param == "tls":
        request.getfixturevalue("use_tls")
    opened = []
    yield lambda: opened.append(OPENERS[request.param]()) or opened[-1]
    for channel in opened:
        channel.close()


@pytest.fixture
def channel(open_channel):
    return open_channel()
