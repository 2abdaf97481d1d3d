"""Which steps of a plan wait for which, within one execution."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

import networkx as nx

from cgraph.ir import plan as steps
from cgraph.ir.plan import DRIVER, Collective, Plan, Read, Receive, Send, Step

Position = tuple[int, int]  # a process, and an index into its steps


class PlanError(ValueError):
    """The plan is unsafe to run."""


@dataclass(frozen=True)
class Events:
    """The graph of which steps wait for which.

    Steps that must happen together are one event, named by one of their positions.
    """

    order: nx.MultiDiGraph  # an edge of program order has its process as its key
    event_of: dict[Position, Position]


def step_at(plan: Plan, position: Position) -> Step:
    return plan.program(position[0]).steps[position[1]]


def _agree(write: Step, read: Step) -> bool:
    if isinstance(write, Send) and isinstance(read, Receive):
        return vars(write) == vars(replace(read, waits=write.waits))
    return not isinstance(write, Send) and isinstance(read, Read)


def _pair_messages(
    plan: Plan, positions: list[Position]
) -> dict[int, list[tuple[Position, Position]]]:
    """Pairs each write with its read, for each link.

    The nth message written to a link is the nth one read from it.
    """
    written, read = defaultdict(list), defaultdict(list)
    for position in positions:
        step = step_at(plan, position)
        for number, value in steps.messages_written(step):
            written[number].append((position, value))
        if isinstance(step, Read | Receive):
            read[step.link].append((position, step.value))
    pairs = {}
    for number in {*written, *read}:
        link = plan.links[number]
        both = list(zip(written[number], read[number], strict=False))
        if len(written[number]) != len(read[number]) or not all(
            (w[0], r[0], sent) == (link.writer, link.reader, wanted)
            and _agree(step_at(plan, w), step_at(plan, r))
            for (w, sent), (r, wanted) in both
        ):
            raise PlanError(f"Link {number} ({plan.describe(link)}) is not read as it is written.")
        pairs[number] = [(w, r) for (w, _), (r, _) in both]
    return pairs


def _match_collectives(plan: Plan, positions: list[Position]) -> list[tuple[Position, ...]]:
    """Groups the ranks' steps of each collective.

    A host group's nth collective is the nth on each of its ranks.
    """
    found: dict[int, dict[int, list[Position]]] = defaultdict(lambda: defaultdict(list))
    what = {}
    for position in positions:
        step = step_at(plan, position)
        if isinstance(step, Collective):
            found[step.host_group][position[0]].append(position)
            what[position] = step.method, step.op, step.root, step.site, len(step.inputs)
    matched: list[tuple[Position, ...]] = []
    for host_group, by_process in found.items():
        sequences = {tuple(what[position] for position in mine) for mine in by_process.values()}
        if len(sequences) > 1 or by_process.keys() != set(plan.host_groups[host_group].members):
            raise PlanError(
                f"The ranks of host group {host_group} do not run the same collectives."
            )
        matched += zip(*by_process.values(), strict=True)
    return matched


def _check_capacity(plan: Plan, number: int, messages: int) -> None:
    # The driver writes an execution's inputs at once, and may read its results much later.
    link = plan.links[number]
    least = {link.writer: messages, link.reader: messages * plan.depth}.get(DRIVER, 1)
    if link.capacity < least:
        raise PlanError(
            f"Link {number} ({plan.describe(link)}) holds {link.capacity} messages, but must "
            f"hold {least}."
        )


def events_of(plan: Plan) -> Events:
    processes = range(DRIVER, len(plan.actors))
    positions = [
        (process, i) for process in processes for i in range(len(plan.program(process).steps))
    ]
    messages = _pair_messages(plan, positions)
    together = _match_collectives(plan, positions)
    together += [
        p for pairs in messages.values() for p in pairs if isinstance(step_at(plan, p[0]), Send)
    ]
    event_of = {position: position for position in positions}
    event_of |= {position: joined[0] for joined in together for position in joined}

    order = nx.MultiDiGraph()
    order.add_nodes_from(event_of.values())
    for before, after in pairwise(positions):
        if before[0] == after[0]:
            order.add_edge(event_of[before], event_of[after], key=before[0])
    for number, pairs in messages.items():
        _check_capacity(plan, number, len(pairs))
        room = zip(pairs, pairs[plan.links[number].capacity :], strict=False)
        for before, after in (*pairs, *((read, write) for (_, read), (write, _) in room)):
            if event_of[before] != event_of[after]:
                order.add_edge(event_of[before], event_of[after], key="link")
    return Events(order, event_of)
