"""Reads and writes the values that are not plain, and fails one execution for a bad one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cgraph.channels import Buffer, Closed
from cgraph.codec import layout
from cgraph.codec.frames import Frame
from cgraph.codec.packing import unpack
from cgraph.codec.receiver import Receiver, check_whole
from cgraph.codec.sender import Sender, Staged
from cgraph.ir import plan
from cgraph.runtime.actor.part import Action, Part, Slots
from cgraph.runtime.passing import FailedArgument


def reader(step: plan.Read, part: Part) -> Callable[[Buffer], Any]:
    assignment, unseen = part.assignment, part.is_unseen(step.value)
    writer = assignment.names[assignment.links[step.link].writer]
    where = f"{part.name}, unpickling a value from {writer},"

    def decode(message: Buffer) -> Any:
        if part.recording:
            part.recording.note_arrival()
        kind = message.kind
        try:
            return unpack(message) if kind == layout.PACKED else Receiver.decode(message, unseen)
        except FailedArgument as failed:
            return replace(failed.failure, unseen=unseen)
        except BaseException as error:
            return part.capture(error, where, unseen)
        finally:
            message.slices = None  # or the message would keep those blocks from moving on
            if kind & layout.HANDLES:
                part.borrow(kind, message)

    return decode


def relay(step: plan.Read, part: Part) -> Callable[[Any], Any]:
    """Like `reader`, but first passes the message on as it came."""
    sender, decode = part.links.sender(*step.relays), reader(step, part)
    where = f"{part.name}, passing a value on to other actors of its node,"

    def pass_on(message: Any) -> Any:
        if type(message) is not Buffer:
            sender.send(message)  # these rings may take less inline
            return message
        try:
            check_whole(message)
            staged = sender.stage(Frame(message.kind, [message], message.size))
        except (MemoryError, ValueError) as error:
            staged = sender.stage(part.capture(error, where).frame(unsent=True))
        sender.write(staged)
        return decode(message)

    return pass_on


def writer(
    step: plan.Write, part: Part, sender: Sender, method: str, spent: tuple[int, ...]
) -> Action:
    """`spent` has the slots that may refer to the value's memory, and that no later step uses."""
    slot, where = part.slot[step.value], f"{part.name}.{method}, sending its result,"
    is_last_use, name = slot in spent, f"The result of {part.name}.{method}"
    only_to_driver = all(part.assignment.links[n].reader == plan.DRIVER for n in step.links)

    def stage(slots: Slots) -> Staged:
        try:
            frame = sender.serialise(slots[slot], step.device)
            if part.recording:
                part.recording.note_slow(name, sender.why_slow(slots[slot], frame))
            if is_last_use and sender.may_hand_over(frame):
                for each in spent:
                    slots[each] = None
                staged = sender.stage_with_handover(frame, () if only_to_driver else part.withheld)
            else:
                staged = sender.stage(frame)
        except Closed:
            raise
        except BaseException as error:
            return sender.stage(part.capture(error, where).frame(unsent=True))
        if frame.handles:
            part.lend(frame.handles, step.links, step.beyond)
        return staged

    return lambda slots, number: sender.write(stage(slots))
