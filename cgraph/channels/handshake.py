"""Both sides of a new connection prove that they know the secret, without sending it.

Every message has a fixed size, and the first two are random, so a stranger controls no
allocation and learns nothing.
"""

import hmac
import os
import socket
import struct

Key = tuple[int, int]  # what the connection is for

_NONCE = 32
_PROOF = 32
_KEY = struct.Struct("<QQ")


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


def introduce(connection: socket.socket, secret: bytes, key: Key) -> None:
    """The dialling side."""
    greeting = os.urandom(_NONCE) + _KEY.pack(*key)
    transcript = _receive(connection, _NONCE) + greeting
    connection.sendall(greeting + _proof(secret, b"dial", transcript))
    _check(connection, _proof(secret, b"listen", transcript))


def challenge(connection: socket.socket, secret: bytes) -> Key:
    """The listening side."""
    nonce = os.urandom(_NONCE)
    connection.sendall(nonce)
    transcript = nonce + _receive(connection, _NONCE + _KEY.size)
    _check(connection, _proof(secret, b"dial", transcript))
    connection.sendall(_proof(secret, b"listen", transcript))
    first, second = _KEY.unpack(transcript[-_KEY.size :])
    return first, second
