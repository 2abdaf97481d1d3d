"""Turns the steps of a program into native ops, once, when the graph loads.

An execution's values lie in slots. A failure is a value like any other, so every step runs in
every execution and the links never fall out of step.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cgraph.codec.failure import Failure
from cgraph.ir import arguments, plan
from cgraph.ir.arguments import Hole
from cgraph.runtime import native
from cgraph.runtime.actor import messages
from cgraph.runtime.actor.part import Action, Part, Slots


class Op(NamedTuple):
    """By kind:

    - READ puts the next message of the receiver `target` in `slot`, through `helper` if a buffer.
    - RELAY does the same, but passes plain values through `helper` too.
    - CALL shuts the gate, and puts `target(*sources)` in `slot`, or else `helper(exception)`.
    - WRITE sends `slot` by the sender `target` if it is plain, and else runs the action `helper`.
    - DROP empties `sources`.
    - AWAIT goes on once the receiver `target` has a message. Like a read, it lets other lanes run.
    - OTHER runs the action `helper`.
    """

    kind: int
    helper: Callable[..., Any] | None = None
    target: Any = None
    slot: int = 0
    sources: tuple[int, ...] = ()
    opens_gate: bool = False  # afterwards


def _bound(step: plan.Call, part: Part) -> Callable[..., Any]:
    """The method, as a function of the values that the call uses."""
    method = part.methods.find(step.method)
    if not step.kwargs and all(isinstance(template, Hole) for template in step.args):
        return method
    place = {value: index for index, value in enumerate(plan.uses(step))}

    def builder(template: Any) -> Callable[[Any], Any]:
        return arguments.builder(arguments.substitute(template, lambda h: Hole(place[h.value])))

    args = [builder(template) for template in step.args]
    kwargs = [(name, builder(template)) for name, template in step.kwargs]
    return lambda *used: method(*[a(used) for a in args], **{k: a(used) for k, a in kwargs})


def split(result: Any, expected: int) -> Any:
    found = len(result) if hasattr(result, "__len__") else f"one {type(result).__name__}"
    if found != expected:
        raise ValueError(f"The method has num_returns={expected}, but returned {found}.")
    return tuple(item for item, _ in zip(result, range(expected), strict=True))


def _call(step: plan.Call, part: Part) -> list[Op]:
    function, results = _bound(step, part), part.slots(step.results)
    where, unseen = f"{part.name}.{step.method}", part.is_unseen(*step.results)

    def capture(error: BaseException) -> Failure:
        part.group_calls.note_failure()
        return part.capture(error, where, unseen)

    def spread(slots: Slots, number: int) -> None:
        whole = slots[results[0]]
        for index, result in enumerate(results):
            slots[result] = whole if type(whole) is Failure else whole[index]

    sources = part.slots(plan.uses(step))
    call = Op(native.STEP_CALL, capture, function, results[0], sources)
    if len(results) == 1:
        return [call]
    splitting = call._replace(target=lambda *used: split(function(*used), len(results)))
    return [splitting, Op(native.STEP_OTHER, spread)]


def _report(step: plan.Report, part: Part) -> Action:
    sender, sources = part.links.sender(step.link), part.slots(step.values)

    def report(slots: Slots, number: int) -> None:
        for source in sources:
            if type(value := slots[source]) is Failure and value.unseen:
                return sender.send(value)
        while not sender.try_send(None):  # a report is a failure unless it is plain
            sender.wait_room(None)

    return report


def _gate_plan(
    steps: tuple[plan.Step, ...], may_block: Callable[[plan.Send], bool]
) -> tuple[set[int], set[int]]:
    """The gate stays shut until a call's results are written and sent, for a true snapshot.

    It must not stay shut through a wait, so a call whose sends come after one copies its results
    instead. Returns the indices of the steps that open the gate, and of those calls.
    """
    sends = defaultdict(list)
    for index, step in enumerate(steps):
        if isinstance(step, plan.Send):
            sends[step.value].append(index)
    openings, snapshots = set(), set()
    for index, call in enumerate(steps):
        if not isinstance(call, plan.Call):
            continue
        last = index
        for later in range(index + 1, len(steps)):
            step = steps[later]
            if isinstance(step, plan.Write) or (
                isinstance(step, plan.Send) and not may_block(step)
            ):
                last = later if step.value in call.results else last
            elif not isinstance(step, plan.Drop):
                break
        openings.add(last)
        if any(send > last for value in call.results for send in sends[value]):
            snapshots.add(index)
    return openings, snapshots


def build(part: Part) -> dict[int, Sequence[Op]]:
    """Returns the ops of each step, by its index."""
    steps = part.assignment.program.steps
    calls = (step for step in steps if isinstance(step, plan.Call | plan.Collective))
    producers = {value: call for call in calls for value in call.results}
    last_use = {value: index for index, step in enumerate(steps) for value in plan.uses(step)}
    if part.assignment.groups or part.assignment.host_groups:
        from cgraph.runtime.actor.device_steps import DeviceSteps

        on_devices = DeviceSteps(steps, part, {v: call.method for v, call in producers.items()})

    openings, snapshots = _gate_plan(steps, lambda send: on_devices.may_block(send))
    snapshots = snapshots if part.methods.gated else set()

    def ops(index: int, step: plan.Step) -> list[Op]:
        match step:
            case plan.Read():
                receiver, slot = part.links.receiver(step.link), part.slot[step.value]
                if step.relays:
                    return [Op(native.STEP_RELAY, messages.relay(step, part), receiver, slot)]
                return [Op(native.STEP_READ, messages.reader(step, part), receiver, slot)]
            case plan.Write():
                sender, slot = part.links.sender(*step.links), part.slot[step.value]
                call, sender.to_gpu = producers[step.value], step.device == "gpu"
                spent = tuple(v for v in (step.value, *plan.uses(call)) if last_use[v] <= index)
                write = messages.writer(step, part, sender, call.method, part.slots(spent))
                return [Op(native.STEP_WRITE, write, sender, slot)]
            case plan.Call():
                if index not in snapshots:
                    return _call(step, part)
                snapshot = Op(native.STEP_OTHER, on_devices.snapshot(step.results))
                return [*_call(step, part), snapshot]
            case plan.Receive() if plan.Prefetch(step.value, step.link) not in steps:
                header = Op(native.STEP_AWAIT, target=part.links.receiver(step.link))
                return [header, Op(native.STEP_OTHER, on_devices.action(step))]
            case plan.Report():
                return [Op(native.STEP_OTHER, _report(step, part))]
            case plan.Drop():
                return [Op(native.STEP_DROP, sources=part.slots(step.values))]
        return [Op(native.STEP_OTHER, on_devices.action(step))]

    built = {index: ops(index, step) for index, step in enumerate(steps)}
    for index in openings:
        built[index][-1] = built[index][-1]._replace(opens_gate=True)
    return dict(built)
