"""Cancels one execution on all of a graph's actors alike.

The ranks of a parallel step may wait for each other inside their methods, where no graph can see
it. So once one has started, its peers must run too. Peers are calls that are equally deep in the
data flow, on different actors.
"""

from concurrent.futures import Future, wait

import networkx as nx

from cgraph.compiler.graph import Graph
from cgraph.process.connection import Connection
from cgraph.process.deadline import Deadline
from cgraph.runtime import protocol

ACK_SECONDS = 0.2  # how long `cancel` waits for actors to hear
_PATIENCE_SECONDS = 1.0  # an actor that is silent for longer may have started anything


def spared(graph: Graph, started: set[int]) -> set[int]:
    """The operations that must run, given those that have started."""
    found = set(started)
    for level in reversed([*nx.topological_generations(graph.flow)]):
        found.update(i for i in level if not found.isdisjoint(graph.flow.successors(i)))
        if not found.isdisjoint(level) and len({graph.operations[i].actor for i in level}) > 1:
            found.update(level)
    return found


class Cancellation:
    def __init__(self, graph: Graph, connections: list[Connection], tag: int, number: int) -> None:
        self._graph, self._connections, self._key = graph, connections, (tag, number)
        self._replies: dict[int, Future[frozenset[int]]] = {}  # by party
        self._deadline = Deadline(_PATIENCE_SECONDS)
        self._is_decided = False

    def start(self, waits: bool) -> None:
        for party, connection in enumerate(self._connections):
            self._replies[party] = connection.request(protocol.Cancel(*self._key))
        for reply in self._replies.values():
            reply.add_done_callback(lambda _: self.decide())
        wait(self._replies.values(), ACK_SECONDS * waits)

    def decide(self) -> bool:
        """Sends the verdict, if it is time. Returns whether that is done."""
        graph = self._graph
        heard = {party: r.result() for party, r in self._replies.copy().items() if r.done()}
        if self._is_decided or (len(heard) < len(graph.actors) and not self._deadline.passed()):
            return self._is_decided
        calls = [operation.step.results[0] for operation in graph.operations]
        started = {
            index
            for index, operation in enumerate(graph.operations)
            if operation.actor not in heard or calls[index] in heard[operation.actor]
        }
        verdict = protocol.Verdict(*self._key, frozenset(calls[i] for i in spared(graph, started)))
        for connection in self._connections:
            connection.send(verdict)
        self._is_decided = True
        return True
