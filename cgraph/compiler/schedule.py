"""Puts every event in one total order, and deals each party its own share of it.

The earliest unfinished event then always has its partners ready, so the plan cannot deadlock.
"""

from collections import Counter, defaultdict, deque

import networkx as nx

from cgraph import plan
from cgraph.compiler.graph import Graph, Operation
from cgraph.compiler.placement import Placement
from cgraph.plan import DRIVER, STATUS, TICKET, Call, Drop, Plan, Program, Read, Report, Step, Write


def _in_rounds(graph: Graph) -> list[Operation]:
    """Orders operations by when each could start if all took equally long.

    That keeps bind order on each actor, and puts side by side what can run at once.
    """
    rounds: list[int] = []
    latest: dict[int, int] = defaultdict(int)
    for index, operation in enumerate(graph.operations):
        after = [rounds[source] for source in graph.flow.predecessors(index)]
        latest[operation.actor] = 1 + max([latest[operation.actor], *after])
        rounds.append(latest[operation.actor])
    return [graph.operations[i] for i in sorted(range(len(rounds)), key=rounds.__getitem__)]


class _Dealer:
    """Grows the parties' programs. A reader takes a link's values in the order written."""

    def __init__(self) -> None:
        self.steps: dict[int, list[Step]] = defaultdict(list)
        self.links: dict[tuple[int, int], int] = {}
        self.messages: Counter[int] = Counter()
        self._unread: dict[int, deque[int]] = defaultdict(deque)
        self._present: set[tuple[int, int]] = set()

    def post(self, writer: int, reader: int, value: int) -> int:
        link = self.links.setdefault((writer, reader), len(self.links))
        self._unread[link].append(value)
        self.messages[link] += 1
        return link

    def write(self, writer: int, readers: list[int], value: int) -> None:
        if readers:
            links = tuple(self.post(writer, reader, value) for reader in readers)
            self.steps[writer].append(Write(value, links))

    def fetch(self, writer: int, reader: int, value: int) -> None:
        while (reader, value) not in self._present:
            self._read(self.links[writer, reader], reader)

    def fetch_all(self, writer: int, reader: int) -> None:
        link = self.links.get((writer, reader))
        while link is not None and self._unread[link]:
            self._read(link, reader)

    def _read(self, link: int, reader: int) -> None:
        value = self._unread[link].popleft()
        self.steps[reader].append(Read(link, value))
        self._present.add((reader, value))


def _readers(graph: Graph) -> dict[int, list[int]]:
    """The other parties that need each value. The driver gets a copy for each output."""
    actors: dict[int, dict[int, None]] = defaultdict(dict)
    for operation in graph.operations:
        for value in graph.reads(operation):
            if graph.owner(value) != operation.actor:
                actors[value][operation.actor] = None
    readers = defaultdict(list, {value: list(found) for value, found in actors.items()})
    for value in graph.outputs:
        if value in graph.producer:
            readers[value].append(DRIVER)
    return readers


def _seen(graph: Graph) -> set[tuple[int, int]]:
    """Each (party, value) from which an output can be reached."""
    ends = {graph.producer[value] for value in graph.outputs if value in graph.producer}
    seen = {(graph.owner(value), value) for value in graph.outputs}
    for layer in nx.bfs_layers(graph.flow.reverse(copy=False), list(ends)):
        for operation in (graph.operations[index] for index in layer):
            for value in graph.reads(operation):
                seen |= {(operation.actor, value), (graph.owner(value), value)}
    return seen


def _with_drops(steps: list[Step], constants: set[int]) -> tuple[Step, ...]:
    """Frees each value after its last use, unless the execution is about to end anyway."""
    backwards: list[Step] = []
    needed, more_work = constants | {TICKET}, False
    for step in reversed(steps):
        touched = dict.fromkeys((*plan.uses(step), *plan.defines(step)))
        if more_work and (last := tuple(value for value in touched if value not in needed)):
            backwards.append(Drop(last))
        backwards.append(step)
        needed.update(touched)
        more_work = more_work or isinstance(step, Call)
    return tuple(reversed(backwards))


def schedule(graph: Graph, placement: Placement, depth: int) -> Plan:
    actors = range(len(graph.actors))
    inputs = range(len(graph.signature.selectors))
    readers, dealer = _readers(graph), _Dealer()

    for value in inputs:
        dealer.write(DRIVER, readers[value], value)
    dealer.write(DRIVER, [a for a in actors if (DRIVER, a) not in dealer.links], TICKET)
    for actor in actors:
        dealer.fetch_all(DRIVER, actor)

    for operation in _in_rounds(graph):
        for value in graph.reads(operation):
            if graph.owner(value) != operation.actor:
                dealer.fetch(graph.owner(value), operation.actor, value)
        dealer.steps[operation.actor].append(operation.step)
        for value in operation.step.results:
            dealer.write(operation.actor, readers[value], value)

    # Every operation leads to an output or a report, so the driver knows when all have run.
    outputs, unread = set(graph.outputs), defaultdict(list)
    for index, operation in enumerate(graph.operations):
        if not graph.flow.out_degree(index) and outputs.isdisjoint(operation.step.results):
            unread[operation.actor].append(operation.step.results[0])
    for actor in actors:
        if actor in unread:
            link = dealer.post(actor, DRIVER, STATUS)
            dealer.steps[actor].append(Report(tuple(unread[actor]), link))
        dealer.fetch_all(actor, DRIVER)

    seen, constants = _seen(graph), defaultdict(list)
    for value, bound in graph.constants.items():
        constants[graph.operations[bound.operation].actor].append(value)

    def program(actor: int) -> Program:
        steps = dealer.steps[actor]
        unseen = {v for step in steps for v in plan.defines(step) if (actor, v) not in seen}
        given = tuple(constants[actor])
        return Program(graph.names[actor], _with_drops(steps, set(given)), given, frozenset(unseen))

    return Plan(
        Program("driver", tuple(dealer.steps[DRIVER]), (*inputs, TICKET)),
        tuple(map(program, actors)),
        tuple(
            plan.Link(*pair, placement.transport(*pair), dealer.messages[link] * depth)
            for pair, link in dealer.links.items()
        ),
        graph.outputs,
        depth,
    )
