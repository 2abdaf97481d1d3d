"""A process that says what each value looks like once it has arrived."""

import enum
import gc
import pickle
import socket
import subprocess
import sys
import tracemalloc
import types

import numpy as np
from ray import cloudpickle

from cgraph.channels import links
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from tests.support import ROOT

MEASURE = "how large are you?"


def facts(value, seen):
    """Its content, what its methods return, and which of its parts are one object."""
    cls = type(value)
    if cls in (type(None), bool, int, float, str, bytes) or isinstance(value, np.generic):
        return repr(value)
    if isinstance(value, enum.Enum):
        return repr(value), value is cls(value.value), getattr(value, "probe", str)()
    if id(value) in seen and value != ():
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if cls is np.ndarray:
        return repr(value), value.dtype.str
    if cls is types.FunctionType:
        return value.__qualname__, repr(value(*[1] * value.__code__.co_argcount))
    if isinstance(value, type):
        return value.__qualname__, getattr(value, "level", None)
    items = [*value] if isinstance(value, list | tuple) else []
    items += [each for item in value.items() for each in item] if isinstance(value, dict) else []
    names = [*getattr(value, "__dict__", ()), *(n for n in "ab" if hasattr(value, n))]
    items += [each for name in names for each in (name, getattr(value, name))]
    kind = facts(cls, seen) if cls.__module__ == "__main__" else cls.__name__
    return kind, [facts(item, seen) for item in items], repr(getattr(value, "probe", str)())


def size():
    """Bytes count from the first call. The resident size would follow the allocator's whims."""
    tracemalloc.start()
    gc.collect()
    return tracemalloc.get_traced_memory()[0], len(gc.get_objects())


class Peer:
    def __init__(self, by_codec, shares_memory=True):
        ours, theirs = socket.socketpair()
        arguments = map(str, (theirs.fileno(), by_codec, shares_memory))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, *arguments],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        end = (
            links.offer(ours, reads=False, messages=4) if shares_memory else links.open_stream(ours)
        )
        self.sender, self._by_codec = Sender([end], links.inline_limit(4)), by_codec

    def show(self, value):
        try:
            self.sender.send(value if self._by_codec else cloudpickle.dumps(value))
        except Exception as error:
            return "unsent", type(error)
        return pickle.load(self._process.stdout)

    def close(self):
        self._process.kill()
        self._process.communicate()
        self.sender.ends[0].close()


def serve(connection, by_codec, shares_memory):
    end = links.accept(connection, reads=True) if shares_memory else links.open_stream(connection)
    receiver = Receiver(end)
    while True:
        message = receiver.read(None)
        try:
            value = receiver.decode(message) if by_codec else pickle.loads(receiver.decode(message))
            answer = size() if type(value) is str and value == MEASURE else facts(value, {})
        except Exception as error:
            answer = "unread", repr(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), *(flag == "True" for flag in sys.argv[2:]))
