"""A plan's edges, as a person thinks of them: from the call that makes a value to its readers."""

from collections.abc import Iterator
from dataclasses import dataclass

from cgraph.ir import plan as steps
from cgraph.ir.plan import DRIVER, Call, Collective, Plan, Read, Receive


@dataclass(frozen=True)
class Edge:
    """The path of one value from the process that makes it to another that reads it."""

    value: int
    writer: int
    reader: int
    link: int
    transport: str  # "shm", "tcp", "nccl", "ipc" or "communicator"
    receive: Receive | None
    relay: int | None  # the actor that passes it on, after it has crossed to their node


def group_transport(plan: Plan, group: int) -> str:
    kind = plan.groups[group].kind
    return kind if kind in ("nccl", "ipc") else "communicator"


def edges(plan: Plan) -> Iterator[Edge]:
    owners = {value: process for process, step in calls(plan) for value in step.results}
    for process in (*range(len(plan.actors)), DRIVER):
        for step in plan.program(process).steps:
            if isinstance(step, Read | Receive) and step.value >= 0:
                link = plan.links[step.link]
                receive = step if isinstance(step, Receive) else None
                transport = group_transport(plan, receive.group) if receive else link.transport
                writer = owners.get(step.value, DRIVER)
                if writer == link.writer:
                    yield Edge(step.value, writer, process, step.link, transport, receive, None)
                else:
                    yield Edge(step.value, writer, process, step.link, "tcp", None, link.writer)


def calls(plan: Plan) -> Iterator[tuple[int, Call | Collective]]:
    for process, program in enumerate(plan.actors):
        yield from (
            (process, step) for step in program.steps if isinstance(step, Call | Collective)
        )


def producers(plan: Plan) -> dict[int, Call | Collective]:
    return {value: step for _, step in calls(plan) for value in steps.defines(step)}
