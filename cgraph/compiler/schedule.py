"""Puts every event in one total order, and gives each process its own share of it.

The earliest unfinished event then always has its partners ready, so the plan cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import networkx as nx

from cgraph.compiler.graph import Graph
from cgraph.compiler.lowering import Lowering
from cgraph.compiler.placement import Placement
from cgraph.ir import plan, topology
from cgraph.ir.plan import DRIVER, STATUS, TRIGGER, Call, Drop, Plan, Program, Report, Step


def _rounds(graph: Graph) -> list[list[int]]:
    """Groups operations by when each could start if all took equally long.

    That keeps bind order on each actor, and puts side by side what can run at once.
    """
    start: dict[int, int] = {}
    free: dict[int, int] = defaultdict(int)
    rounds: dict[int, list[int]] = defaultdict(list)
    for event in graph.events():
        actors = [graph.operations[index].actor for index in event]
        ready = [start[source] + 1 for index in event for source in graph.flow.predecessors(index)]
        when = max([*ready, *(free[actor] for actor in actors)])
        start |= dict.fromkeys(event, when)
        free |= dict.fromkeys(actors, when + 1)
        rounds[when] += event
    return [rounds[when] for when in sorted(rounds)]


def _seen(graph: Graph) -> set[tuple[int, int]]:
    """Each (process, value) whose failure would show in an output."""
    upstream = graph.flow.reverse()
    for event in graph.events():
        nx.add_cycle(upstream, event)  # a failure on one rank shows on all
    ends = {graph.producer[value] for value in graph.outputs if value in graph.producer}
    seen = {(graph.owner(value), value) for value in graph.outputs}
    for layer in nx.bfs_layers(upstream, list(ends)):
        for operation in (graph.operations[index] for index in layer):
            for value in graph.reads(operation):
                seen |= {(operation.actor, value), (graph.owner(value), value)}
            if operation.collective:
                seen |= {(operation.actor, value) for value in operation.step.results}
    return seen


def _with_drops(steps: list[Step], constants: set[int]) -> tuple[Step, ...]:
    """Frees each value after its last use, unless the execution is about to end anyway."""
    backwards: list[Step] = []
    needed, more_work = constants | {TRIGGER}, False
    for step in reversed(steps):
        touched = dict.fromkeys((*plan.uses(step), *plan.defines(step)))
        last = tuple(value for value in touched if value not in needed)
        if more_work and last:
            backwards.append(Drop(last))
        backwards.append(step)
        needed.update(touched)
        more_work = more_work or isinstance(step, Call | plan.Collective)
    return tuple(reversed(backwards))


def _host_group_links(placement: Placement, lowering: Lowering) -> Iterator[plan.Link]:
    for host_group, (members, _) in enumerate(placement.host_groups):
        has_alltoall = len(members) > topology.MOST_IN_A_MESH and any(
            type(step) is plan.Collective
            and (step.method, step.host_group) == ("alltoall", host_group)
            for step in lowering.steps[members[0]]
        )
        pairs = topology.pairs(len(members), has_alltoall)
        for pair in ((members[writer], members[reader]) for writer, reader in pairs):
            yield plan.Link(*pair, placement.transport(*pair), plan.HOST_GROUP_MESSAGES, host_group)


def _ipc_links(placement: Placement, lowering: Lowering, depth: int) -> Iterator[plan.Link]:
    """Yields two links for each IPC group.

    One says which buffer is full, and one which is free again.
    """
    for number, group in enumerate(placement.groups):
        if group.kind == "ipc":
            writer, reader = group.members
            capacity = lowering.messages[lowering.links[writer, reader]] * depth + 1
            for pair in ((writer, reader), (reader, writer)):
                yield plan.Link(*pair, "shm", capacity, group=number)


def schedule(graph: Graph, placement: Placement, depth: int) -> Plan:
    actors = range(len(graph.actors))
    inputs = range(len(graph.signature.selectors))
    rounds, lowering = _rounds(graph), Lowering(graph, placement)
    readers = graph.readers(index for indices in rounds for index in indices)

    for value in inputs:
        lowering.write(DRIVER, readers[value], value)
    lowering.write(DRIVER, [a for a in actors if (DRIVER, a) not in lowering.links], TRIGGER)
    for actor in actors:
        lowering.fetch_all(DRIVER, actor)

    for indices in rounds:
        transfers = []  # these block both sides, so they wait until the round has computed
        for operation in (graph.operations[index] for index in indices):
            actor, step = operation.actor, operation.step
            for value in graph.reads(operation):
                if graph.owner(value) != actor:
                    lowering.fetch(graph.owner(value), actor, value)
            if operation.collective and isinstance(step, plan.Collective):
                step = replace(step, host_group=placement.host_group_of[operation.collective])
            lowering.steps[actor].append(step)
            for value in step.results:
                groups = {
                    reader: placement.group_of.get((value, reader)) for reader in readers[value]
                }
                lowering.write(actor, [r for r in readers[value] if groups[r] is None], value)
                transfers += [(actor, r, value, g) for r, g in groups.items() if g is not None]
        for transfer in transfers:
            lowering.transfer(*transfer)

    # Every operation leads to an output or a report, so the driver knows when all have run.
    outputs, unread = set(graph.outputs), defaultdict(list)
    for index, operation in enumerate(graph.operations):
        if not graph.flow.out_degree(index) and outputs.isdisjoint(operation.step.results):
            unread[operation.actor].append(operation.step.results[0])
    for actor in actors:
        if actor in unread:
            link = lowering.post(actor, DRIVER, STATUS)
            lowering.steps[actor].append(Report(tuple(unread[actor]), link))
        lowering.fetch_all(actor, DRIVER)

    seen, constants = _seen(graph), defaultdict(list)
    for value, bound in graph.constants.items():
        constants[graph.operations[bound.operation].actor].append(value)

    def program(actor: int) -> Program:
        steps = lowering.steps[actor]
        unseen = {v for step in steps for v in plan.defines(step) if (actor, v) not in seen}
        given = tuple(constants[actor])
        return Program(graph.names[actor], _with_drops(steps, set(given)), given, frozenset(unseen))

    links = [
        plan.Link(*pair, placement.transport(*pair), lowering.messages[link] * depth)
        for pair, link in lowering.links.items()
    ]
    return Plan(
        Program("driver", tuple(lowering.steps[DRIVER]), (*inputs, TRIGGER)),
        tuple(map(program, actors)),
        (*links, *_host_group_links(placement, lowering), *_ipc_links(placement, lowering, depth)),
        graph.outputs,
        depth,
        placement.groups,
        tuple(plan.HostGroup(*host_group) for host_group in placement.host_groups),
        placement.communicators,
    )
