"""Sockets that no child inherits. A child's copy would hide its parent's death."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

from cgraph.process import state


def _open_sockets() -> dict[int, int]:
    """The inode of each descriptor that is a socket."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found[fd] = status.st_ino
    return found


class _Sockets(state.ProcessLocal):
    """Tracks cgraph's sockets, so that the child of a fork can drop them.

    They are known by their inodes, since a descriptor passes from one owner to the next.
    """

    def __init__(self) -> None:
        self.inodes: set[int] = set()
        self.most = 1024  # before those that have closed are forgotten

    def disown(self) -> None:
        with open(os.devnull) as null:  # each number stays taken, as its owner may yet close it
            for fd in (fd for fd, inode in _open_sockets().items() if inode in self.inodes):
                os.dup2(null.fileno(), fd, inheritable=False)


def _own(open_descriptor: Callable[[], int]) -> socket.socket:
    with state.no_fork:
        sockets = _Sockets.get()
        if len(sockets.inodes) > sockets.most:
            with contextlib.suppress(OSError):  # there may be no descriptor to look with
                sockets.inodes &= set(_open_sockets().values())
                sockets.most = 2 * len(sockets.inodes) + 1024
        fd = open_descriptor()
        sockets.inodes.add(os.fstat(fd).st_ino)
    return socket.socket(fileno=fd)


def new_socket(family: int) -> socket.socket:
    return _own(lambda: socket.socket(family).detach())


def accept(server: socket.socket) -> socket.socket:
    """Accepts a connection that no child inherits. The server must not block."""
    return _own(lambda: server._accept()[0])  # type: ignore[attr-defined]


def family_of(host: str) -> int:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listening_socket(family: int, address: Any) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        server = on_failure.enter_context(new_socket(family))
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.setblocking(False)
        server.bind(address)
        server.listen(1024)
        on_failure.pop_all()
    return server
