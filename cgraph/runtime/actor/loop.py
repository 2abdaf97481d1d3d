"""The one thread that runs all of an actor's graphs, in the order of the driver's inbox.

A ticket in the inbox only places an execution among those of other graphs. So an actor's first
graph gets no tickets, until a second comes, if a message from another actor can start it.
"""

from cgraph import _native
from cgraph.codec.receiver import Receiver
from cgraph.comm.executions import Execution, find_execution
from cgraph.process.gate import Gate
from cgraph.process.state import spawn
from cgraph.runtime.actor.allocation import Allocator
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.program import Program


class Loop(_native.Loop):
    current: Program | None
    follower: Program | None

    def __init__(self, inbox: Receiver, methods: Methods) -> None:
        self.inbox = inbox
        self.follow_until = 2**64 - 1
        self.programs: dict[int, Program] = {}  # by tag
        self._methods = methods
        self.thread = spawn("loop", self._serve)

    def add(self, program: Program, lead: Receiver | None = None) -> None:
        self.programs[program.part.tag] = program
        if lead:
            self.follower, self.lead = program, lead

    def remove(self, tag: int) -> None:
        if program := self.programs.pop(tag, None):
            program.stopped = True
            if program is self.follower:
                lead, self.follower, self.lead = self.lead, None, None
                if lead:
                    lead.end.poke()

    def expect_tickets_from(self, number: int) -> None:
        self.follow_until = min(self.follow_until, number)
        if lead := self.lead:
            lead.end.poke()

    def _execution(self) -> Execution | None:
        program = self.current
        return program.part.group_calls.note_call() if program else None

    def _running(self) -> int | None:
        program = self.current
        return program.part.tag if program else None

    def _serve(self) -> None:
        with self._methods.thread_state(), Allocator.get().serving(self._running):
            find_execution.set(self._execution)
            while True:
                try:
                    return self.serve(self.inbox, self.programs)
                except BaseException as error:
                    Gate.get().open()
                    self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        program, self.current = self.current, None
        if program and not program.stopped:
            self.remove(program.part.tag)
            program.part.fail(error)
