"""A round of chaos with direct calls, streams, and a graph that recovers."""

import contextlib
import gc
import os
import random
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import ray

import cgraph
from checks.common import digest, payload
from checks.strikes import INTERRUPTS, LINK_TIMEOUT, Fault, on_interrupt, patiently
from tests.support import compiled

REQUESTS, ITEMS = 16, 40
RESULTS = 4 * REQUESTS
_LOSSES = ray.exceptions.RayActorError, cgraph.RayChannelError


def count(array: Any) -> Iterator[tuple[int, Any]]:
    return ((index, digest(array)) for index in range(ITEMS))


def drive(stages: list[Any], fault: Fault, seed: int) -> tuple[int, set[Any]]:
    """Runs in the driver. Returns the number of right results, and the errors."""
    try:
        return Round(stages, fault).play(random.Random(seed))
    finally:
        gc.collect()  # a caught error may keep handles, and so their connections


class Round:
    def __init__(self, stages: list[Any], fault: Fault) -> None:
        os.environ["CGRAPH_LINK_TIMEOUT"] = str(LINK_TIMEOUT)
        signal.signal(signal.SIGUSR1, on_interrupt)
        self.stages, self.fault = stages, fault
        self.right, self.errors = 0, set()
        self.is_interrupted = fault.name == "interrupt driver"

    @contextlib.contextmanager
    def noting_losses(self) -> Iterator[None]:
        try:
            yield
        except _LOSSES as error:
            assert not isinstance(error, TimeoutError), "a ref hung"
            self.errors.add((isinstance(error, ray.exceptions.RayActorError), str(error)))

    def check(self, ref: Any, view: Callable[[Any], Any], expected: Any) -> None:
        with self.noting_losses():
            assert view(patiently(ref.get, timeout=30)) == expected, "wrong data"
            self.right += 1

    def check_cancel(self, ref: Any, expected: Any) -> None:
        was_cancelled = patiently(ref.cancel)
        with self.noting_losses():
            try:
                found = patiently(ref.get, timeout=30)
            except cgraph.TaskCancelledError:
                assert was_cancelled, "it was cancelled unasked"
            else:
                assert not was_cancelled and tuple(found) == expected, "wrong data after a cancel"

    def check_stream(self, stream: Any, expected: Any) -> None:
        """Ctrl-C may come just as `next` returns, and take its item, as with any iterator."""
        with self.noting_losses():
            items = [*iter(lambda: patiently(next, stream, None), None)]
            whole = [(index, expected) for index in range(ITEMS)]
            assert items == [item for item in whole if item in items], "wrong items"
            assert len(items) >= ITEMS - INTERRUPTS * self.is_interrupted, "items were lost"
            self.right += 1

    def request(self, graph: Any, arguments: tuple[int, int]) -> Callable[[], None]:
        first, middle, last = self.stages
        made = patiently(first.apply.submit, payload, *arguments)
        echoed = patiently(middle.echo.submit, made)
        digested = patiently(last.apply.submit, digest, echoed)
        stream = patiently(middle.apply.options(num_returns="streaming").submit, count, made)
        executed, expected = None, digest(payload(*arguments))
        with self.noting_losses():
            executed = graph and patiently(graph.execute, arguments[0], made)

        unwanted = patiently(last.apply.submit, digest, made)

        def settle() -> None:
            self.check_cancel(unwanted, expected)
            assert patiently(cgraph.wait, [digested, echoed], timeout=30)[0], "a wait hung"
            self.check(echoed, digest, expected)
            self.check(digested, tuple, expected)
            self.check_stream(stream, expected)
            if executed:
                self.check(executed, tuple, expected)

        return settle

    def play(self, generator: random.Random) -> tuple[int, set[Any]]:
        (first, middle, _), fault, graph = self.stages, self.fault, None
        striker = threading.Thread(target=fault.strike, args=[self.stages])

        def build(inp: Any) -> Any:
            first.record.bind(inp[0])
            return middle.apply.bind(digest, first.echo.bind(inp[1]))

        ray.get(first.reset.remote())
        if fault.phase == "compile":
            striker.start()
        with self.noting_losses():
            graph = patiently(compiled, build, recover=True)
        pending: deque[Callable[[], None]] = deque()
        for index in range(REQUESTS):
            if (fault.phase, index) in (("execute", 0), ("teardown", REQUESTS - 1)):
                striker.start()
            pending.append(self.request(graph, (index, generator.choice([0, 20_000, 1 << 20]))))
            while len(pending) > 3 * (index < REQUESTS - 1):
                pending.popleft()()
        striker.join()
        with contextlib.suppress(ray.exceptions.RayActorError):
            log = ray.get(first.get_log.remote())
            assert self.is_interrupted or log == sorted({*log}), "an execution ran twice"
            if graph and fault.name == "kill actor":
                self.check_recovery(graph)
        if graph:
            graph.teardown()
        return self.right, self.errors

    def check_recovery(self, graph: Any) -> None:
        """The first of each may be written before the death has been noticed."""
        first, middle, _ = self.stages
        for submit in (lambda a: graph.execute(-1, a), lambda a: middle.apply.submit(digest, a)):
            try:
                submit(payload(0, 100)).get(timeout=60)
            except cgraph.ActorDiedError:
                ray.get(first.pid.remote())  # which raises if it was the one that died
            try:
                found = submit(payload(1, 100)).get(timeout=60)
            except cgraph.ActorDiedError as error:
                raise AssertionError("it did not recover") from error
            assert found == digest(payload(1, 100)), "wrong data after recovering"
