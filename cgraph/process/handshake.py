"""Both sides of a new connection prove that they know the secret, and compare their versions.

Every message has a fixed size, and the secret is never sent. So a stranger controls no allocation,
and learns only cgraph's version. No release may change these messages, or it could not tell the
others which version it is.
"""

import hmac
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from cgraph.version import __version__

Key = tuple[int, int]  # what the connection is for, within its service

_MARK = b"cg/v"
_HELLO = struct.Struct("4s12s16s")  # the mark, the version, and a nonce
_PURPOSE = struct.Struct("<QQQ")  # the service and the key
_PROOF = 32


class HandshakeError(ConnectionError):
    """The peer hung up during the handshake, or does not know the secret."""


class VersionError(RuntimeError):
    """The peer knows the secret, but has another version of cgraph."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError, self.args  # as the version that catches it may not have this class


def _hello() -> bytes:
    return _HELLO.pack(_MARK, __version__.encode(), os.urandom(16))


def _version_in(hello: bytes) -> str:
    mark, version, _ = _HELLO.unpack(hello)
    if mark != _MARK:
        return "0.1.0"  # whose whole hello is a nonce
    return str(version.rstrip(b"\0").decode(errors="replace"))


def check_version(theirs: str) -> None:
    """Raises VersionError unless the peer's version equals ours."""
    if theirs != __version__:
        raise VersionError(
            f"A process with cgraph {__version__} cannot work with one that has cgraph {theirs}. "
            "Install the same version on every node, and restart the actors."
        )


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, b"cgraph 1 " + role + transcript, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        if not more:
            raise HandshakeError("the peer hung up during the handshake")
        data += more
    return data


def _check(connection: socket.socket, expected: bytes) -> None:
    if not hmac.compare_digest(_receive(connection, _PROOF), expected):
        raise HandshakeError("the peer does not know the secret")


def introduce(connection: socket.socket, service: int, secret: bytes, key: Key) -> None:
    """Runs the dialling side of the handshake."""
    greeting = _hello() + _PURPOSE.pack(service, *key)
    their_hello = _receive(connection, _HELLO.size)
    transcript = their_hello + greeting
    connection.sendall(greeting + _proof(secret, b"dial", transcript))
    _check(connection, _proof(secret, b"listen", transcript))
    check_version(_version_in(their_hello))


def challenge(
    connection: socket.socket, find_service: Callable[[int], Any]
) -> tuple[Any, Key, str]:
    """Runs the listening side. Returns the service that the peer wants, its key, and its version.

    Each service has a secret of its own.
    """
    hello = _hello()
    connection.sendall(hello)
    their_hello = _receive(connection, _HELLO.size)
    purpose = _receive(connection, _PURPOSE.size)
    transcript = hello + their_hello + purpose
    number, first, second = _PURPOSE.unpack(purpose)
    service = find_service(number)
    secret = service.secret if service else os.urandom(32)
    _check(connection, _proof(secret, b"dial", transcript))
    connection.sendall(_proof(secret, b"listen", transcript))
    return service, (first, second), _version_in(their_hello)
