"""Proves that a plan cannot deadlock or mix up values, trusting nothing about how it was made.

A process finishes one execution before it starts the next, so every wait that spans executions
points at an earlier one. A cycle can therefore only lie within one execution. A transfer counts
as blocking even if it is only started, since it holds up its actor's one queue of transfers. A
prefetch is left out: it goes ahead only when its send is waiting for nothing else.
"""

import networkx as nx

from cgraph.compiler.events import PlanError, Position, events_of, step_at
from cgraph.ir import plan as steps
from cgraph.ir.plan import DRIVER, Await, Call, Collective, Drop, Plan, Read, Transfer


def _check_program(plan: Plan, process: int) -> None:
    program = plan.program(process)
    present = set(program.given)
    arriving: set[int] = set()
    awaited: set[int] = set()
    for step in program.steps:
        if missing := set(steps.uses(step)) - (arriving if isinstance(step, Await) else present):
            raise PlanError(f"{program.name} runs `{step}` without v{min(missing)}.")
        started = isinstance(step, Transfer) and not step.waits
        (arriving if started else present).update(steps.defines(step))
        if isinstance(step, Await):
            present.add(step.value)
            awaited.add(step.value)
        if isinstance(step, Drop):
            present.difference_update(step.values)
    if unfinished := arriving - awaited:
        raise PlanError(f"{program.name} ends while v{min(unfinished)} is still arriving.")
    first = program.steps[0] if program.steps else None
    starts = isinstance(first, Read) and plan.links[first.link].writer == DRIVER
    if process != DRIVER and not starts:
        raise PlanError(f"{program.name} does not start by reading from the driver.")


def _describe(plan: Plan, position: Position) -> str:
    program, step = plan.program(position[0]), step_at(plan, position)
    involved = {*steps.uses(step), *steps.defines(step)}
    calls = (s for s in (step, *program.steps) if isinstance(s, Call | Collective))
    site = next((c.site for c in calls if c is step or involved & {*steps.uses(c), *c.results}), "")
    return f"  {program.name}: {step}" + (f"  (bound at {site})" if site else "")


def verify(plan: Plan) -> None:
    for process in range(DRIVER, len(plan.actors)):
        _check_program(plan, process)
    order = events_of(plan).order
    if not nx.is_directed_acyclic_graph(order):
        cycle = [_describe(plan, event) for event, *_ in nx.find_cycle(order)]
        raise PlanError("\n".join(["Deadlock: each step here waits for the one before.", *cycle]))
