"""Serves one driver: loads and unloads its graphs, and cleans up when it leaves or dies."""

import contextlib
import functools
import os
import threading
import time
from typing import Any

import ray

from cgraph import accelerator, cluster, mock_nccl
from cgraph.channels import links
from cgraph.channels._native import Closed, End
from cgraph.channels.control import TICK_SECONDS, Control
from cgraph.channels.listener import Listener
from cgraph.compiler.placement import Place
from cgraph.runtime import handoff, protocol
from cgraph.runtime.actor import blanks
from cgraph.runtime.actor.loader import Loader
from cgraph.runtime.actor.loop import Loop
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.reports import Reporter
from cgraph.runtime.actor.wiring import Wiring
from cgraph.runtime.protocol import Assignment, Invitation, Occupied, Welcome

_lock = threading.RLock()
_host: "Host | None" = None


def attach(instance: Any, invitation: Invitation) -> Welcome | Occupied:
    """The first step of compiling, run by `__ray_call__`. It never waits."""
    global _host
    place = _place(invitation)  # first, as importing torch may take long
    with _lock:
        if _host and not _host.is_gone():
            if _host.session != invitation.session or _host.ending:
                return _host.occupied(invitation.driver)
        else:
            _host = Host(instance, invitation)
        _host.invitations[invitation.tag] = invitation
        return Welcome(_host.listener.address, place, os.getpid())


def withdraw(instance: Any, session: str, tag: int) -> None:
    """Undoes `attach`, for a compile that failed before it could say so on the socket."""
    with _lock:
        if _host and _host.session == session:
            _host.invitations.pop(tag, None)


def identify(instance: Any) -> int:
    """Tells a driver that has lost its connection whether this is still the same process."""
    return os.getpid()


def _place(invitation: Invitation) -> Place:
    context, problem = ray.get_runtime_context(), None
    mock_nccl._install_as(invitation.mock)
    gpus = tuple(context.get_accelerator_ids().get("GPU", ()))
    can_share = False
    if gpus and invitation.uses_devices:
        can_share = accelerator.current.queues_kernels and accelerator.current.is_available()
        try:
            accelerator.current.nccl()
        except RuntimeError as error:
            problem = str(error)
    return Place(context.get_node_id(), gpus, problem, os.environ.get("NCCL_HOSTID"), can_share)


class Host:
    def __init__(self, instance: Any, invitation: Invitation) -> None:
        self.driver, self.session = invitation.driver, invitation.session
        self.invitations = {invitation.tag: invitation}
        self.ending = False
        self.listener = Listener(invitation.secret, cluster.network_here(invitation.network))
        self._methods = Methods(instance)
        self._graphs: dict[int, Wiring] = {}
        self._loop: Loop | None = None
        self._overdue: tuple[Wiring, float] | None = None  # an unloaded graph's call, and its time
        self._stuck: str | None = None
        self._thread = threading.Thread(
            target=self._live, args=(invitation.network.timeout,), name="cgraph-host", daemon=True
        )
        self._thread.start()

    def is_gone(self) -> bool:
        return not self._thread.is_alive() and not (self._loop and self._loop.thread.is_alive())

    def occupied(self, driver: str) -> Occupied:
        call = self._abandoned_call() if self.ending else None
        return Occupied(driver != self.driver and not self.ending, call, bool(self._stuck_call()))

    def _live(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout  # for a driver that died before it connected

        def give_up() -> bool:
            self.ending = self.ending or not self.invitations or time.monotonic() > deadline
            return self.ending

        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(self.invitations.clear)
            stack.callback(self.listener.close)
            self._control = Control(self.listener.take(protocol.CONTROL_KEY, give_up), timeout)
            stack.callback(self._control.end.close)  # which tells the driver that all is freed
            stack.callback(self.listener.close)
            try:
                connection = self.listener.take(protocol.INBOX_KEY, give_up)
                inbox = links.accept(connection, reads=True, timeout=timeout)
                self._loop = loop = Loop(inbox, self._methods)
                stack.callback(self._clear_out, loop)
                with blanks.pool() as pool:
                    self._serve(loop, pool)
            except Exception as error:  # lest the driver take the hang-up for a death
                self._control.send(
                    "quit", error.args[0] if isinstance(error, Closed) else repr(error)
                )
        self.ending = True
        del self._methods

    def _serve(self, loop: Loop, pool: End) -> None:
        reporter = Reporter(loop)
        while True:
            match self._control.receive(TICK_SECONDS):
                case "load", args:
                    self._begin_loading(loop, *args)
                case "tickets", (number,):
                    loop.expect_tickets_from(number)
                case "unload", (request, tag, patience):
                    unclaimed = self._unload(loop, tag, patience, driver_lives=True)
                    self._watch_for_stuck_call()
                    self._control.send("reply", request, unclaimed)
                case "report", (request, tag, question, *details):
                    asked = self._graphs.get(tag)
                    self._control.send(
                        "reply", request, asked and getattr(reporter, question)(asked, *details)
                    )
                case "leave", _:
                    return
            self._watch_for_stuck_call()
            reporter.look()
            links.tend(pool)
            links.tend(self._control.end)
            if links.tend(loop.inbox) or loop.inbox.error:
                raise Closed(loop.inbox.error, loop.inbox)
            for wiring in self._graphs.copy().values():
                wiring.tend()

    def _begin_loading(
        self, loop: Loop, request: int, tag: int, assignment: Assignment, lead: int | None
    ) -> None:
        def tell_driver(name: str, *args: Any) -> None:
            self._control.send(name, tag, *args)

        if invitation := self.invitations.get(tag):
            wiring = Wiring(
                (self.driver, tag), assignment, self._methods, invitation.peers, tell_driver
            )
            self._graphs[tag] = wiring
            handoff.begin(wiring.graph)
            reply = functools.partial(self._control.send, "reply")
            loader = Loader(wiring, loop, self.listener, invitation.secret, reply, lead)
            threading.Thread(
                target=loader.load, args=(request,), name="cgraph-load", daemon=True
            ).start()

    def _unload(self, loop: Loop, tag: int, patience: float, driver_lives: bool) -> bool:
        self.invitations.pop(tag, None)
        self.listener.discard(lambda key: key[0] == tag)
        if wiring := self._graphs.pop(tag, None):
            loop.remove(tag)  # first, so that no method starts once the graph counts as unloaded
            wiring.close()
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
