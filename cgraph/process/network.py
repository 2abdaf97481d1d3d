"""How this process uses TCP."""

import errno
import os
import random
import socket
from dataclasses import dataclass

from cgraph.process.sockets import family_of, listening_socket

PORTS_VARIABLE = "CGRAPH_PORT_RANGE"
TIMEOUT_VARIABLE = "CGRAPH_LINK_TIMEOUT"


def ports_from_environment() -> range | None:
    text = os.environ.get(PORTS_VARIABLE)
    if not text:
        return None
    first, _, last = (part.strip() for part in text.partition("-"))
    if not (first.isdigit() and last.isdigit() and 0 < int(first) <= int(last) < 65536):
        raise ValueError(f"{PORTS_VARIABLE} must be like 40000-40100, not {text!r}.")
    return range(int(first), int(last) + 1)


def timeout_from_environment() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "10"
    if not text.replace(".", "", 1).isdigit() or not 1 <= float(text) <= 86400:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be from 1 to 86400 seconds, not {text!r}.")
    return float(text)


@dataclass(frozen=True)
class Network:
    """A process's TCP settings: its address, port range and link timeout."""

    host: str  # this node's address, and the only one to listen on
    ports: range | None = None  # None takes any free port
    timeout: float = 10.0  # how long a link may be silent

    def listen(self) -> socket.socket:
        ports = self.ports or range(1)
        for port in random.SystemRandom().sample(ports, len(ports)):
            try:
                return listening_socket(family_of(self.host), (self.host, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise OSError(
            errno.EADDRINUSE,
            f"No port from {ports[0]} to {ports[-1]} is free on {self.host}. Each actor needs "
            f"one, so widen {PORTS_VARIABLE}",
        )
