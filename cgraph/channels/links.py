"""Turns an authenticated connection into one end of a link."""

import errno
import math
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable

from cgraph._native import HEADER_SIZE, INLINE_LIMIT, RING_ALIGN, End, RingEnd, StreamEnd
from cgraph.channels import tls

SIZE_LIMIT_VARIABLE = "CGRAPH_MAX_MESSAGE_BYTES"
SPARE_SECONDS = 1.0  # how long a pool keeps a block that nobody uses

_CAPACITY = struct.Struct("<Q")
_HEARTBEATS = 5  # in each timeout
_RING_BUDGET = 256 << 10
_POLL_MILLISECONDS = 100


def size_limit() -> int:
    """The largest message that a socket carries."""
    return int(os.environ.get(SIZE_LIMIT_VARIABLE, 16 << 30))


def inline_limit(messages: int) -> int:
    """The largest inline message for a ring that must hold this many at once."""
    record = max(_RING_BUDGET // messages // RING_ALIGN, 1) * RING_ALIGN
    return min(record - HEADER_SIZE, INLINE_LIMIT)


def ring_capacity(messages: int) -> int:
    """The bytes that hold this many messages, each within `inline_limit(messages)`."""
    record = inline_limit(messages) + HEADER_SIZE
    return messages * math.ceil(record / RING_ALIGN) * RING_ALIGN


def is_local(connection: socket.socket) -> bool:
    return connection.family == socket.AF_UNIX


def offer(connection: socket.socket, *, reads: bool, messages: int, timeout: float = 0) -> End:
    """Opens the dialling side of a link: on one node a ring that holds this many messages."""
    if not is_local(connection):
        return open_stream(connection, timeout, reads=reads, writes=not reads)
    with connection:
        capacity = ring_capacity(messages)
        fd = RingEnd.create_file(capacity)
        try:
            socket.send_fds(connection, [_CAPACITY.pack(capacity)], [fd])
        except BaseException:
            os.close(fd)
            raise
        return RingEnd(fd, capacity, reads, connection.detach())


def _never() -> bool:
    return False


def accept(
    connection: socket.socket,
    *,
    reads: bool,
    timeout: float = 0,
    give_up: Callable[[], bool] = _never,
) -> End:
    """Opens the other side of an `offer`, which Ctrl-C may have cut short."""
    if not is_local(connection):
        return open_stream(connection, timeout, reads=reads, writes=not reads)
    with connection:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while not poller.poll(_POLL_MILLISECONDS):
            if give_up():
                raise ConnectionAbortedError("the peer never shared its memory")
        data, fds, flags, _ = socket.recv_fds(connection, _CAPACITY.size, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not fds:
            raise ConnectionError("the peer hung up before it shared its memory")
        os.set_inheritable(fds[0], False)
        return RingEnd(fds[0], _CAPACITY.unpack(data)[0], reads, connection.detach())


def keep_alive(connection: socket.socket, timeout: float) -> None:
    """Has the kernel notice a lost node, even while the process there is busy."""
    period = max(int(timeout / _HEARTBEATS), 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, period)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, max(int(timeout / period) - 1, 1))


def open_stream(
    connection: socket.socket, timeout: float = 0, *, reads: bool = True, writes: bool = True
) -> End:
    """Opens a link on the socket itself. Over TCP, `poll` fails it after `timeout` of silence."""
    if is_local(connection):
        timeout = 0  # the peer's death closes it
    elif isinstance(connection, ssl.SSLSocket):
        # Heartbeats would need the relay, and so the GIL. The kernel's probes need neither.
        if timeout:
            keep_alive(connection, timeout)
        connection = tls.tunnel(connection)
        timeout = 0
    heartbeat = timeout / _HEARTBEATS if writes else 0.0
    read_timeout = timeout if reads else 0.0
    return StreamEnd(connection.detach(), size_limit(), heartbeat, read_timeout, reads and writes)


def poll(end: End) -> bool:
    """Frees a link's unused memory, and returns True if it has just found the link silent.

    Call it a few times a second.
    """
    end.trim(SPARE_SECONDS)
    return end.check_silence()


def flush(end: End, timeout: float = math.inf) -> None:
    """Waits until closing would drop nothing, or the reader has taken nothing for `timeout`."""
    left = end.backlog()
    moved_at = time.monotonic()
    while left and time.monotonic() - moved_at < timeout:
        time.sleep(0.001)
        previous = left
        left = end.backlog()
        if left != previous:
            moved_at = time.monotonic()
