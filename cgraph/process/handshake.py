"""Both sides of a new connection prove that they know the secret, without sending it.

Every message has a fixed size, and the first two are random, so a stranger controls no
allocation and learns nothing.
"""

import hmac
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

Key = tuple[int, int]  # what the connection is for, within its service

_NONCE = 32
_PROOF = 32
_PURPOSE = struct.Struct("<QQQ")  # the service and the key


class HandshakeError(ConnectionError):
    pass


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, b"cgraph 1 " + role + transcript, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise HandshakeError("the peer hung up during the handshake")
        data += more
    return data


def _check(connection: socket.socket, expected: bytes) -> None:
    if not hmac.compare_digest(_receive(connection, _PROOF), expected):
        raise HandshakeError("the peer does not know the secret")


def introduce(connection: socket.socket, service: int, secret: bytes, key: Key) -> None:
    """The dialling side."""
    greeting = os.urandom(_NONCE) + _PURPOSE.pack(service, *key)
    transcript = _receive(connection, _NONCE) + greeting
    connection.sendall(greeting + _proof(secret, b"dial", transcript))
    _check(connection, _proof(secret, b"listen", transcript))


def challenge(connection: socket.socket, find_service: Callable[[int], Any]) -> tuple[Any, Key]:
    """The listening side. Each service has a secret of its own."""
    nonce = os.urandom(_NONCE)
    connection.sendall(nonce)
    transcript = nonce + _receive(connection, _NONCE + _PURPOSE.size)
    number, first, second = _PURPOSE.unpack(transcript[-_PURPOSE.size :])
    service = find_service(number)
    secret = service.secret if service else os.urandom(_NONCE)
    _check(connection, _proof(secret, b"dial", transcript))
    connection.sendall(_proof(secret, b"listen", transcript))
    return service, (first, second)
