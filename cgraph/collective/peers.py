"""A member's connections to the rest of its group, which carry notes and show deaths."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from cgraph.channels import links
from cgraph.channels._native import Closed
from cgraph.channels.control import TICK_SECONDS, Control
from cgraph.errors import ClosedByDeathError, GraphClosedError

_LEAVING_SECONDS = 1.0


class Peers:
    def __init__(
        self, name: str, controls: dict[int, Control], on_loss: Callable[[], None]
    ) -> None:
        self._name, self._controls, self._on_loss = name, controls, on_loss
        self._changed = threading.Condition()
        self._notes: dict[int, deque[Any]] = {peer: deque() for peer in controls}
        self._published: dict[str, bytes] = {}
        self._left: set[int] = set()
        self._loss: str | None = None
        self._closed = False
        self._threads = [
            threading.Thread(target=self._listen, args=(peer,), name="cgraph-peer", daemon=True)
            for peer in controls
        ]
        for thread in self._threads:
            thread.start()

    def _listen(self, peer: int) -> None:
        control = self._controls[peer]
        try:
            while True:
                message = control.receive(TICK_SECONDS)
                links.tend(control.end)
                with self._changed:
                    match message:
                        case "note", (note,):
                            self._notes[peer].append(note)
                        case "publish", (key, value):
                            self._published[key] = value
                        case "leave", _:
                            self._left.add(peer)
                    self._changed.notify_all()
        except Closed as closed:
            if peer not in self._left and not self._closed:
                self.lose(f"rank {peer} has died or cannot be reached ({closed.args[0]})")

    def lose(self, reason: str) -> None:
        """Breaks the group here. Hanging up breaks it for the others too."""
        with self._changed:
            self._loss = self._loss or reason
            self._changed.notify_all()
        for control in self._controls.values():
            control.end.close()
        self._on_loss()

    def is_broken(self) -> bool:
        return bool(self._loss or self._closed or self._left)

    def has_lost(self, peer: int) -> bool:
        return bool(self._loss or peer in self._left)

    def check(self, *needed: int) -> None:
        if self._loss:
            raise ClosedByDeathError(
                f"The collective group {self._name!r} is broken: {self._loss}. "
                "Destroy it, and make it again."
            )
        if self._closed or self._left.intersection(needed):
            raise GraphClosedError(
                f"The collective group {self._name!r} has been destroyed. Make it again."
            )

    def _await(self, present: Callable[[], Any], *needed: int) -> None:
        with self._changed:
            while not present():
                self.check(*needed)
                self._changed.wait()

    def swap(self, note: Any, peers: list[int]) -> dict[int, Any]:
        """Gives these peers a note, and takes one from each."""
        self.check(*peers)
        for peer in peers:
            self._controls[peer].send("note", note)
        for peer in peers:
            self._await(self._notes[peer].__len__, peer)
        return {peer: self._notes[peer].popleft() for peer in peers}

    def publish(self, key: str, value: bytes) -> None:
        self._published[key] = value
        for control in self._controls.values():
            control.send("publish", key, value)

    def await_key(self, key: str) -> bytes:
        self._await(lambda: key in self._published, *self._controls)
        return self._published[key]

    def leave(self) -> None:
        """Gives the others a moment to finish their side of the last operation."""
        for control in self._controls.values():
            control.send("leave")
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._loss or self._left == {*self._controls}, _LEAVING_SECONDS
            )
        for control in self._controls.values():
            control.end.close()
        for thread in self._threads:
            thread.join()
