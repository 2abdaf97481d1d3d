"""Stands between a process and the listeners that it dials, to cut or stall its connections."""

import contextlib
import socket
import threading

from cgraph.process import service

_direct = service._connect_by_tcp


def dial_through(port):
    """Runs in the dialling process. None restores direct dialling."""

    def connect(address, timeout):
        connection = socket.create_connection(("127.0.0.1", port), timeout)
        connection.sendall(address.port.to_bytes(2, "little"))
        return connection

    service._connect_by_tcp = connect if port else _direct


class Proxy:
    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.connections = []  # of the dialler's socket and the listener's
        self._stalled = set()
        self._closed = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                dialler, _ = self._server.accept()
                port = int.from_bytes(dialler.recv(2, socket.MSG_WAITALL), "little")
                self.connections.append(
                    pair := (dialler, socket.create_connection(("127.0.0.1", port)))
                )
                for way in (pair, pair[::-1]):
                    threading.Thread(target=self._forward, args=way, daemon=True).start()

    def _forward(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and source not in self._stalled:
                target.sendall(data)
        if source in self._stalled:
            self._closed.wait()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def stall(self, index, from_dialler):
        self._stalled.add(self.connections[index][not from_dialler])

    def cut(self, index):
        for connection in self.connections[index]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closed.set()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        for index, pair in enumerate(self.connections):
            self.cut(index)
            for connection in pair:
                connection.close()
