"""One actor's ends of a graph's links."""

from collections.abc import Callable

from cgraph.channels import End, links
from cgraph.codec.receiver import Receiver
from cgraph.codec.sender import Sender
from cgraph.ir.plan import DRIVER
from cgraph.process.network import Network
from cgraph.process.service import Service, dial
from cgraph.runtime.protocol import Assignment


class Links:
    """Opens and holds one actor's ends of a graph's links."""

    def __init__(self, assignment: Assignment, inbox: Receiver) -> None:
        self._assignment = assignment
        from_driver = [number for number, link in assignment.links.items() if link.writer == DRIVER]
        self._receivers = dict.fromkeys(from_driver, inbox)
        self._inbox = inbox.end
        self.ends: dict[int, End] = dict.fromkeys(from_driver, inbox.end)  # by link

    def dial(self, secret: bytes, tag: int, network: Network) -> None:
        """Opens the links to other actors.

        This needs only their listeners, so it waits for no one.
        """
        assignment = self._assignment
        for number, link in assignment.links.items():
            if link.writer == assignment.process and link.reader != DRIVER:
                address, nearby = assignment.addresses[link.reader], link.transport == "shm"
                connection = dial(address, secret, (tag, number), network, nearby)
                self.ends[number] = links.offer(
                    connection, reads=False, messages=link.capacity, timeout=network.timeout
                )

    def accept(
        self, service: Service, tag: int, timeout: float, give_up: Callable[[], bool]
    ) -> None:
        for number, link in self._assignment.links.items():
            if number not in self.ends:
                connection = service.take((tag, number), give_up)
                reads = link.reader == self._assignment.process
                self.ends[number] = links.accept(
                    connection, reads=reads, timeout=timeout, give_up=give_up
                )

    def sender(self, *numbers: int) -> Sender:
        limit = min(links.inline_limit(self._assignment.links[n].capacity) for n in numbers)
        return Sender([self.ends[number] for number in numbers], limit)

    def receiver(self, number: int) -> Receiver:
        """Returns a link's one receiver, whichever steps read it."""
        return self._receivers.setdefault(number, Receiver(self.ends[number]))

    def own(self) -> dict[int, End]:
        """Returns all ends but the inbox, which the actor's graphs share."""
        return {number: end for number, end in self.ends.copy().items() if end is not self._inbox}
