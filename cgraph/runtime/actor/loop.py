"""The one thread that runs all of an actor's graphs and direct calls.

Each session has a lane, which runs in the order of its inbox. A ticket in the inbox only places an
execution among other work there. So a lane's first graph gets no tickets, until more work comes,
if a message from another actor can start it.
"""

import threading
from collections.abc import Callable
from typing import Any

from cgraph.codec.receiver import Receiver
from cgraph.comm.executions import Execution, find_execution
from cgraph.process.gate import Gate
from cgraph.process.state import ProcessLocal, spawn
from cgraph.runtime import borrowing, native
from cgraph.runtime.actor.allocation import Allocator
from cgraph.runtime.actor.methods import Methods
from cgraph.runtime.actor.program import Program


class Loops(ProcessLocal):
    """An actor has one loop, for as long as that has a lane."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.loop: Loop | None = None

    def open_lane(self, inbox: Receiver, methods: Methods) -> "Lane":
        with self.lock:
            loop = self.loop = self.loop or Loop(methods)
            lane = Lane(inbox, loop)
            loop.lanes += (lane,)
            loop.start()
        return lane

    def runs_this_thread(self) -> bool:
        return bool((loop := self.loop) and loop.thread is threading.current_thread())


class Lane(native.Lane):
    inbox: Receiver
    programs: dict[int, Program]  # by tag
    current: Program | None
    follower: Program | None

    def __init__(self, inbox: Receiver, loop: "Loop") -> None:
        self.loop = loop
        self.is_over = threading.Event()

    def running(self) -> Program | None:
        """Its current program, unless that is paused."""
        program = self.current
        return program if self.loop.running is self else None

    def add(self, program: Program, lead: Receiver | None = None) -> None:
        self.programs[program.tag] = program
        if lead:
            self.follower, self.lead = program, lead

    def remove(self, tag: int) -> None:
        for program in [p for p in self.programs.copy().values() if p.part.tag == tag]:
            program.stop()
            if program.clean_up:
                self.loop.post(program.clean_up)
            self.programs.pop(program.tag, None)
            if program is self.follower:
                self.follower = self.lead = None
        self.loop.wake()

    def expect_tickets_from(self, number: int) -> None:
        self.follow_until = min(self.follow_until, number)
        self.loop.wake()


class Loop(native.Loop):
    lanes: tuple[Lane, ...]
    running: Lane | None

    def __init__(self, methods: Methods) -> None:
        self.thread: threading.Thread | None = None
        self._methods = methods

    def start(self) -> None:
        self.thread = self.thread or spawn("loop", self._serve)
        self.wake()

    def post(self, chore: Callable[[], Any]) -> None:
        """Has the loop's thread do it, between two methods. It must raise nothing."""
        with (loops := Loops.get()).lock:
            if loops.loop is self:
                self.chores.append(chore)
        self.wake()

    def program(self) -> Program | None:
        lane = self.running
        return lane.current if lane else None

    def _execution(self) -> Execution | None:
        program = self.program()
        return program.execution() if program else None

    def _graph(self) -> borrowing.Graph | None:
        program = self.program()
        return program.part.graph if program else None

    def _serve(self) -> None:
        with self._methods.thread_state(), Allocator.get().serving(self._graph):
            del self._methods
            find_execution.set(self._execution)
            while self._serve_until_a_lane_ends():
                pass

    def _serve_until_a_lane_ends(self) -> bool:
        """Returns whether any work is left."""
        try:
            ended: Lane | None = self.serve()
        except BaseException as error:
            Gate.get().open()
            self._abandon(error)
            return True
        with (loops := Loops.get()).lock:
            self.lanes = tuple(lane for lane in self.lanes if lane is not ended)
            programs = ended.programs.copy().values() if ended else ()
            self.chores.extend(program.clean_up for program in programs if program.clean_up)
            if not (goes_on := bool(self.lanes or self.chores)):
                loops.loop = None
                self.close()
        if ended:
            ended.is_over.set()
        return goes_on

    def _abandon(self, error: BaseException) -> None:
        program, lane, self.running = self.program(), self.running, None
        if lane and program:
            lane.current = None
            if not program.stopped:
                lane.remove(program.part.tag)
                program.part.fail(error)
