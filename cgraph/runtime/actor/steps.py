"""Turns the steps of a program into the ops of a native script, once, when the graph loads.

An execution's values lie in slots. A failure is a value like any other, so every step runs in
every execution and the links never fall out of step.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cgraph import arguments, plan
from cgraph.arguments import Hole
from cgraph.channels import _native, frames
from cgraph.runtime.actor import messages
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
from cgraph.runtime.failure import Failure


class Op(NamedTuple):
    """By kind:

    - READ puts the next message of the end `target` in `slot`, through `helper` if it is a parcel.
    - RELAY does the same, but passes plain values through `helper` too.
    - CALL shuts the gate, and puts `target(*sources)` in `slot`, or else `helper(exception)`.
    - WRITE sends `slot` by the port `target` if it is plain, and else runs the action `helper`.
    - DROP empties `sources`.
    - OTHER runs the action `helper`.
    """

    kind: int
    helper: Callable[..., Any] | None = None
    target: Any = None
    slot: int = 0
    sources: tuple[int, ...] = ()
    opens_gate: bool = False  # afterwards


def _bound(step: plan.Call, wiring: Wiring) -> Callable[..., Any]:
    """The method, as a function of the values that the call uses."""
    method = wiring.methods.find(step.method)
    if not step.kwargs and all(isinstance(template, Hole) for template in step.args):
        return method
    place = {value: index for index, value in enumerate(plan.uses(step))}

    def builder(template: Any) -> Callable[[Any], Any]:
        return arguments.builder(arguments.substitute(template, lambda h: Hole(place[h.value])))

    args = [builder(template) for template in step.args]
    kwargs = [(name, builder(template)) for name, template in step.kwargs]
    return lambda *used: method(*[a(used) for a in args], **{k: a(used) for k, a in kwargs})


def _split(result: Any, expected: int) -> Any:
    found = len(result) if hasattr(result, "__len__") else f"one {type(result).__name__}"
    if found != expected:
        raise ValueError(f"The method has num_returns={expected}, but returned {found}.")
    return tuple(item for item, _ in zip(result, range(expected), strict=True))


def _call(step: plan.Call, wiring: Wiring) -> list[Op]:
    function, results = _bound(step, wiring), wiring.slots(step.results)
    where, unseen = f"{wiring.name}.{step.method}", wiring.is_unseen(*step.results)

    def capture(error: BaseException) -> Failure:
        return Failure.capture(error, where, unseen)

    def spread(slots: Slots, number: int) -> None:
        whole = slots[results[0]]
        for index, result in enumerate(results):
            slots[result] = whole if type(whole) is Failure else whole[index]

    sources = wiring.slots(plan.uses(step))
    call = Op(_native.STEP_CALL, capture, function, results[0], sources)
    if len(results) == 1:
        return [call]
    splitting = call._replace(target=lambda *used: _split(function(*used), len(results)))
    return [splitting, Op(_native.STEP_OTHER, spread)]


def _report(step: plan.Report, wiring: Wiring) -> Action:
    port, sources = wiring.port((step.link,)), wiring.slots(step.values)

    def report(slots: Slots, number: int) -> None:
        for source in sources:
            if type(value := slots[source]) is Failure and value.unseen:
                return frames.write(port, frames.stage_all(value.frame(), port))
        while port.send(None) is None:
            port.wait_room(None)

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


def build(wiring: Wiring) -> dict[int, Sequence[Op]]:
    """Returns the ops of each step, by its index."""
    steps = wiring.assignment.program.steps
    calls = (step for step in steps if isinstance(step, plan.Call | plan.Collective))
    producers = {value: call for call in calls for value in call.results}
    last_use = {value: index for index, step in enumerate(steps) for value in plan.uses(step)}
    if wiring.assignment.groups or wiring.assignment.teams:
        from cgraph.runtime.actor.device_steps import DeviceSteps

        on_devices = DeviceSteps(steps, wiring, {v: call.method for v, call in producers.items()})

    openings, snapshots = _gate_plan(steps, lambda send: on_devices.may_block(send))
    snapshots = snapshots if wiring.methods.gated else set()

    def ops(index: int, step: plan.Step) -> list[Op]:
        match step:
            case plan.Read():
                end, slot = wiring.ends[step.link], wiring.slot[step.value]
                if step.relays:
                    return [Op(_native.STEP_RELAY, messages.relay(step, wiring), end, slot)]
                return [Op(_native.STEP_READ, messages.opener(step, wiring), end, slot)]
            case plan.Write():
                port, slot = wiring.port(step.links), wiring.slot[step.value]
                call = producers[step.value]
                spent = tuple(v for v in (step.value, *plan.uses(call)) if last_use[v] <= index)
                write = messages.writer(step, wiring, port, call.method, wiring.slots(spent))
                return [Op(_native.STEP_WRITE, write, port, slot)]
            case plan.Call():
                if index not in snapshots:
                    return _call(step, wiring)
                snapshot = Op(_native.STEP_OTHER, on_devices.snapshot(step.results))
                return [*_call(step, wiring), snapshot]
            case plan.Report():
                return [Op(_native.STEP_OTHER, _report(step, wiring))]
            case plan.Drop():
                return [Op(_native.STEP_DROP, sources=wiring.slots(step.values))]
        return [Op(_native.STEP_OTHER, on_devices.action(step))]

    built = {index: ops(index, step) for index, step in enumerate(steps)}
    for index in openings:
        built[index][-1] = built[index][-1]._replace(opens_gate=True)
    return dict(built)
