"""Starts Python processes by forking one that has imported cgraph, Ray and torch already.

The tests start over 200 actors and drivers, and those imports take each of them seconds. A forked
one is still a process of its own, though it shares what those imports set up. With
`--fresh-processes`, which `make test-release` passes, every process starts in the usual way.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.forking.client import SOCKET_VARIABLE

CLIENT = str(Path(__file__).with_name("client.py"))
_SERVER = str(Path(__file__).with_name("server.py"))


@contextlib.contextmanager
def fork_server(*preloaded):
    """Runs a server that imports these modules. Processes that start meanwhile can find it."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/socket"
        listener.bind(address)
        listener.listen(128)  # so that clients wait while the server imports
        command = [sys.executable, "-u", _SERVER, str(listener.fileno()), *preloaded]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # as Ray sets it in its workers
        server = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )
        listener.close()
        with server, mock.patch.dict(os.environ, {SOCKET_VARIABLE: address}):
            yield


def python_command():
    """The command that stands for `python`: the client, while the server runs."""
    return [sys.executable, CLIENT] if SOCKET_VARIABLE in os.environ else [sys.executable]
