"""Runs one caller's direct calls, as a program whose one call is whichever the message names."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from cgraph.codec.failure import CANCELLED, Failure
from cgraph.comm.executions import find_execution
from cgraph.compat import handles
from cgraph.ir import plan
from cgraph.runtime import native, protocol
from cgraph.runtime.actor import messages, ranges
from cgraph.runtime.actor.answers import Answers
from cgraph.runtime.actor.loop import Lane
from cgraph.runtime.actor.part import Part
from cgraph.runtime.actor.program import Program
from cgraph.runtime.actor.steps import Op, split
from cgraph.runtime.actor.streams import Credit, Stream
from cgraph.runtime.protocol import STREAM, CallMessage


class Calls:
    """All but `cancel` is for the loop's thread."""

    def __init__(self, part: Part, lane: Lane) -> None:
        self.answers = Answers(part)
        self.method = ""  # of the latest call
        self._is_exiting = False
        self._part, self._inbox, self._post = part, lane.inbox, lane.loop.post
        self._plain: dict[str, Callable[..., Any]] = {}  # the methods, unless the actor is async
        self._cancelled: set[int] = set()  # these three are by number
        self._streams: dict[int, Stream | Credit] = {}
        self._cancellers: dict[int, Callable[[], Any]] = {}  # of streams and tasks

    def serve(self, message: CallMessage) -> None:
        key, args, kwargs = message
        number = self._inbox.number
        if self._cancelled or type(key) is not str or not (method := self._plain.get(key)):
            return self._serve_any(number, *protocol.parse_key(key), args, kwargs)
        self.method = key
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            return self._fail(number, key, error)
        self.answers.give(number, result, key)

    def skip(self, failure: Failure) -> None:
        """For a message that could not be read, or that had a ref which failed."""
        self.answers.fail(self._inbox.number, failure)

    def _fail(self, number: int, name: str, error: BaseException) -> None:
        if handles.is_exit(error):  # so its death is the answer, to later calls too
            self._is_exiting = True
            self._plain.clear()
        else:
            self._end(number, Failure.capture(error, f"{self._part.name}.{name}"))

    def _end(self, number: int, failure: Failure) -> None:
        self._forget(number)
        self.answers.fail(number, failure)

    def _forget(self, number: int) -> None:
        self._streams.pop(number, None)
        self._cancellers.pop(number, None)

    def _give(self, number: int, name: str, value: Any, weight: int) -> int:
        if not (weight := self.answers.give(number, value, name, weight)):
            self._forget(number)
        return weight

    def _answer(self, number: int, name: str, returns: int, result: Any) -> None:
        if returns > 1:
            result = split([*result] if inspect.isgenerator(result) else result, returns)
        for each in result if returns > 1 else [result]:
            self._give(number, name, each, 0)

    def _serve_any(self, number: int, name: str, returns: int, args: Any, kwargs: Any) -> None:
        if self._is_exiting:
            return
        self.method = name
        self._cancelled.difference_update([n for n in self._cancelled.copy() if n < number])
        if number in self._cancelled:
            return self._end(number, CANCELLED)
        try:
            method, event_loop = self._part.methods.look_up(name)
            start = functools.partial(method, *args, **kwargs)
            if event_loop:
                self._start_task(event_loop, number, name, returns, start)
            elif returns == STREAM:
                self._start_stream(number, name, start())
            else:
                self._plain[name] = method
                self._answer(number, name, returns, start())
        except BaseException as error:
            self._fail(number, name, error)

    def _on_cancel(self, number: int, cancel: Callable[[], Any]) -> None:
        self._cancellers[number] = cancel
        if number in self._cancelled:  # since it was last looked for
            cancel()

    def _start_stream(self, number: int, name: str, items: Any) -> None:
        give, where = functools.partial(self._give, number, name), f"{self._part.name}.{name}"
        stream = Stream(items, where, give, self._post, self._part.methods.gated)
        self._streams[number] = stream
        self._on_cancel(number, stream.cancel)
        stream.run()

    def _start_task(
        self,
        event_loop: asyncio.AbstractEventLoop,
        number: int,
        name: str,
        returns: int,
        start: Callable[[], Any],
    ) -> None:
        """Returns once the method has come to its first wait, so that calls start in order."""
        (started := threading.Lock()).acquire()
        if returns == STREAM:
            credit = self._streams[number] = Credit(event_loop)

        async def answer() -> None:
            result = start()
            if returns != STREAM:
                value = await result if inspect.iscoroutine(result) else result
                return self._answer(number, name, returns, value)
            give = functools.partial(self._give, number, name)
            if await credit.stream(result, f"{self._part.name}.{name}", give):
                give(None, 0)

        async def run() -> None:
            find_execution.set(lambda: None)
            task, was_cancelled = asyncio.current_task(), False

            def cancel() -> None:
                nonlocal was_cancelled
                assert task
                was_cancelled = True
                event_loop.call_soon_threadsafe(task.cancel)

            event_loop.call_soon(started.release)
            self._on_cancel(number, cancel)
            try:
                async with self._part.methods.turn_on(event_loop):
                    await answer()
            except BaseException as error:
                if was_cancelled and isinstance(error, asyncio.CancelledError):
                    return self._end(number, CANCELLED)
                self._fail(number, name, error)

        event_loop.call_soon_threadsafe(event_loop.create_task, run())
        started.acquire()

    def grant(self, message: tuple[int, int]) -> None:
        number, credit = message
        if stream := self._streams.get(number):
            stream.grant(credit)

    def cancel(self, number: int) -> None:
        self._cancelled.add(number)
        if cancel := self._cancellers.get(number):
            cancel()

    def close_streams(self) -> None:
        for number, stream in self._streams.copy().items():
            if isinstance(stream, Stream):
                stream.close()
            else:
                self.cancel(number)
            self._forget(number)


def _escape(error: BaseException) -> NoReturn:
    raise error


class CallProgram(Program):
    def __init__(self, part: Part, lane: Lane) -> None:
        self.calls = calls = Calls(part, lane)
        self.clean_up = calls.close_streams
        first = part.assignment.program.steps[0]
        assert isinstance(first, plan.Read)
        read = Op(native.STEP_READ, messages.reader(first, part), lane.inbox)
        serve = Op(native.STEP_CALL, _escape, calls.serve, sources=(0,), opens_gate=True)
        super().__init__(part, {0: [read, serve]}, [None], calls.skip)

    def stop(self) -> None:
        super().stop()
        self.calls.answers.release_all()

    def intercept(self, function: Callable[..., Any], /, *arguments: Any) -> Any:
        if type(message := arguments[0]) is Failure:
            return function(message)
        with ranges.named(f"{self.part.name}.{protocol.parse_key(message[0])[0]}"):
            return function(message)

    def execution(self) -> None:
        return None

    def current_step(self) -> plan.Call:
        return plan.Call(self.calls.method, (), (), (), site="")

    def current_call(self) -> None:
        return None


class CreditProgram(Program):
    """Takes the messages by which the readers of streams ask for more."""

    def __init__(self, calls: CallProgram, lane: Lane) -> None:
        grant = calls.calls.grant
        take = Op(native.STEP_RELAY, lambda message: grant(lane.inbox.decode(message)), lane.inbox)
        super().__init__(calls.part, {0: [take]}, [None], calls.calls.skip)
        self.tag = protocol.credit_tag(calls.tag)
