"""Starts each receive before the computation that precedes it, where that cannot deadlock."""

from dataclasses import replace
from itertools import pairwise

from cgraph import plan as steps
from cgraph.compiler.events import Events, events_of
from cgraph.compiler.ranking import Ranking
from cgraph.plan import Await, Call, Collective, Flush, Plan, Program, Read, Receive, Step, Transfer


def _previous_call(program: Program, order: list[int], place: int, link: int) -> int | None:
    """The place of the last call, if a receive from this link may pass all that follows it."""
    for earlier in reversed(range(place)):
        step = program.steps[order[earlier]]
        if isinstance(step, Call):
            return earlier
        if isinstance(step, Collective) or (isinstance(step, Read | Receive) and step.link == link):
            break
    return None


def _hoist(program: Program, party: int, events: Events, ranking: Ranking) -> list[Step]:
    order = list(range(len(program.steps)))

    def reorder(start: int, indices: list[int]) -> None:
        """Puts these steps from `start` on, in the list and in the graph."""

        def edges() -> list[tuple[object, object, int]]:
            chain = [events.event_of[party, i] for i in order[start - 1 : start + len(indices) + 1]]
            return [(before, after, party) for before, after in pairwise(chain)]

        events.order.remove_edges_from(edges())
        order[start : start + len(indices)] = indices
        events.order.add_edges_from(edges())

    for place, step in enumerate(program.steps):
        if not isinstance(step, Receive):
            continue
        if (start := _previous_call(program, order, place, step.link)) is not None:
            passed = order[start:place]
            reorder(start, [place, *passed])
            call, transfer = events.event_of[party, passed[0]], events.event_of[party, place]
            if not ranking.put_before(transfer, call):  # the sender needs that call first
                reorder(start, [*passed, place])
    return [program.steps[index] for index in order]


def _without_waiting(hoisted: list[Step]) -> tuple[Step, ...]:
    result: list[Step] = []
    arriving: set[int] = set()
    unflushed = False
    for step in hoisted:
        for value in steps.uses(step):
            if value in arriving:
                arriving.remove(value)
                result.append(Await(value))
        if unflushed and isinstance(step, Collective):  # communicators need one order among them
            result.append(Flush())
            unflushed = False
        if isinstance(step, Transfer):
            step, unflushed = replace(step, waits=False), True
            arriving.update(steps.defines(step))
        result.append(step)
    return (*result, Flush()) if unflushed else tuple(result)


def overlap(plan: Plan) -> Plan:
    events = events_of(plan)
    ranking = Ranking(events.order)
    actors = (
        replace(program, steps=_without_waiting(_hoist(program, party, events, ranking)))
        for party, program in enumerate(plan.actors)
    )
    return replace(plan, actors=tuple(actors))
