"""The one thread that runs all of an actor's graphs, in the order of the driver's inbox.

A ticket in the inbox only places an execution among those of other graphs. So an actor's first
graph gets no tickets, until a second comes, if a message from another actor can start it.
"""

import threading
import traceback

from cgraph import gate
from cgraph.channels._native import Closed, Dispatcher, End
from cgraph.devices.lifelines import GroupClosed
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.routine import Routine


class Loop(Dispatcher):
    current: Routine | None
    follower: Routine | None

    def __init__(self, inbox: End, methods: Methods) -> None:
        self.inbox = inbox
        self.follow_until = 2**64 - 1
        self._methods = methods
        self._routines: dict[int, Routine] = {}
        self.thread = threading.Thread(target=self._serve, name="cgraph-loop", daemon=True)
        self.thread.start()

    def add(self, tag: int, routine: Routine, lead: End | None = None) -> None:
        self._routines[tag] = routine
        if lead:
            self.follower, self.lead = routine, lead

    def find(self, tag: int) -> Routine | None:
        return self._routines.get(tag)

    def remove(self, tag: int) -> None:
        if routine := self._routines.pop(tag, None):
            routine.stopped = True
            if routine is self.follower:
                lead, self.follower, self.lead = self.lead, None, None
                if lead:
                    lead.poke()

    def expect_tickets_from(self, number: int) -> None:
        self.follow_until = min(self.follow_until, number)
        if lead := self.lead:
            lead.poke()

    def _serve(self) -> None:
        with self._methods.thread_state():
            while True:
                try:
                    return self.serve(self.inbox, self._routines)
                except BaseException as error:
                    gate.open_up()
                    self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        routine, self.current = self.current, None
        if not routine or routine.stopped:
            return
        wiring = routine.wiring
        self.remove(wiring.graph[1])
        if wiring.unloaded:
            return
        if isinstance(error, Closed):
            reason, end = error.args
            number = next(n for n, candidate in wiring.ends.items() if candidate is end)
            wiring.tell_driver("lost", number, reason)
        elif isinstance(error, GroupClosed):
            wiring.suspect_devices("another rank closed it")
        else:
            text = "".join(traceback.format_exception(error))
            wiring.tell_driver("fault", f"{wiring.name} failed:\n{text}")
