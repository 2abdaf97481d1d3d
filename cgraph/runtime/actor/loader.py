"""Takes one part from its assignment to a program in the loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cgraph.codec import values
from cgraph.codec.failure import Failure
from cgraph.codec.frames import Flat
from cgraph.comm.abort import AbortSignal
from cgraph.compat.extras import need_torch
from cgraph.process import cluster
from cgraph.process.connection import Connection, Request
from cgraph.process.network import Network
from cgraph.process.service import Service
from cgraph.runtime import protocol
from cgraph.runtime.actor.calls import CallProgram, CreditProgram
from cgraph.runtime.actor.loop import Lane
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.program import Joining, Program


@dataclass
class Loader:
    request: protocol.Load
    part: Part
    lane: Lane
    service: Service
    driver: Connection
    is_graph: bool

    def load(self) -> None:
        self._answer(self.request, self._load)

    def _answer(self, request: Request[Any], work: Callable[[], Any]) -> None:
        try:
            answer = work()
        except BaseException as error:
            answer = Failure.capture(error, f"{self.part.name}, loading the graph,")
        if self.part.is_unloaded():  # the agent may have missed what was added since
            self.part.unload()
            self.lane.remove(self.part.tag)
        self.driver.reply(request, answer)

    def _load(self) -> Flat | None:
        part, assignment = self.part, self.part.assignment
        network = cluster.network_here(assignment.network)
        part.links.dial(self.service.secret, part.tag, network)
        self._connect_abort_signals(network)
        part.links.accept(self.service, part.tag, network.timeout, part.is_unloaded)
        if assignment.groups or assignment.host_groups:
            need_torch("A graph with collectives or device edges")
        if not assignment.groups:
            self._install()
            return None
        from cgraph.runtime.actor import joining

        def join(message: tuple[dict[int, protocol.JoinGroups], dict[int, Any]]) -> None:
            requests, ids = message

            def work() -> None:
                joining.join_groups(part, ids)
                self._install()

            self._answer(requests[assignment.party], work)

        ids = values.encode(joining.make_ids(part)).flat()
        if part.start_joining():
            self.lane.add(Joining(part, self.lane.inbox, join))
        return ids

    def _install(self) -> None:
        part, lead = self.part, self.request.lead
        if not self.is_graph:
            part.start_running()
            self.lane.add(calls := CallProgram(part, self.lane))
            return self.lane.add(CreditProgram(calls, self.lane))
        program = Program.of(part)
        if part.start_running():
            self.lane.add(program, None if lead is None else part.links.receiver(lead))

    def _connect_abort_signals(self, network: Network) -> None:
        part, assignment = self.part, self.part.assignment
        for number, group in sorted(assignment.groups.items()):
            rank = group.members.index(assignment.party)
            peers = {peer: assignment.addresses[group.members[peer]] for peer in group.peers(rank)}
            purpose = part.tag, number + 1  # whose keys lie above all links' numbers
            sockets = self.service.connect_ranks(rank, peers, purpose, network, part.is_unloaded)
            part.groups[number] = AbortSignal(sockets)
