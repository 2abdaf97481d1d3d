"""Fills a target on a thread of its own, so that an event loop goes on."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cgraph import accelerators
from cgraph.compat.refs import blocking_on_purpose
from cgraph.process.state import spawn
from cgraph.rdt.request import GetRequest


async def in_background(request: GetRequest, fill: Callable[[], Any]) -> Any:
    """If the task is cancelled, it ends only once nothing more will be written."""
    here, done = accelerators.current.as_this_thread(), Future[Any]()

    def work() -> None:
        try:
            with here, blocking_on_purpose():
                done.set_result(fill())
        except BaseException as error:
            done.set_exception(error)

    spawn("pull", work)
    filled = asyncio.wrap_future(done)
    try:
        return await asyncio.shield(filled)
    except asyncio.CancelledError:
        request.give_up()
        while not filled.done():
            with contextlib.suppress(BaseException):
                await asyncio.shield(filled)
        filled.exception()  # which counts as read
        raise
