"""Reads and writes the values that are not plain."""

from collections.abc import Callable
from typing import Any

from cgraph import plan
from cgraph.channels import frames
from cgraph.channels._native import CARGO_BYTES, Closed, Parcel, Port, unhook
from cgraph.channels.frames import Frame
from cgraph.codec import layout, values
from cgraph.runtime import handoff
from cgraph.runtime.actor.wiring import Action, Slots, Wiring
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
            parcel.cargo = None  # or the parcel would keep those blocks from moving on
            if kind & layout.HANDLES:
                handoff.hold(None, wiring.graph, values.decode_handles(kind, parcel))

    return open_parcel


def relay(step: plan.Read, wiring: Wiring) -> Callable[[Any], Any]:
    """Like `opener`, but first passes the message on as it came."""
    port, open_parcel = wiring.port(step.relays), opener(step, wiring)
    where = f"{wiring.name}, passing a value on to other actors of its node,"

    def pass_on(message: Any) -> Any:
        if type(message) is not Parcel:
            values.send(port, message)  # these rings may take less inline
            return message
        try:
            staged = frames.stage_all(Frame(message.kind, [message], message.size), port)
        except (MemoryError, ValueError) as error:
            staged = frames.stage_all(Failure.capture(error, where).frame(unsent=True), port)
        frames.write(port, staged)
        return open_parcel(message)

    return pass_on


def _stage_with_cargo(frame: Frame, port: Port, heir: int) -> list[Any]:
    """One reader, the heir, gets the blocks that nothing here refers to. The rest get copies."""
    end = port.ends[heir]
    if not (consignment := end.consign(frame.parts)):
        return frames.stage_all(frame, port)
    manifest, moved = consignment
    staged = [frames.stage(frame, e, port.limit) for i, e in enumerate(port.ends) if i != heir]
    rest = frames.stage(layout.without(frame, moved, manifest), end, port.limit)
    staged.insert(heir, (*rest, moved))
    return staged


def writer(
    step: plan.Write, wiring: Wiring, port: Port, method: str, spent: tuple[int, ...]
) -> Action:
    """`spent` has the slots that may refer to the value's memory, and that no later step uses."""
    slot, where = wiring.slot[step.value], f"{wiring.name}.{method}, sending its result,"
    rings = [index for index, end in enumerate(port.ends) if end.shared]
    may_move = bool(rings) and slot in spent

    def stage(slots: Slots) -> list[Any]:
        if type(slots[slot]) is Failure:
            return frames.stage_all(slots[slot].frame(), port)
        try:
            frame = values.encode(slots[slot], step.device)
            if may_move and frame.size >= CARGO_BYTES and unhook(frame.parts):
                for each in spent:
                    slots[each] = None
                staged = _stage_with_cargo(frame, port, rings[0])
            else:
                staged = frames.stage_all(frame, port)
        except Closed:
            raise
        except BaseException as error:
            return frames.stage_all(Failure.capture(error, where).frame(unsent=True), port)
        if frame.handles:
            wiring.hand_over(frame.handles, step.links, step.beyond)
        return staged

    return lambda slots, number: frames.write(port, stage(slots))
