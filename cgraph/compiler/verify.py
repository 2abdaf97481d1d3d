"""Proves that a plan cannot deadlock or mix up values, trusting nothing about how it was made.

A party finishes one execution before it starts the next, so every wait that spans executions
points at an earlier one. A cycle can therefore only lie within one execution.
"""

from collections import defaultdict
from itertools import pairwise

import networkx as nx

from cgraph import plan as steps
from cgraph.plan import DRIVER, Call, Drop, Plan, Read

Event = tuple[int, int]  # a party, and an index into its steps
Messages = dict[int, list[tuple[Event, int]]]  # by link: each message's event and value


class PlanError(ValueError):
    """The plan is unsafe to run."""


def _check_values(plan: Plan, party: int) -> None:
    program = plan.program(party)
    present = set(program.given)
    for step in program.steps:
        if missing := set(steps.uses(step)) - present:
            raise PlanError(f"{program.name} runs `{step}` without v{min(missing)}.")
        present.update(steps.defines(step))
        if isinstance(step, Drop):
            present.difference_update(step.values)
    first = program.steps[0] if program.steps else None
    starts = isinstance(first, Read) and plan.links[first.link].writer == DRIVER
    if party != DRIVER and not starts:
        raise PlanError(f"{program.name} does not start by reading from the driver.")


def _messages(plan: Plan, parties: range) -> tuple[Messages, Messages]:
    written: Messages = defaultdict(list)
    read: Messages = defaultdict(list)
    for party in parties:
        for index, step in enumerate(plan.program(party).steps):
            for link, value in steps.messages_written(step):
                written[link].append(((party, index), value))
            if isinstance(step, Read):
                read[step.link].append(((party, index), step.value))
    return written, read


def _add_link(
    order: nx.DiGraph, plan: Plan, number: int, written: Messages, read: Messages
) -> None:
    link, writes, reads = plan.links[number], written[number], read[number]
    name = f"Link {number} ({plan.describe(link)})"
    if [(link.writer, link.reader, value) for _, value in writes] != [
        (write[0], event[0], value)
        for (write, _), (event, value) in zip(writes, reads, strict=False)
    ] or len(writes) != len(reads):
        raise PlanError(f"{name} is not read as it is written.")
    # The driver writes an execution's inputs at once, and may read its results much later.
    least = {link.writer: len(writes), link.reader: len(writes) * plan.depth}.get(DRIVER, 1)
    if link.capacity < least:
        raise PlanError(f"{name} holds {link.capacity} messages, but must hold {least}.")
    order.add_edges_from((w, r) for (w, _), (r, _) in zip(writes, reads, strict=True))
    waiting_for_room = zip(reads, writes[link.capacity :], strict=False)
    order.add_edges_from((r, w) for (r, _), (w, _) in waiting_for_room)


def _describe(plan: Plan, event: Event) -> str:
    program = plan.program(event[0])
    step = program.steps[event[1]]
    involved = {*steps.uses(step), *steps.defines(step)}
    calls = (s for s in (step, *program.steps) if isinstance(s, Call))
    site = next((c.site for c in calls if c is step or involved & {*steps.uses(c), *c.results}), "")
    return f"  {program.name}: {step}" + (f"  (bound at {site})" if site else "")


def verify(plan: Plan) -> None:
    parties = range(DRIVER, len(plan.actors))
    order = nx.DiGraph()
    for party in parties:
        _check_values(plan, party)
        order.add_edges_from(pairwise((party, i) for i in range(len(plan.program(party).steps))))
    written, read = _messages(plan, parties)
    for number in range(len(plan.links)):
        _add_link(order, plan, number, written, read)
    if not nx.is_directed_acyclic_graph(order):
        cycle = [_describe(plan, event) for event, _ in nx.find_cycle(order)]
        raise PlanError(
            "\n".join(["Deadlock: each of these steps waits for the one before.", *cycle])
        )
