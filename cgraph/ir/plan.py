"""A compiled graph as frozen data: who does what, in which order, over which links.

Processes, links and values are numbered. A process is an actor's index, or DRIVER.
"""

from dataclasses import dataclass, field
from typing import Any

from cgraph.ir import arguments
from cgraph.ir.arguments import Hole, Template
from cgraph.ir.reduce_op import ReduceOp

DRIVER = -1
TRIGGER = -1  # the value that starts an execution on an actor that takes no input
STATUS = -2  # the value that a Report writes
HOST_GROUP_MESSAGES = 4  # a rank is never more than two exchanges ahead of another


def _name(value: int) -> str:
    return {TRIGGER: "trigger", STATUS: "status"}.get(value, f"v{value}")


def _names(values: tuple[int, ...]) -> str:
    return ", ".join(map(_name, values))


@dataclass(frozen=True)
class Link:
    """A queue from one process to another. All of their values share it, in a fixed order."""

    writer: int
    reader: int
    transport: str
    capacity: int  # in messages
    host_group: int | None = None  # whose collectives it is kept for
    group: int | None = None  # whose shared buffers it is kept for


@dataclass(frozen=True)
class DeviceGroup:
    """Actors that share a device transport. A rank is a position among the members."""

    kind: str  # "nccl", "ipc", or a communicator's "instance" or "class"
    communicator: int | None  # an index into the plan's
    members: tuple[int, ...]
    pairs: tuple[tuple[int, int], ...]  # the ranks of each sender and receiver
    collectives: bool

    def peers(self, rank: int) -> set[int]:
        """The ranks that take part in an operation with this one."""
        ends = (end for pair in self.pairs if rank in pair for end in pair)
        return set(range(len(self.members)) if self.collectives else ends) - {rank}


@dataclass(frozen=True)
class HostGroup:
    """The ranks of some collectives. They have links of their own, laid out by `topology`."""

    members: tuple[int, ...]
    group: int | None  # for tensors that are on a device


@dataclass(frozen=True)
class Read:
    """A step that takes the next value from a link."""

    link: int
    value: int
    relays: tuple[int, ...] = ()  # links that take it on, unopened, to other actors of this node

    def __str__(self) -> str:
        onward = f", relay to link {', '.join(map(str, self.relays))}" if self.relays else ""
        return f"{_name(self.value)} = read link {self.link}{onward}"


@dataclass(frozen=True)
class Write:
    """A step that puts a value on one or more links."""

    value: int
    links: tuple[int, ...]
    device: str | None = None  # where its tensors arrive
    beyond: tuple[int, ...] = ()  # the actors that get it by a relay

    def __str__(self) -> str:
        return f"write {_name(self.value)} to link {', '.join(map(str, self.links))}"


@dataclass(frozen=True)
class Call:
    """A step that calls one of the actor's methods."""

    method: str
    args: tuple[Template[int], ...]  # constants are values too, so every leaf is a hole
    kwargs: tuple[tuple[str, Template[int]], ...]
    results: tuple[int, ...]
    site: str

    def describe(self, actor: str) -> str:
        return f"{actor}.{self.method} (bound at {self.site})"

    def __str__(self) -> str:
        def show(template: Template[int]) -> str:
            return _name(template.value) if isinstance(template, Hole) else "[...]"

        shown = [*map(show, self.args), *(f"{name}={show(t)}" for name, t in self.kwargs)]
        return f"{_names(self.results)} = {self.method}({', '.join(shown)})"


@dataclass(frozen=True)
class Transfer:
    """A value whose tensors go through a group, after a header that goes over a link."""

    value: int
    link: int
    group: int
    device: str | None = None
    static_shape: bool = False
    direct_return: bool = False
    waits: bool = True  # else the graph has overlap, and a receive has an Await

    def _show(self, verb: str) -> str:
        flags = "static " if self.static_shape else ""
        if self.direct_return:
            flags += "direct "
        start = "" if self.waits else "start to "
        return (
            f"{start}{verb} {flags}{_name(self.value)} by group {self.group} and link {self.link}"
        )


class Send(Transfer):
    """A step that sends a value through a device group."""

    def __str__(self) -> str:
        return self._show("send")


class Receive(Transfer):
    """A step that receives a value through a device group."""

    def __str__(self) -> str:
        return self._show("receive")


@dataclass(frozen=True)
class Await:
    """Finishes a receive that was only started."""

    value: int

    def __str__(self) -> str:
        return f"await {_name(self.value)}"


