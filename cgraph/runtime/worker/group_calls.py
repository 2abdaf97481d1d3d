"""Which of a graph's methods call a group, and so leave other ranks waiting if they fail."""

import weakref
from collections import Counter
from typing import Any

from cgraph.comm.executions import Execution
from cgraph.comm.registry import Registry
from cgraph.runtime import protocol


class GroupCalls:
    """Tells a graph's groups of each failed execution in which their ranks may be waiting."""

    def __init__(self, graph: protocol.Key) -> None:
        self._name = "{}/{}".format(*graph)
        self.program: Any = lambda: None  # a weak reference
        self._callers: set[int] = set()  # these two are by position in the program
        self._failures: Counter[int] = Counter()
        self._unreported = -1

    def watch(self, program: Any) -> None:
        self.program = weakref.ref(program)

    def note_call(self) -> Execution | None:
        if not (program := self.program()):
            return None
        self._callers.add(program.position)
        return self._name, program.number

    def note_failure(self) -> None:
        """A method that has run through, and never called, spares the rest of its execution."""
        position, number = (program := self.program()).position, program.number
        self._failures[position] += 1
        if position in self._callers or self._failures[position] > number:
            Registry.get().report_failure(self._name, number)
        else:
            self._unreported = number

    def poll(self) -> None:
        """It may have been about to call for the first time."""
        if (program := self.program()) and program.number > (number := self._unreported) >= 0:
            Registry.get().report_failure(self._name, number)
