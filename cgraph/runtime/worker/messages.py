"""Reads and writes the values that are not plain, and fails one execution for a bad one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cgraph.channels import Buffer, Closed
from cgraph.codec import layout
from cgraph.codec.frames import Frame
from cgraph.codec.receiver import Receiver, check_whole
from cgraph.codec.sender import Sender, Staged, serialise
from cgraph.ir import plan
from cgraph.runtime.passing import FailedArgument
from cgraph.runtime.worker.actor_graph import Action, ActorGraph, Slots


def reader(step: plan.Read, graph: ActorGraph) -> Callable[[Buffer], Any]:
    assignment, unseen = graph.assignment, graph.is_unseen(step.value)
    writer = assignment.names[assignment.links[step.link].writer]
    where = f"{graph.name}, unpickling a value from {writer},"

    def decode(message: Buffer) -> Any:
        if graph.recording:
            graph.recording.note_arrival()
        kind = message.kind
        try:
            return Receiver.decode(message, unseen)
        except FailedArgument as failed:
            return replace(failed.failure, unseen=unseen)
        except BaseException as error:
            return graph.capture(error, where, unseen)
        finally:
            message.slices = None  # or the message would keep those blocks from moving on
            if kind & layout.HANDLES:
                graph.borrow(kind, message)

    return decode


def relay(step: plan.Read, graph: ActorGraph) -> Callable[[Any], Any]:
    """Like `reader`, but first passes the message on as it came."""
    sender, decode = graph.links.sender(*step.relays), reader(step, graph)
    where = f"{graph.name}, passing a value on to other actors of its node,"

    def pass_on(message: Any) -> Any:
        if type(message) is not Buffer:
            sender.send(message)  # these rings may take less inline
            return message
        try:
            check_whole(message)
            staged = sender.stage(Frame(message.kind, [message], message.size))
        except (MemoryError, ValueError) as error:
            staged = sender.stage(graph.capture(error, where).frame(unsent=True))
        sender.write(staged)
        return decode(message)

    return pass_on


def writer(
    step: plan.Write, graph: ActorGraph, sender: Sender, method: str, last_used: tuple[int, ...]
) -> Action:
    """Makes the action that writes a value which is not plain.

    `last_used` has the slots that may refer to its memory, and that no later step uses.
    """
    slot, where = graph.slot[step.value], f"{graph.name}.{method}, sending its result,"
    is_last_use, name = slot in last_used, f"The result of {graph.name}.{method}"
    only_to_driver = all(graph.assignment.links[n].reader == plan.DRIVER for n in step.links)

    def stage(slots: Slots) -> Staged:
        try:
            frame = serialise(slots[slot], step.device)
            if graph.recording:
                graph.recording.note_slow(name, sender.why_slow(slots[slot], frame))
            if is_last_use and sender.may_hand_over(frame):
                for each in last_used:
                    slots[each] = None
                staged = sender.stage_with_handover(frame, () if only_to_driver else graph.withheld)
            else:
                staged = sender.stage(frame)
        except Closed:
            raise
        except BaseException as error:
            return sender.stage(graph.capture(error, where).frame(unsent=True))
        if frame.handles:
            graph.lend(frame.handles, step.links, step.beyond)
        return staged

    return lambda slots, number: sender.write(stage(slots))
