import socket

import pytest

from cgraph.channels import frames, links
from cgraph.channels._native import Port
from cgraph.channels.frames import Frame

MESSAGES = 8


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


def open_unix_stream():
    return Channel(*map(links.open_stream, socket.socketpair()))


OPENERS = {"ring": open_ring, "unix stream": open_unix_stream}


@pytest.fixture(params=OPENERS)
def open_channel(request):
    opened = []
    yield lambda: opened.append(OPENERS[request.param]()) or opened[-1]
    for channel in opened:
        channel.close()


@pytest.fixture
def channel(open_channel):
    return open_channel()
