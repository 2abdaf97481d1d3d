"""The supervisor's care of a link that brings results, for those that nobody is waiting for."""

import contextlib
import sys

import ray

from cgraph.channels import INLINE_LIMIT, links
from cgraph.codec import layout, values
from cgraph.codec.failure import Failure
from cgraph.process.deadline import Deadline
from cgraph.runtime import borrowing
from cgraph.runtime.futures.failures import Failures
from cgraph.runtime.native import ResultQueue, ResultSlot
from cgraph.runtime.session.attachment import Attachment

DRAIN_SECONDS = 0.15  # how long one poll may go on receiving large results

_FLOW_SECONDS = 0.005  # a socket that is silent for this long has no more to give


class ResultLink:
    """Drains one actor's results for the supervisor, records failures, and claims Ray handles."""

    def __init__(
        self, queue: ResultQueue, attachment: Attachment, process: int, failures: Failures
    ) -> None:
        self.queue = queue
        self._attachment, self._process, self._failures = attachment, process, failures

    def _drain(self, budget: Deadline) -> None:
        """Takes in what has arrived. A socket is read for as long as bytes flow."""
        queue, timeout = self.queue, 0.0
        while queue.first:
            before = queue.end.traffic()[0]
            if queue.collect(queue.expected, timeout) and queue.first:
                queue.take(sys.maxsize, timeout)  # the items of streams
            is_flowing = queue.end.traffic()[0] - before >= INLINE_LIMIT
            if queue.end.shared or not is_flowing or budget.passed():
                return
            timeout = _FLOW_SECONDS

    def poll(self, budget: Deadline) -> list[ResultSlot]:
        """Returns the slots that have been filled with a failure, handles or a held result."""
        attachment, queue = self._attachment, self.queue
        self._drain(budget)
        links.poll(queue.end)
        if queue.end.error:
            name = attachment.names[self._process]
            attachment.suspect_a_death(f"The link {name} -> driver failed: {queue.end.error}.")
        slots = [queue.notable.pop() for _ in range(len(queue.notable))][::-1]
        for slot in slots:
            if slot.has_failed:
                slot.kept = self._failures.record(slot.number, Failure.received(slot.value))
        with_values = [slot for slot in slots if not slot.has_failed]
        # While Ray shuts down, making or dropping an ObjectRef on this thread ends the process.
        if not ray.is_initialized():
            queue.notable.extend(with_values)
            return []
        self._claim_handles(with_values)
        return slots

    def _claim_handles(self, slots: list[ResultSlot]) -> None:
        """Ties the ObjectRefs and handles in each to its slot, so that their writer can let go."""
        tokens = []
        for slot in slots:
            if slot.value.kind & layout.HANDLES:
                with contextlib.suppress(Exception):  # `get` will fail likewise, and say why
                    slot.kept = values.decode_handles(slot.value.kind, slot.value)
                    tokens.append(slot.kept.token)
        if tokens:
            actor = self._attachment.sessions[self._process].actor
            borrowing.claim(actor, self._attachment.key, tokens)
