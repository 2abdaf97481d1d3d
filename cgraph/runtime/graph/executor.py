"""Turns the inputs of an execution into a submission to one load of a graph."""

from collections.abc import Callable, Sequence

from cgraph.compiler.graph import Graph
from cgraph.runtime.futures.arguments import Arguments
from cgraph.runtime.futures.submission import Submission
from cgraph.runtime.graph.loaded import LoadedGraph
from cgraph.runtime.graph.options import Options
from cgraph.runtime.graph.outputs import Outputs
from cgraph.runtime.native import ResultSlot


def _send_nothing(*inputs: object) -> None:
    """In place of `Submitter.try_send`, for a graph whose every execution needs Python."""


class Executor:
    """Knows a graph's inputs and outputs. `try_send` writes small inputs at once, if there is room.

    Its `LoadedGraph` does not refer back to it, so both are freed with the last ref.
    """

    def __init__(self, loaded: LoadedGraph, graph: Graph, options: Options) -> None:
        self.loaded, wiring = loaded, loaded.wiring
        self.outputs = Outputs(loaded, graph, wiring.plan.driver, options, loaded.fail_execution)
        self.try_send: Callable[..., tuple[ResultSlot, ...] | None] = _send_nothing
        if self.outputs.may_send_at_once:
            self.try_send = wiring.submitter.try_send
        self._selectors = graph.signature.selectors
        hints = [graph.hints.get(value) for value in range(len(self._selectors))]
        # A trigger's value is -1, so it finds the None at the end.
        self._devices = [hint.device if hint else None for hint in hints] + [None]
        wiring.sender.to_gpu = "gpu" in self._devices

    def _name_argument(self, index: int) -> str:
        return f"Argument {self._selectors[index]!r} of execute()"

    def submission(self, inputs: Sequence[object], keeps: object) -> Submission:
        """Encodes an execution, and makes its slots and refs. Those keep `keeps` until read."""
        loaded, outputs, sender = self.loaded, self.outputs, self.loaded.wiring.sender
        if loaded.attachment.is_stopping:
            raise loaded.refusal()
        outputs.check_unread()
        arguments = Arguments((*inputs, None), self._devices, sender.limit, self._name_argument)
        slow_paths = loaded.inspector.slow_paths
        if slow_paths is not None:
            for index, value in enumerate(inputs):
                if reason := sender.why_slow(value, arguments.messages[index]):
                    slow_paths[self._name_argument(index)] = reason
        slots = tuple(ResultSlot() for _ in range(outputs.read_count))
        echoes = {ResultSlot(): value for value in outputs.echoed}
        refs = outputs.refs((*slots, *echoes), keeps)
        return Submission(loaded, "An execution", arguments, slots, refs, echoes)
