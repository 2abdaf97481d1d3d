"""cgraph's agents in an actor. Each loads and unloads one session's work, and cleans up after."""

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
from cgraph.process.handshake import VersionError
from cgraph.process.service import Service
from cgraph.process.state import ProcessLocal, spawn
from cgraph.runtime import protocol
from cgraph.runtime.actor import ranges
from cgraph.runtime.actor.allocation import Allocator
from cgraph.runtime.actor.calls import CallProgram
from cgraph.runtime.actor.links import Links
from cgraph.runtime.actor.loader import Loader
from cgraph.runtime.actor.loop import Lane, Loops
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.reports import Reporter
from cgraph.runtime.borrowing import Borrowed
from cgraph.runtime.protocol import Invitation, Occupied, Welcome


class Agents(ProcessLocal):
    """Any process may make direct calls, but only one at a time may have graphs here."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.all: list[Agent] = []


def attach(instance: Any, invitation: Invitation) -> Welcome | Occupied:
    """The first step of compiling or calling, run by `__ray_call__`. It never waits."""
    place, agents = _place(invitation), Agents.get()  # first, as importing torch may take long
    with agents.lock:
        agents.all = [agent for agent in agents.all if not agent.is_gone()]
        for agent in agents.all:
            if occupied := agent.objection(invitation):
                return occupied
        if not (mine := next((agent for agent in agents.all if agent.serves(invitation)), None)):
            agents.all.append(mine := Agent(instance, invitation))
        mine.invitations[invitation.tag] = invitation
        return Welcome(mine.service.address, place, os.getpid())


def withdraw(instance: Any, driver: str, tag: int) -> None:
    """Undoes `attach`, for a compile that failed before it could say so on the connection."""
    with (agents := Agents.get()).lock:
        for agent in agents.all:
            if agent.driver == driver:
                agent.invitations.pop(tag, None)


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
        self._lane_number = invitation.lane
        self.invitations = {invitation.tag: invitation}
        self.ending = False
        self._methods = Methods(instance)
        self.service = Service(invitation.secret, cluster.network_here(invitation.network))
        self.parts: dict[int, Part] = {}
        self.lane: Lane | None = None
        self._overdue: tuple[Part, Deadline] | None = None  # an unloaded graph's call
        self._stuck: str | None = None
        self._thread = spawn("agent", self._live, invitation.network.timeout)

    def is_gone(self) -> bool:
        return not self._thread.is_alive() and not (self.lane and not self.lane.is_over.is_set())

    def serves(self, invitation: Invitation) -> bool:
        return (self.driver, self.session) == (invitation.driver, invitation.session)

    def objection(self, invitation: Invitation) -> Occupied | None:
        is_same_driver = self.driver == invitation.driver
        is_same_lane = is_same_driver and self._lane_number == invitation.lane
        if is_same_lane and self.session < invitation.session:
            self.ending = True  # its connection may never close, if Ctrl-C cut it short
        if self.serves(invitation):
            objects, call = self.ending, self._abandoned_call()
        elif invitation.is_graph:
            call = self._abandoned_call()
            objects = bool(call) or (self._has_graphs() and (self.ending or not is_same_driver))
        else:
            return None
        is_in_use = self._has_graphs() and not (is_same_driver or self.ending)
        return Occupied(is_in_use, call, bool(self._stuck_call())) if objects else None

    def _has_graphs(self) -> bool:
        return any(each.is_graph for each in self.invitations.copy().values())

    def _live(self, timeout: float) -> None:
        deadline = Deadline(timeout)  # for a driver that died before it connected

        def give_up() -> bool:
            self.ending = self.ending or not self.invitations or deadline.passed()
            return self.ending

        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, VersionError):
            stack.callback(self.invitations.clear)
            stack.callback(self.service.close)
            self._connection = Connection(self.service.take(protocol.CONTROL_KEY, give_up), timeout)
            stack.callback(self._connection.close)  # which tells the driver that all is freed
            stack.callback(self.service.close)
            try:
                proven = self.service.take(protocol.INBOX_KEY, give_up)
                inbox = Receiver(links.accept(proven, reads=True, timeout=timeout, give_up=give_up))
                self.lane = lane = Loops.get().open_lane(inbox, self._methods)
                stack.callback(self._clear_out, lane)
                self._serve(lane)
            except Exception as error:  # lest the driver take the hang-up for a death
                reason = error.args[0] if isinstance(error, Closed) else repr(error)
                self._connection.say_goodbye(reason)
        self.ending = True
        del self._methods

    def _serve(self, lane: Lane) -> None:
        connection, reporter, inbox = self._connection, Reporter(lane), lane.inbox.end
        while True:
            self._obey(connection.receive(TICK_SECONDS), lane, reporter)
            if connection.fate is Fate.LEFT or self.ending:
                return
            self._watch_for_stuck_call()
            reporter.look()
            ranges.look_for_profilers()
            Allocator.get().tend()
            if links.tend(inbox) or inbox.error:
                raise Closed(inbox.error, inbox)
            for each in self.parts.copy().values():
                each.tend()

    def _obey(self, request: Any, lane: Lane, reporter: Reporter) -> None:
        reply, program = self._connection.reply, lane.programs.get(getattr(request, "tag", 0))
        match request:
            case protocol.Load():
                self._begin_loading(lane, request)
            case protocol.ResumeTickets():
                lane.expect_tickets_from(request.number)
            case protocol.Unload():
                unclaimed = self._unload(lane, request.tag, request.patience, driver_lives=True)
                self._watch_for_stuck_call()
                reply(request, unclaimed)
            case protocol.Cancel() if isinstance(program, CallProgram):
                program.calls.cancel(request.number)
                reply(request, frozenset())
            case protocol.Cancel():
                reply(request, program.freeze(request.number) if program else frozenset())
            case protocol.Verdict() if program:
                program.verdicts.hear(request.number, request.spared)
            case protocol.Grant() if isinstance(program, CallProgram):
                grant = program.calls.grant
                lane.loop.post(lambda: grant((request.number, request.credit)))
            case protocol.Release() if isinstance(program, CallProgram):
                program.calls.answers.release(request.key)
            case protocol.AskStatus():
                part = self.parts.get(request.tag)
                reply(request, reporter.status(part, request) if part else None)
            case protocol.AskBusy():
                reply(request, reporter.busy_seconds(request.tag))
            case protocol.AskClock():
                reply(request, reporter.clock())
            case protocol.Record():
                reply(request, reporter.record(request))

    def _begin_loading(self, lane: Lane, request: protocol.Load) -> None:
        if invitation := self.invitations.get(request.tag):
            graph, assignment = (self.driver, request.tag), request.assignment
            ends, tell_driver = Links(assignment, lane.inbox), self._connection.send
            part = Part(graph, assignment, ends, self._methods, invitation.peers, tell_driver)
            self.parts[request.tag] = part
            for each in self.parts.values() if len(self.parts) > 1 else ():
                each.withheld = (lane.inbox.end,)
            Allocator.get().begin(graph)
            Borrowed.get().begin(graph)
            ranges.look_for_profilers()
            loader = Loader(
                request, part, lane, self.service, self._connection, invitation.is_graph
            )
            spawn("load", loader.load)

    def _unload(self, lane: Lane, tag: int, patience: float, driver_lives: bool) -> bool:
        self.invitations.pop(tag, None)
        self.service.discard(lambda key: key[0] == tag)
        if part := self.parts.pop(tag, None):
            lane.remove(tag)  # first, so that no method starts once the graph counts as unloaded
            part.unload()
            Allocator.get().end(part.graph)
            if (current := lane.current) and current.part is part:
                self._overdue = part, Deadline(patience)
        return Borrowed.get().end((self.driver, tag), driver_lives)

    def _abandoned_call(self) -> str | None:
        current = self.lane.running() if self.lane else None
        return current.current_call() if current and current.part.is_unloaded() else None

    def _stuck_call(self) -> str | None:
        current, overdue = self.lane.running() if self.lane else None, self._overdue
        if overdue and current and current.part is overdue[0]:
            return current.current_call() if overdue[1].passed() else None
        self._overdue = None
        return None

    def _watch_for_stuck_call(self) -> None:
        if (stuck := self._stuck_call()) != self._stuck:
            self._stuck = stuck
            self._connection.send(protocol.Stuck(stuck))

    def _clear_out(self, lane: Lane) -> None:
        self.ending = True
        for tag in list(self.parts):
            self._unload(lane, tag, protocol.GRACE_SECONDS, driver_lives=False)
        lane.inbox.end.close()
        lane.loop.wake()
        if lane.is_over.wait(0 if self._stuck else 0.2) and not lane.loop.lanes:
            assert lane.loop.thread
            lane.loop.thread.join(0.2)
        self._connection.send(protocol.Stuck(self._abandoned_call()))
