"""Cancels one execution on all of a graph's actors alike.

The ranks of a parallel step may wait for each other inside their methods, where no graph can see
it. So once one has started, its peers must run too. Peers are calls that are equally deep in the
data flow, on different actors.
"""

import networkx as nx

from cgraph.compiler.graph import Graph
from cgraph.process.connection import Connection
from cgraph.process.deadline import Deadline
from cgraph.process.waking import SafeFuture, wait_for_all
from cgraph.runtime import protocol
from cgraph.runtime.futures.target import CANCEL_SECONDS

_SILENCE_SECONDS = 1.0  # an actor that is silent for longer may have started anything


def must_run(graph: Graph, started: set[int]) -> set[int]:
    """The operations that must run, given those that have started."""
    found = set(started)
    for level in reversed([*nx.topological_generations(graph.flow)]):
        found.update(i for i in level if not found.isdisjoint(graph.flow.successors(i)))
        if not found.isdisjoint(level) and len({graph.operations[i].actor for i in level}) > 1:
            found.update(level)
    return found


class Cancellation:
    """Two phases: all actors freeze the execution and say what has started, and then all commit."""

    def __init__(self, graph: Graph, connections: list[Connection], tag: int, number: int) -> None:
        self._graph, self._connections, self._key = graph, connections, (tag, number)
        self._replies: dict[int, SafeFuture[frozenset[int] | None]] = {}  # by process
        self._deadline = Deadline(_SILENCE_SECONDS)
        self._is_decided = False

    def start(self, waits: bool) -> None:
        for process, connection in enumerate(self._connections):
            self._replies[process] = connection.request(protocol.CancelPrepare(*self._key))
        for reply in self._replies.values():
            reply.add_done_callback(self.decide)
        if waits:
            wait_for_all(list(self._replies.values()), CANCEL_SECONDS)

    def decide(self) -> bool:
        """Sends the commit, if it is time. Returns whether that is done."""
        graph = self._graph
        replies = self._replies.copy().items()
        heard = {process: reply.result() or () for process, reply in replies if reply.done()}
        if self._is_decided or (len(heard) < len(graph.actors) and not self._deadline.passed()):
            return self._is_decided
        calls = [operation.step.results[0] for operation in graph.operations]
        started = {
            index
            for index, operation in enumerate(graph.operations)
            if operation.actor not in heard or calls[index] in heard[operation.actor]
        }
        running = frozenset(calls[index] for index in must_run(graph, started))
        for connection in self._connections:
            connection.send(protocol.CancelCommit(*self._key, running))
        self._is_decided = True
        return True
