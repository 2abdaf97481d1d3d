"""cgraph's agent in an actor. It loads and unloads one driver's graphs, and cleans up after it."""

import contextlib
import os
import threading
from typing import Any

import ray

from cgraph import accelerators
from cgraph.channels import Closed, links
from cgraph.codec.receiver import Receiver
from cgraph.compiler.placement import Place
from cgraph.process import cluster
from cgraph.process.connection import TICK_SECONDS, Connection, Fate
from cgraph.process.deadline import Deadline
from cgraph.process.service import Service
from cgraph.process.state import ProcessLocal, spawn
from cgraph.runtime import protocol
from cgraph.runtime.actor.allocation import Allocator
from cgraph.runtime.actor.links import Links
from cgraph.runtime.actor.loader import Loader
from cgraph.runtime.actor.loop import Loop
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.reports import Reporter
from cgraph.runtime.borrowing import Borrowed
from cgraph.runtime.protocol import Invitation, Occupied, Welcome


class Current(ProcessLocal):
    """An actor has one agent at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.agent: Agent | None = None


def attach(instance: Any, invitation: Invitation) -> Welcome | Occupied:
    """The first step of compiling, run by `__ray_call__`. It never waits."""
    place, current = _place(invitation), Current.get()  # first, as importing torch may take long
    with current.lock:
        if not (agent := current.agent) or agent.is_gone():
            agent = current.agent = Agent(instance, invitation)
        elif agent.ending or (agent.driver, agent.session) != (
            invitation.driver,
            invitation.session,
        ):
            if agent.driver == invitation.driver and agent.session < invitation.session:
                agent.ending = True  # its connection may never close, if Ctrl-C cut it short
            return agent.occupied(invitation.driver)
        agent.invitations[invitation.tag] = invitation
        return Welcome(agent.service.address, place, os.getpid())


def withdraw(instance: Any, driver: str, tag: int) -> None:
    """Undoes `attach`, for a compile that failed before it could say so on the connection."""
    with (current := Current.get()).lock:
        if current.agent and current.agent.driver == driver:
            current.agent.invitations.pop(tag, None)


def identify(instance: Any) -> int:
    """Tells a driver that has lost its connection whether this is still the same process."""
    return os.getpid()


def _place(invitation: Invitation) -> Place:
    context, problem = ray.get_runtime_context(), None
    invitation.stand_in.install()
    gpus = tuple(context.get_accelerator_ids().get("GPU", ()))
    can_share = False
    if gpus and invitation.uses_devices:
        can_share = accelerators.current.queues_kernels and accelerators.current.is_available()
        try:
            accelerators.current.nccl()
        except RuntimeError as error:
            problem = str(error)
    return Place(context.get_node_id(), gpus, problem, os.environ.get("NCCL_HOSTID"), can_share)


class Agent:
    def __init__(self, instance: Any, invitation: Invitation) -> None:
        self.driver, self.session = invitation.driver, invitation.session
        self.invitations = {invitation.tag: invitation}
        self.ending = False
        self.service = Service(invitation.secret, cluster.network_here(invitation.network))
        self._methods = Methods(instance)
        self.parts: dict[int, Part] = {}
        self.loop: Loop | None = None
        self._overdue: tuple[Part, Deadline] | None = None  # an unloaded graph's call
        self._stuck: str | None = None
        self._thread = spawn("agent", self._live, invitation.network.timeout)

    def is_gone(self) -> bool:
        return not self._thread.is_alive() and not (self.loop and self.loop.thread.is_alive())

    def occupied(self, driver: str) -> Occupied:
        call = self._abandoned_call() if self.ending else None
        return Occupied(driver != self.driver and not self.ending, call, bool(self._stuck_call()))

    def _live(self, timeout: float) -> None:
        deadline = Deadline(timeout)  # for a driver that died before it connected

        def give_up() -> bool:
            self.ending = self.ending or not self.invitations or deadline.passed()
            return self.ending

        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(self.invitations.clear)
            stack.callback(self.service.close)
            self._connection = Connection(self.service.take(protocol.CONTROL_KEY, give_up), timeout)
            stack.callback(self._connection.close)  # which tells the driver that all is freed
            stack.callback(self.service.close)
            try:
                proven = self.service.take(protocol.INBOX_KEY, give_up)
                inbox = Receiver(links.accept(proven, reads=True, timeout=timeout, give_up=give_up))
                self.loop = loop = Loop(inbox, self._methods)
                stack.callback(self._clear_out, loop)
                self._serve(loop)
            except Exception as error:  # lest the driver take the hang-up for a death
                reason = error.args[0] if isinstance(error, Closed) else repr(error)
                self._connection.say_goodbye(reason)
        self.ending = True
        del self._methods

    def _serve(self, loop: Loop) -> None:
        connection, reporter, inbox = self._connection, Reporter(loop), loop.inbox.end
        while True:
            match request := connection.receive(TICK_SECONDS):
                case protocol.Load():
                    self._begin_loading(loop, request)
                case protocol.ResumeTickets():
                    loop.expect_tickets_from(request.number)
                case protocol.Unload():
                    unclaimed = self._unload(loop, request.tag, request.patience, driver_lives=True)
                    self._watch_for_stuck_call()
                    connection.reply(request, unclaimed)
                case protocol.AskStatus():
                    part = self.parts.get(request.tag)
                    connection.reply(request, reporter.status(part, request) if part else None)
                case protocol.AskClock():
                    connection.reply(request, reporter.clock())
                case protocol.Record():
                    connection.reply(request, reporter.record(request))
            if connection.fate is Fate.LEFT or self.ending:
                return
            self._watch_for_stuck_call()
            reporter.look()
            Allocator.get().tend()
            if links.tend(inbox) or inbox.error:
                raise Closed(inbox.error, inbox)
            for each in self.parts.copy().values():
                each.tend()

    def _begin_loading(self, loop: Loop, request: protocol.Load) -> None:
        if invitation := self.invitations.get(request.tag):
            graph, assignment = (self.driver, request.tag), request.assignment
            ends, tell_driver = Links(assignment, loop.inbox), self._connection.send
            part = Part(graph, assignment, ends, self._methods, invitation.peers, tell_driver)
            self.parts[request.tag] = part
            for each in self.parts.values() if len(self.parts) > 1 else ():
                each.withheld = (loop.inbox.end,)
            Allocator.get().begin(request.tag)
            Borrowed.get().begin(graph)
            spawn("load", Loader(request, part, loop, self.service, self._connection).load)

    def _unload(self, loop: Loop, tag: int, patience: float, driver_lives: bool) -> bool:
        self.invitations.pop(tag, None)
        self.service.discard(lambda key: key[0] == tag)
        if part := self.parts.pop(tag, None):
            loop.remove(tag)  # first, so that no method starts once the graph counts as unloaded
            part.unload()
            Allocator.get().end(tag)
            if (current := loop.current) and current.part is part:
                self._overdue = part, Deadline(patience)
        return Borrowed.get().end((self.driver, tag), driver_lives)

    def _abandoned_call(self) -> str | None:
        current = self.loop.current if self.loop else None
        return current.current_call() if current and current.part.is_unloaded() else None

    def _stuck_call(self) -> str | None:
        current, overdue = self.loop.current if self.loop else None, self._overdue
        if overdue and current and current.part is overdue[0]:
            return current.current_call() if overdue[1].passed() else None
        self._overdue = None
        return None

    def _watch_for_stuck_call(self) -> None:
        if (stuck := self._stuck_call()) != self._stuck:
            self._stuck = stuck
            self._connection.send(protocol.Stuck(stuck))

    def _clear_out(self, loop: Loop) -> None:
        self.ending = True
        for tag in list(self.parts):
            self._unload(loop, tag, protocol.GRACE_SECONDS, driver_lives=False)
        loop.inbox.end.close()
        loop.thread.join(0 if self._stuck else 0.2)
        self._connection.send(protocol.Stuck(self._abandoned_call()))
