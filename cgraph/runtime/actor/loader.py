"""Takes one graph from its assignment to a routine in the loop."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cgraph import cluster, plan
from cgraph.channels import links, listener
from cgraph.channels.network import Network
from cgraph.codec import values
from cgraph.devices.lifelines import Lifelines
from cgraph.extras import need_torch
from cgraph.runtime import protocol
from cgraph.runtime.actor.loop import Loop
from cgraph.runtime.actor.routine import Joining, Routine
from cgraph.runtime.actor.wiring import Wiring
from cgraph.runtime.failure import Failure


@dataclass
class Loader:
    wiring: Wiring
    loop: Loop
    door: listener.Listener
    secret: bytes
    reply: Callable[[int, Any], None]
    lead: int | None  # the link whose messages start executions, in place of tickets

    def load(self, request: int) -> None:
        """Replies with a failure, or with the ids of the groups that this actor leads, encoded."""
        self._answer(request, self._load)

    def _answer(self, request: int, work: Callable[[], Any]) -> None:
        try:
            answer = work()
        except BaseException as error:
            answer = Failure.capture(error, f"{self.wiring.name}, loading the graph,")
        if self.wiring.unloaded:  # the host may have missed what was added since
            self.wiring.close()
            self.loop.remove(self.wiring.graph[1])
        self.reply(request, answer)

    def _load(self) -> Any:
        wiring, tag = self.wiring, self.wiring.graph[1]
        self._connect(tag)
        if wiring.assignment.groups or wiring.assignment.teams:
            need_torch("A graph with collectives or device edges")
        if not wiring.assignment.groups:
            self._install(tag)
            return None
        from cgraph.runtime.actor import joining

        def join(ids: dict[int, Any]) -> None:
            joining.join_groups(wiring, ids)
            self._install(tag)

        def on_message(message: tuple[dict[int, int], dict[int, Any]]) -> None:
            requests, ids = message
            self._answer(requests[wiring.assignment.party], lambda: join(ids))

        frame = values.encode(joining.make_ids(wiring))
        self.loop.add(tag, Joining(wiring, self.loop.inbox, on_message))
        return frame.kind, frame.joined()

    def _install(self, tag: int) -> None:
        wiring = self.wiring
        lead = None if self.lead is None else wiring.ends[self.lead]
        self.loop.add(tag, Routine.of_program(wiring), lead)

    def _connect(self, tag: int) -> None:
        """All dial before any waits, and dialling needs only a peer's listener."""
        wiring, assignment = self.wiring, self.wiring.assignment
        mine = {n: link for n, link in assignment.links.items() if link.writer != plan.DRIVER}
        wiring.ends |= dict.fromkeys(assignment.links.keys() - mine, self.loop.inbox)
        network = cluster.network_here(assignment.network)
        for number, link in mine.items():
            if link.writer == assignment.party and link.reader != plan.DRIVER:
                address, nearby = assignment.addresses[link.reader], link.transport == "shm"
                connection = listener.dial(address, self.secret, (tag, number), network, nearby)
                wiring.ends[number] = links.offer(
                    connection, reads=False, messages=link.capacity, timeout=network.timeout
                )
        self._connect_lifelines(tag, network)
        for number, link in mine.items():
            if number not in wiring.ends:
                connection = self.door.take((tag, number), lambda: wiring.unloaded)
                reads = link.reader == assignment.party
                wiring.ends[number] = links.accept(connection, reads=reads, timeout=network.timeout)

    def _connect_lifelines(self, tag: int, network: Network) -> None:
        wiring, assignment = self.wiring, self.wiring.assignment
        for number, group in sorted(assignment.groups.items()):
            rank, connections = group.members.index(assignment.party), {}
            with contextlib.ExitStack() as on_failure:
                for peer in sorted(group.peers(rank), reverse=True):  # so dialling comes first
                    key = tag, protocol.lifeline_number(number, min(rank, peer))
                    if peer > rank:
                        address = assignment.addresses[group.members[peer]]
                        nearby = address.host == network.host
                        connection = listener.dial(address, self.secret, key, network, nearby)
                    else:
                        connection = self.door.take(key, lambda: wiring.unloaded)
                    connections[peer] = on_failure.enter_context(connection)
                wiring.groups["group", number] = Lifelines(connections)
