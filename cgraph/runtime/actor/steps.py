"""Turns the steps of a program into closures, once, when the graph loads.

A closure takes the execution's slots, which hold its values, and its number. A failure is a value
like any other, so every step runs in every execution and the links never fall out of step.
"""

from collections.abc import Callable
from typing import Any

from cgraph import arguments, gate, plan
from cgraph.arguments import Hole
from cgraph.channels import frames
from cgraph.channels._native import Closed, Parcel
from cgraph.codec import layout, values
from cgraph.runtime import handoff
from cgraph.runtime.actor.wiring import Action, Slots, Unloaded, Wiring
from cgraph.runtime.failure import Failure, first_failure


def opener(step: plan.Read, wiring: Wiring) -> Callable[[Parcel], Any]:
    """Decodes what a read gave, if that was no plain value."""
    assignment, unseen = wiring.assignment, wiring.is_unseen(step.value)
    writer = assignment.names[assignment.links[step.link].writer]
    where = f"{assignment.program.name}, unpickling a value from {writer},"

    def open_parcel(parcel: Parcel) -> Any:
        if wiring.recording:
            wiring.recording.note_arrival()
        kind = parcel.kind
        if kind & layout.FAILURE:
            return Failure.received(parcel, unseen)
        try:
            return values.decode(kind, parcel)
        except BaseException as error:
            return Failure.capture(error, where, unseen)
        finally:
            if kind & layout.HANDLES:
                handoff.hold(None, wiring.graph, values.decode_handles(kind, parcel))

    return open_parcel


def _read(step: plan.Read, wiring: Wiring) -> Action:
    expect, slot = wiring.ends[step.link].expect, wiring.slot[step.value]
    open_parcel = opener(step, wiring)

    def read(slots: Slots, number: int) -> None:
        value = expect(number)
        slots[slot] = open_parcel(value) if type(value) is Parcel else value

    return read


def _write(step: plan.Write, wiring: Wiring, producer: str, ends_call: bool) -> Action:
    port, slot = wiring.port(step.links), wiring.slot[step.value]
    send, releases, release = port.send, ends_call and wiring.methods.gated, gate.lock.release
    where = f"{wiring.name}.{producer}, sending its result,"

    def stage(value: Any) -> list[Any]:
        if type(value) is Failure:
            return frames.stage_all(value.frame(), port)
        try:
            frame = values.encode(value, step.device)
            staged = frames.stage_all(frame, port)
        except Closed:
            raise
        except BaseException as error:
            return frames.stage_all(Failure.capture(error, where).frame(unsent=True), port)
        if frame.handles:
            wiring.hand_over(frame.handles, step.links)
        return staged

    def write(slots: Slots, number: int) -> None:
        if send(slots[slot]) is None:
            frames.write(port, stage(slots[slot]))
        if releases:
            release()

    return write


def _invoker(step: plan.Call, wiring: Wiring) -> Callable[[Slots], Any]:
    method = wiring.methods.find(step.method)

    def in_slots(template: Any) -> Any:
        return arguments.substitute(template, lambda leaf: Hole(wiring.slot[leaf.value]))

    match step.args, step.kwargs:
        case (Hole(only),), ():
            first = wiring.slot[only]
            return lambda slots: method(slots[first])
        case (Hole(one), Hole(other)), ():
            first, second = wiring.slot[one], wiring.slot[other]
            return lambda slots: method(slots[first], slots[second])
    args = [arguments.builder(in_slots(template)) for template in step.args]
    kwargs = [(name, arguments.builder(in_slots(template))) for name, template in step.kwargs]
    return lambda slots: method(*[a(slots) for a in args], **{k: a(slots) for k, a in kwargs})


def _split(result: Any, expected: int) -> Any:
    found = len(result) if hasattr(result, "__len__") else f"one {type(result).__name__}"
    if found != expected:
        raise ValueError(f"The method has num_returns={expected}, but returned {found}.")
    return tuple(item for item, _ in zip(result, range(expected), strict=True))


def _wait_at_gate(wiring: Wiring) -> None:
    wiring.at_gate = True
    while not gate.enter_last(0.05):
        if wiring.unloaded:
            raise Unloaded
    wiring.at_gate = False


def _call(step: plan.Call, wiring: Wiring, keeps_gate: bool) -> Action:
    program = wiring.assignment.program
    invoke, gated = _invoker(step, wiring), wiring.methods.gated
    sources = [wiring.slot[value] for value in plan.uses(step)]
    results = [wiring.slot[value] for value in step.results]
    only = results[0] if len(results) == 1 else None
    where, unseen = f"{program.name}.{step.method}", wiring.is_unseen(*step.results)
    acquire, release, somebody_waits = gate.lock.acquire, gate.lock.release, gate.turnstile.locked
    releases = gated and not keeps_gate

    def fail(slots: Slots, failure: Failure | None) -> None:
        for result in results:
            slots[result] = failure

    def call(slots: Slots, number: int) -> None:
        if gated and (somebody_waits() or not acquire(False)):
            _wait_at_gate(wiring)
        if wiring.unloaded:
            raise Unloaded
        try:
            for source in sources:
                if type(slots[source]) is Failure:
                    return fail(slots, first_failure([slots[source] for source in sources]))
            if only is not None:
                slots[only] = invoke(slots)
            else:
                for result, item in zip(results, _split(invoke(slots), len(results)), strict=True):
                    slots[result] = item
        except BaseException as error:
            fail(slots, Failure.capture(error, where, unseen))
        finally:
            if releases:
                release()

    return call


def _report(step: plan.Report, wiring: Wiring) -> Action:
    port, sources = wiring.port((step.link,)), [wiring.slot[value] for value in step.values]

    def report(slots: Slots, number: int) -> None:
        for source in sources:
            if type(value := slots[source]) is Failure and value.unseen:
                return frames.write(port, frames.stage_all(value.frame(), port))
        while port.send(None) is None:
            port.wait_room(None)

    return report


def _drop(step: plan.Drop, wiring: Wiring) -> Action:
    dropped = [wiring.slot[value] for value in step.values]

    def drop(slots: Slots, number: int) -> None:
        for slot in dropped:
            slots[slot] = None

    return drop


def _last_writes(steps: tuple[plan.Step, ...]) -> dict[int, plan.Write]:
    """Each call's last write, by value. The gate stays shut until then, for a true snapshot."""
    writes = {step.value: step for step in steps if isinstance(step, plan.Write)}
    written = (
        [v for v in step.results if v in writes] for step in steps if isinstance(step, plan.Call)
    )
    return {results[-1]: writes[results[-1]] for results in written if results}


def build(steps: tuple[plan.Step, ...], wiring: Wiring) -> dict[Action, plan.Step]:
    calls = (step for step in steps if isinstance(step, plan.Call | plan.Collective))
    producers = {value: call.method for call in calls for value in call.results}
    last_writes = _last_writes(steps)
    if wiring.assignment.groups or wiring.assignment.teams:
        from cgraph.runtime.actor.device_steps import DeviceSteps

        on_devices = DeviceSteps(steps, wiring, producers)

    def action(step: plan.Step) -> Action:
        match step:
            case plan.Read():
                return _read(step, wiring)
            case plan.Write():
                return _write(
                    step, wiring, producers[step.value], step is last_writes.get(step.value)
                )
            case plan.Call():
                return _call(step, wiring, not last_writes.keys().isdisjoint(step.results))
            case plan.Report():
                return _report(step, wiring)
            case plan.Drop():
                return _drop(step, wiring)
        return on_devices.action(step)

    return {action(step): step for step in steps}
