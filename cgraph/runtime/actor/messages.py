"""Reads and writes the values that are not plain."""

from collections.abc import Callable
from typing import Any

from cgraph import plan
from cgraph.channels import frames
from cgraph.channels._native import Closed, Parcel, Port
from cgraph.codec import layout, values
from cgraph.runtime import handoff
from cgraph.runtime.actor.wiring import Action, Wiring
from cgraph.runtime.failure import Failure


def opener(step: plan.Read, wiring: Wiring) -> Callable[[Parcel], Any]:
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


def writer(
    step: plan.Write, wiring: Wiring, port: Port, producer: plan.Call | plan.Collective
) -> Action:
    slot, where = wiring.slot[step.value], f"{wiring.name}.{producer.method}, sending its result,"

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

    return lambda slots, number: frames.write(port, stage(slots[slot]))
