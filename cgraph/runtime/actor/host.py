"""Serves one driver: loads and unloads its graphs, and cleans up when it leaves or dies."""

import contextlib
import threading
import time
from typing import Any

import ray

from cgraph import plan
from cgraph.channels import links
from cgraph.channels._native import Closed, End
from cgraph.channels.listener import Listener
from cgraph.compiler.placement import Place
from cgraph.runtime import handoff, protocol
from cgraph.runtime.actor import routine
from cgraph.runtime.actor.loop import Loop
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.steps import Wiring
from cgraph.runtime.failure import Failure
from cgraph.runtime.protocol import Assignment, Control, Invitation, Occupied, Welcome

_CONNECT_SECONDS = 30.0  # for a driver that died between its Ray call and its connection

_lock = threading.RLock()
_host: "Host | None" = None


def attach(instance: Any, invitation: Invitation) -> Welcome | Occupied:
    """The first step of compiling, run by `__ray_call__`. It never waits."""
    global _host
    with _lock:
        if _host and not _host.is_gone():
            if _host.session != invitation.session or _host.ending:
                return _host.occupied(invitation.driver)
        else:
            _host = Host(instance, invitation)
        _host.invitations[invitation.tag] = invitation
        return Welcome(_host.listener.address, Place(ray.get_runtime_context().get_node_id()))


def withdraw(instance: Any, session: str, tag: int) -> None:
    """Undoes `attach`, for a compile that failed before it could say so on the socket."""
    with _lock:
        if _host and _host.session == session:
            _host.invitations.pop(tag, None)


def _own_ends(wiring: Wiring) -> list[End]:
    """All but the inbox, which the actor's graphs share."""
    ends = wiring.ends.copy().items()
    return [end for n, end in ends if wiring.assignment.links[n].writer != plan.DRIVER]


class Host:
    def __init__(self, instance: Any, invitation: Invitation) -> None:
        self.driver, self.session = invitation.driver, invitation.session
        self.invitations = {invitation.tag: invitation}
        self.ending = False
        self.listener = Listener(invitation.secret)
        self._methods = Methods(instance)
        self._graphs: dict[int, Wiring] = {}
        self._loop: Loop | None = None
        self._overdue: tuple[Wiring, float] | None = None  # an unloaded graph's call, and its time
        self._stuck: str | None = None
        self._thread = threading.Thread(target=self._live, name="cgraph-host", daemon=True)
        self._thread.start()

    def is_gone(self) -> bool:
        return not self._thread.is_alive() and not (self._loop and self._loop.thread.is_alive())

    def occupied(self, driver: str) -> Occupied:
        call = self._abandoned_call() if self.ending else None
        return Occupied(driver != self.driver and not self.ending, call, bool(self._stuck_call()))

    def _live(self) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS

        def give_up() -> bool:
            self.ending = self.ending or not self.invitations or time.monotonic() > deadline
            return self.ending

        with contextlib.ExitStack() as stack, contextlib.suppress(Closed, OSError):
            stack.callback(self.invitations.clear)
            stack.callback(self.listener.close)
            self._control = Control(self.listener.take(protocol.CONTROL_KEY, give_up))
            stack.callback(self._control.end.close)  # which tells the driver that all is freed
            stack.callback(self.listener.close)
            inbox = links.accept(self.listener.take(protocol.INBOX_KEY, give_up), reads=True)
            self._loop = loop = Loop(inbox, self._methods, self._control.send)
            stack.callback(self._clear_out, loop)
            self._serve(loop)
        self.ending = True
        del self._methods

    def _serve(self, loop: Loop) -> None:
        while True:
            match self._control.receive(protocol.TICK_SECONDS):
                case "load", args:
                    threading.Thread(
                        target=self._load, args=(loop, *args), name="cgraph-load", daemon=True
                    ).start()
                case "unload", (request, tag, patience):
                    unclaimed = self._unload(loop, tag, patience, driver_lives=True)
                    self._watch_for_stuck_call()
                    self._control.send("reply", request, unclaimed)
                case "leave", _:
                    return
            self._watch_for_stuck_call()
            for end in (
                loop.inbox,
                *(e for w in self._graphs.copy().values() for e in _own_ends(w)),
            ):
                end.trim(protocol.SPARE_SECONDS)

    def _load(self, loop: Loop, request: int, tag: int, assignment: Assignment) -> None:
        with _lock:
            if not (invitation := self.invitations.get(tag)):
                return
            wiring = Wiring((self.driver, tag), assignment, self._methods, invitation.peers)
            self._graphs[tag] = wiring
            handoff.begin(wiring.graph)
        failure = None
        try:
            routine.connect(wiring, tag, invitation.secret, self.listener)
            loaded = routine.Routine(wiring, loop.inbox)
            with _lock:
                if not wiring.unloaded:
                    loop.add(tag, loaded)
        except BaseException as error:
            failure = Failure.capture(error, f"{assignment.program.name}, loading the graph,")
        if wiring.unloaded:
            for end in _own_ends(wiring):
                end.close()
        self._control.send("reply", request, failure)

    def _unload(self, loop: Loop, tag: int, patience: float, driver_lives: bool) -> bool:
        with _lock:
            self.invitations.pop(tag, None)
            if wiring := self._graphs.pop(tag, None):
                wiring.unloaded = True
            loop.remove(tag)
        self.listener.discard(lambda key: key[0] == tag)
        if wiring:
            for end in _own_ends(wiring):
                end.close()
            if (current := loop.current) and current.wiring is wiring:
                self._overdue = wiring, time.monotonic() + patience
        return handoff.end((self.driver, tag), driver_lives)

    def _abandoned_call(self) -> str | None:
        current = self._loop.current if self._loop else None
        return current.current_call() if current and current.wiring.unloaded else None

    def _stuck_call(self) -> str | None:
        current, overdue = self._loop.current if self._loop else None, self._overdue
        if overdue and current and current.wiring is overdue[0]:
            return current.current_call() if time.monotonic() >= overdue[1] else None
        self._overdue = None
        return None

    def _watch_for_stuck_call(self) -> None:
        if (stuck := self._stuck_call()) != self._stuck:
            self._stuck = stuck
            self._control.send("stuck", stuck)

    def _clear_out(self, loop: Loop) -> None:
        self.ending = True
        for tag in list(self._graphs):
            self._unload(loop, tag, protocol.GRACE_SECONDS, driver_lives=False)
        loop.inbox.close()
        loop.thread.join(0 if self._stuck else 0.2)
        self._control.send("stuck", self._abandoned_call())