@dataclass(frozen=True)
class Prefetch:
    """Starts the next execution's receive of a value, if its sender is ready and says it may."""

    value: int
    link: int

    def __str__(self) -> str:
        return f"prefetch the next {_name(self.value)}"


@dataclass(frozen=True)
class Collective:
    """A step that runs one rank's part of a collective."""

    method: str
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    op: ReduceOp
    root: int
    site: str
    host_group: int = -1  # known once the graph is placed

    def describe(self, actor: str) -> str:
        return f"{self.method} on {actor} (bound at {self.site})"

    def __str__(self) -> str:
        call = f"{self.method}({_names(self.inputs)})"
        return f"{_names(self.results)} = {call} in host group {self.host_group}"


@dataclass(frozen=True)
class Report:
    """Tells the driver that calls which nothing reads have run, and whether they failed."""

    values: tuple[int, ...]
    link: int

    def __str__(self) -> str:
        return f"report {_names(self.values)} to link {self.link}"


@dataclass(frozen=True)
class Drop:
    """A step that frees values after their last use."""

    values: tuple[int, ...]

    def __str__(self) -> str:
        return f"drop {_names(self.values)}"


Step = Read | Write | Call | Send | Receive | Await | Prefetch | Collective | Report | Drop


def uses(step: Step) -> tuple[int, ...]:
    match step:
        case Write() | Send() | Await():
            return (step.value,)
        case Collective():
            return step.inputs
        case Call():
            templates = (*step.args, *(template for _, template in step.kwargs))
            return tuple(leaf.value for t in templates for leaf in arguments.leaves(t))
        case Report():
            return step.values
    return ()


def defines(step: Step) -> tuple[int, ...]:
    match step:
        case Read() | Receive():
            return (step.value,)
        case Call() | Collective():
            return step.results
    return ()


def messages_written(step: Step) -> tuple[tuple[int, int], ...]:
    """Returns the link and the value of each message that a step writes."""
    match step:
        case Write():
            return tuple((link, step.value) for link in step.links)
        case Read():
            return tuple((link, step.value) for link in step.relays)
        case Send():
            return ((step.link, step.value),)
        case Report():
            return ((step.link, STATUS),)
    return ()


@dataclass(frozen=True)
class Program:
    """What one process does in each execution. An actor's starts by reading from the driver."""

    name: str
    steps: tuple[Step, ...]
    given: tuple[int, ...] = ()  # values that exist from the start: constants, or the inputs
    unseen: frozenset[int] = frozenset()  # values that lead from here to no output

    def lead(self) -> Read | Receive | None:
        """The step that an actor waits in first, if a trigger alone gives it nothing to do."""
        first, second = self.steps[:2]
        has_trigger = isinstance(first, Read) and first.value == TRIGGER
        if not (has_trigger and isinstance(second, Read | Receive)):
            return None
        return None if Prefetch(second.value, second.link) in self.steps else second

    def __str__(self) -> str:
        return "\n".join([f"{self.name}:", *(f"  {step}" for step in self.steps)])


@dataclass(frozen=True)
class Plan:
    """The compiler's output: a program for each process, and the links and groups between them."""

    driver: Program
    actors: tuple[Program, ...]
    links: tuple[Link, ...]
    outputs: tuple[int, ...]
    depth: int  # executions in flight
    groups: tuple[DeviceGroup, ...] = ()
    host_groups: tuple[HostGroup, ...] = ()
    communicators: tuple[Any, ...] = field(default=(), compare=False)

    def program(self, process: int) -> Program:
        return self.driver if process == DRIVER else self.actors[process]

    def names(self, processes: tuple[int, ...]) -> str:
        return ", ".join(self.program(process).name for process in processes)

    def describe(self, link: Link) -> str:
        return f"{self.program(link.writer).name} -> {self.program(link.reader).name}"

    def __str__(self) -> str:
        links = [
            f"link {number}: {self.describe(link)}, {link.transport}, holds {link.capacity}"
            for number, link in enumerate(self.links)
        ]
        groups = [
            f"group {number}: {self.names(group.members)}, {group.kind}"
            for number, group in enumerate(self.groups)
        ]
        host_groups = [
            f"host group {n}: {self.names(host_group.members)}"
            for n, host_group in enumerate(self.host_groups)
        ]
        return "\n".join([*map(str, (self.driver, *self.actors)), *links, *groups, *host_groups])
