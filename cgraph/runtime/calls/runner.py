"""Runs one caller's direct calls in the actor."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from cgraph.codec.failure import CANCELLED, Failure
from cgraph.comm.executions import find_execution
from cgraph.compat import handles
from cgraph.runtime import protocol
from cgraph.runtime.calls.generators import AsyncWindow, GeneratorRun
from cgraph.runtime.calls.replies import ReplyWriter
from cgraph.runtime.protocol import STREAM, CallKey, CallMessage
from cgraph.runtime.worker.loop import WorkQueue
from cgraph.runtime.worker.ops import split
from cgraph.runtime.worker.workload import Workload


class CallRunner:
    """Calls the method that each message names, and hands its result to the reply writer.

    All but `cancel` is for the loop's thread.
    """

    def __init__(self, workload: Workload, work_queue: WorkQueue, replies: ReplyWriter) -> None:
        self._replies = replies
        self.method = ""  # of the latest call
        self._is_exiting = False
        self._workload, self._inbox, self._post = workload, work_queue.inbox, work_queue.loop.post
        self._plain: dict[
            CallKey, Callable[..., Any]
        ] = {}  # the methods, unless the actor is async
        self._cancelled: set[int] = set()  # these three are by number
        self._streams: dict[int, GeneratorRun | AsyncWindow] = {}
        self._cancellers: dict[int, Callable[[], Any]] = {}  # of streams and tasks

    def serve(self, message: CallMessage) -> None:
        key, args, kwargs = message
        number = self._inbox.number
        method = self._plain.get(key)
        if self._cancelled or not method:
            return self._serve_any(number, *protocol.parse_key(key), args, kwargs)
        name = self.method = str(key)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            return self._fail(number, name, error)
        self._replies.give(number, result, name)

    def skip(self, failure: Failure) -> None:
        """For a message that could not be read, or that had a ref which failed."""
        self._replies.fail(self._inbox.number, failure)

    def _fail(self, number: int, name: str, error: BaseException) -> None:
        if handles.is_exit(error):  # so its death is the answer, to later calls too
            self._is_exiting = True
            self._plain.clear()
        else:
            self._end(number, Failure.capture(error, f"{self._workload.name}.{name}"))

    def _end(self, number: int, failure: Failure) -> None:
        self._forget(number)
        self._replies.fail(number, failure)

    def _forget(self, number: int) -> None:
        self._streams.pop(number, None)
        self._cancellers.pop(number, None)

    def _give(self, number: int, name: str, value: Any, weight: int) -> int:
        weight = self._replies.give(number, value, name, weight)
        if not weight:
            self._forget(number)
        return weight

    def _answer(self, number: int, name: str, returns: int, result: Any) -> None:
        results = (result,)
        if returns > 1:
            results = split([*result] if inspect.isgenerator(result) else result, returns)
        for each in results:
            self._give(number, name, each, 0)

    def _serve_any(self, number: int, name: str, returns: int, args: Any, kwargs: Any) -> None:
        if self._is_exiting:
            return
        self.method = name
        self._cancelled.difference_update([n for n in self._cancelled.copy() if n < number])
        if number in self._cancelled:
            return self._end(number, CANCELLED)
        try:
            method, event_loop = self._workload.methods.look_up(name)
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
        give, where = functools.partial(self._give, number, name), f"{self._workload.name}.{name}"
        stream = GeneratorRun(items, where, give, self._post, self._workload.methods.uses_lock)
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
        started = threading.Lock()
        started.acquire()
        if returns == STREAM:
            window = self._streams[number] = AsyncWindow(event_loop)

        async def answer() -> None:
            result = start()
            if returns != STREAM:
                value = await result if inspect.iscoroutine(result) else result
                return self._answer(number, name, returns, value)
            give = functools.partial(self._give, number, name)
            if await window.stream(result, f"{self._workload.name}.{name}", give):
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
                async with self._workload.methods.turn_on(event_loop):
                    await answer()
            except BaseException as error:
                if was_cancelled and isinstance(error, asyncio.CancelledError):
                    return self._end(number, CANCELLED)
                self._fail(number, name, error)

        event_loop.call_soon_threadsafe(event_loop.create_task, run())
        started.acquire()

    def grant(self, message: tuple[int, int]) -> None:
        """Takes a call's number, and how much of its stream's credit has been read."""
        number, read = message
        if stream := self._streams.get(number):
            stream.grant(read)

    def cancel(self, number: int) -> None:
        self._cancelled.add(number)
        if cancel := self._cancellers.get(number):
            cancel()

    def close_streams(self) -> None:
        for number, stream in self._streams.copy().items():
            if isinstance(stream, GeneratorRun):
                stream.close()
            else:
                self.cancel(number)
            self._forget(number)
