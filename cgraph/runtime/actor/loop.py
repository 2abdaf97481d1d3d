"""The one thread that runs all of an actor's graphs, in the order of the driver's inbox."""

import threading
import traceback
from typing import Any

from cgraph.channels._native import Closed, End
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.routine import Joining, Routine


class Loop:
    def __init__(self, inbox: End, methods: Methods) -> None:
        self.inbox = inbox
        self.current: Routine | Joining | None = None
        self._methods = methods
        self._routines: dict[int, Routine | Joining] = {}
        self._lead: End | None = None
        self._choosing = threading.Lock()
        self.thread = threading.Thread(target=self._serve, name="cgraph-loop", daemon=True)
        self.thread.start()

    def add(self, tag: int, routine: Routine | Joining) -> None:
        self._routines[tag] = routine
        self._choose_lead()

    def find(self, tag: int) -> Routine | Joining | None:
        return self._routines.get(tag)

    def remove(self, tag: int) -> None:
        self._routines.pop(tag, None)
        self._choose_lead()

    def _choose_lead(self) -> None:
        """With one graph, the loop sleeps on the link that matters, and tickets don't wake it."""
        with self._choosing:
            routines, former = list(self._routines.values()), self._lead
            self._lead = routines[0].lead if len(routines) == 1 else None
        if former:
            former.poke()

    def _serve(self) -> None:
        inbox, read, find = self.inbox, self.inbox.read, self._routines.get
        with self._methods.thread_state():
            while True:
                if lead := self._lead:
                    lead.doze(inbox)
                try:
                    first: list[Any] = [read(None)]
                except Closed:
                    return
                self.current = routine = find(inbox.tag)
                try:
                    if routine:  # else it was torn down with executions still queued
                        routine.run(inbox.number, first.pop())  # pop: keep no reference here
                except BaseException as error:
                    self._abandon(inbox.tag, error)
                self.current = routine = None
                first.clear()

    def _abandon(self, tag: int, error: BaseException) -> None:
        routine = self._routines.get(tag)
        self.remove(tag)
        if not routine or routine.wiring.unloaded:
            return
        wiring = routine.wiring
        if isinstance(error, Closed):
            reason, end = error.args
            number = next(n for n, candidate in wiring.ends.items() if candidate is end)
            wiring.tell_driver("lost", number, reason)
        else:
            text = "".join(traceback.format_exception(error))
            wiring.tell_driver("fault", f"{wiring.name} failed:\n{text}")
