"""A plan's edges, as a person thinks of them: from the call that makes a value to its readers."""

from collections.abc import Iterator
from dataclasses import dataclass

from cgraph import plan as steps
from cgraph.plan import DRIVER, Call, Collective, Plan, Read, Receive


@dataclass(frozen=True)
class Edge:
    value: int
    writer: int
    reader: int
    link: int
    transport: str  # "shm", "tcp", "nccl" or "communicator"
    receive: Receive | None


def group_transport(plan: Plan, group: int) -> str:
    return "nccl" if plan.groups[group].kind == "nccl" else "communicator"


def edges(plan: Plan) -> Iterator[Edge]:
    for party in (*range(len(plan.actors)), DRIVER):
        for step in plan.program(party).steps:
            if isinstance(step, Read | Receive) and step.value >= 0:
                link, receive = plan.links[step.link], step if isinstance(step, Receive) else None
                transport = group_transport(plan, receive.group) if receive else link.transport
                yield Edge(step.value, link.writer, party, step.link, transport, receive)


def calls(plan: Plan) -> Iterator[tuple[int, Call | Collective]]:
    for party, program in enumerate(plan.actors):
        yield from ((party, step) for step in program.steps if isinstance(step, Call | Collective))


def producers(plan: Plan) -> dict[int, Call | Collective]:
    return {value: step for _, step in calls(plan) for value in steps.defines(step)}
