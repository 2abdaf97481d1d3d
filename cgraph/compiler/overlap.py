"""Starts each receive before the computation that precedes it, where that cannot deadlock."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cgraph.compiler.events import Events, events_of
from cgraph.compiler.ranking import Ranking
from cgraph.ir import plan as steps
from cgraph.ir.plan import (
    Await,
    Call,
    Collective,
    Plan,
    Prefetch,
    Program,
    Read,
    Receive,
    Step,
    Transfer,
)


def _previous_call(program: Program, order: list[int], place: int, link: int) -> int | None:
    """The place of the last call, if a receive from this link may pass all that follows it."""
    for earlier in reversed(range(place)):
        step = program.steps[order[earlier]]
        if isinstance(step, Call):
            return earlier
        if isinstance(step, Collective) or (isinstance(step, Read | Receive) and step.link == link):
            break
    return None


def _hoist(program: Program, process: int, events: Events, ranking: Ranking) -> list[Step]:
    order = list(range(len(program.steps)))

    def reorder(start: int, indices: list[int]) -> None:
        """Puts these steps from `start` on, in the list and in the graph."""

        def edges() -> list[tuple[object, object, int]]:
            chain = [
                events.event_of[process, i] for i in order[start - 1 : start + len(indices) + 1]
            ]
            return [(before, after, process) for before, after in pairwise(chain)]

        events.order.remove_edges_from(edges())
        order[start : start + len(indices)] = indices
        events.order.add_edges_from(edges())

    for place, step in enumerate(program.steps):
        if not isinstance(step, Receive):
            continue
        start = _previous_call(program, order, place, step.link)
        if start is not None:
            passed = order[start:place]
            reorder(start, [place, *passed])
            call, transfer = events.event_of[process, passed[0]], events.event_of[process, place]
            if not ranking.put_before(transfer, call):  # the sender needs that call first
                reorder(start, [*passed, place])
    return [program.steps[index] for index in order]


def _without_waiting(hoisted: list[Step]) -> list[Step]:
    result: list[Step] = []
    arriving: set[int] = set()
    for step in hoisted:
        for value in steps.uses(step):
            if value in arriving:
                arriving.remove(value)
                result.append(Await(value))
        if isinstance(step, Transfer):
            step = replace(step, waits=False)
            arriving.update(steps.defines(step))
        result.append(step)
    return result


def _first_work(program: Sequence[Step]) -> int:
    return next(i for i, step in enumerate(program) if isinstance(step, Call | Collective))


def _is_feed_forward(plan: Plan) -> bool:
    """Whether every actor has all of its inputs before it starts to work.

    Otherwise a sender's kernels might wait, in a collective of the user's own, for an actor that
    is waiting for what a prefetch holds up.
    """
    later = (program.steps[_first_work(program.steps) :] for program in plan.actors)
    return not any(isinstance(step, Read | Receive) for some in later for step in some)


def _with_prefetches(program: list[Step], plan: Plan) -> list[Step]:
    """Adds steps that start the next execution's NCCL receives early.

    Only a link's first message follows this execution's last.
    """
    firsts: dict[int, Step] = {}
    for step in program:
        if isinstance(step, Read | Receive):
            firsts.setdefault(step.link, step)
    early = [s for s in firsts.values() if isinstance(s, Receive)]
    added = [Prefetch(s.value, s.link) for s in early if plan.groups[s.group].kind == "nccl"]
    place = _first_work(program)
    return [*program[:place], *added, *program[place:]]


def overlap(plan: Plan) -> Plan:
    events = events_of(plan)
    ranking, prefetches = Ranking(events.order), _is_feed_forward(plan)
    actors = []
    for process, program in enumerate(plan.actors):
        started = _without_waiting(_hoist(program, process, events, ranking))
        started = _with_prefetches(started, plan) if prefetches else started
        actors.append(replace(program, steps=tuple(started)))
    return replace(plan, actors=tuple(actors))
