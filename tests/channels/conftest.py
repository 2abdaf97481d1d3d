import contextlib
import socket

import pytest

from cgraph.channels import links
from cgraph.codec.frames import Frame
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from cgraph.process.network import Network
from cgraph.process.service import Service, dial
from tests.support import descriptors

MESSAGES = 8
SECRET = b"secret"
LOOPBACK = Network("127.0.0.1")


class Channel:
    def __init__(self, writer, reader):
        self.writer, self.reader = writer, reader
        self.sender = Sender([writer], links.inline_limit(MESSAGES))
        self.receiver = reader and Receiver(reader)

    def send(self, *parts, kind=1):
        frame = Frame(kind, list(parts), sum(map(len, parts)))
        self.sender.write(self.sender.stage(frame))

    def close(self):
        self.writer.close()
        self.reader.close()


def open_ring():
    one, other = socket.socketpair()
    writer = links.offer(one, reads=False, messages=MESSAGES)
    return Channel(writer, links.accept(other, reads=True))


def memory_file():
    return next(fd for fd, name in descriptors().items() if "memfd:cgraph" in name)


def open_dialled(nearby=False):
    with contextlib.closing(Service(SECRET, LOOPBACK)) as service:
        connection = dial(service.address, SECRET, (1, 2), LOOPBACK, nearby)
        writer = links.offer(connection, reads=False, messages=MESSAGES)
        return Channel(writer, links.accept(service.take((1, 2), bool), reads=True))


def open_unix_stream():
    return Channel(*map(links.open_stream, socket.socketpair()))


OPENERS = {"ring": open_ring, "unix": open_unix_stream, "tcp": open_dialled, "tls": open_dialled}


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
