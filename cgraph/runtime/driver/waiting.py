"""`get` and `wait`, for graph refs and ObjectRefs alike."""

import contextlib
import threading
from collections.abc import Coroutine, Iterable, Iterator
from itertools import islice
from typing import Any

import ray

from cgraph.process.deadline import Deadline
from cgraph.rdt.request import Request
from cgraph.runtime.driver import options
from cgraph.runtime.driver.refs import LOOK_SECONDS, GraphRef

_PROMPT_SECONDS = 0.01  # a ref that comes this soon spares a list a look at its later ones
_MIXED_POLL_SECONDS = 0.002  # no one call waits for both kinds of ref


def get(refs: Any, /, *, timeout: float | None = None, into: Any = None, **ray_options: Any) -> Any:
    """Like `ray.get`. The timeout covers the whole list.

    With `into`, one ObjectRef's tensors are written into those tensors, and `into` is returned.
    """
    if into is not None:
        return Request(options.seconds("timeout", timeout), into).fill(refs, **ray_options)
    if type(refs) is GraphRef:
        return refs.get(timeout)
    if isinstance(refs, Coroutine):
        raise ValueError("get() needs a ref. Await execute_async() for one, or call execute().")
    if not isinstance(refs, list | tuple) or not any(type(ref) is GraphRef for ref in refs):
        return Request(options.seconds("timeout", timeout)).get(refs, **ray_options)
    deadline = Deadline(options.seconds("timeout", timeout))
    request, results = Request(deadline.timeout), []
    early: dict[Any, Any] = {}

    def one(ref: Any, limit: Deadline) -> Any:
        if type(ref) is not GraphRef:
            return request.get(ref, **ray_options)
        ref.settle(limit)
        return ref.result()

    try:
        for ref in refs:
            is_ours = type(ref) is GraphRef
            if is_ours and ref.arrives_within(deadline.remaining(_PROMPT_SECONDS)):
                results.append(ref.get())
            elif not is_ours and not isinstance(ref, ray.ObjectRef):
                results.append(one(ref, deadline))  # which Ray refuses
            elif ref in early:
                results.append(early[ref])
            else:
                limit = ref.default_deadline() if is_ours and timeout is None else deadline
                for other in _ready_before(ref, islice(refs, len(results) + 1, None), limit):
                    if other not in early:
                        early[other] = one(other, limit)
                results.append(one(ref, limit))
    except BaseException:
        request.pulled.clear()
        refs = ref = other = None  # whoever keeps the error keeps this frame
        del results, early
        raise
    return results


def _ready_before(ref: Any, later: Iterable[Any], deadline: Deadline) -> Iterator[Any]:
    """Waits for a ref. If that takes long, yields later ones as they come: they may have failed."""
    others = None
    while not wait([ref], timeout=deadline.remaining(LOOK_SECONDS))[0]:
        if others is None:
            others = [*dict.fromkeys(r for r in later if isinstance(r, GraphRef | ray.ObjectRef))]
        if others:
            ready, others = wait(others, num_returns=len(others), timeout=0)
            yield from ready
        if deadline.passed():
            return


def _check(refs: list[Any], num_returns: int, timeout: float | None) -> None:
    if len(set(refs)) != len(refs):
        raise ValueError("wait() needs a list of distinct refs.")
    if not 0 < num_returns <= len(refs):
        raise ValueError(f"num_returns must be from 1 to {len(refs)}, not {num_returns}.")
    if timeout is not None and timeout < 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}.")


def _await_progress(waiting: dict[GraphRef, list[Any]], timeout: float | None) -> None:
    """Returns when the next awaited message has come on any link."""
    earliest: dict[Any, tuple[int, GraphRef]] = {}
    for ref, slots in waiting.items():
        for slot in slots:
            if not (queue := slot.queue):
                return
            if queue not in earliest or slot.index < earliest[queue][0]:
                earliest[queue] = slot.index, ref
    if len(earliest) == 1:
        [(queue, (count, ref))] = earliest.items()
        ref.deployment.await_count(queue, count, timeout)
        return
    progress = threading.Event()
    with contextlib.ExitStack() as stack:
        for queue, (count, ref) in earliest.items():
            stack.enter_context(
                ref.deployment.watchers[queue].watching(count, lambda: progress.set())
            )
        progress.wait(timeout)


def wait(
    refs: list[Any],
    /,
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Any], list[Any]]:
    """Like `ray.wait`. A ref that will raise counts as ready."""
    if not isinstance(refs, list) or not any(type(ref) is GraphRef for ref in refs):
        return ray.wait(refs, num_returns=num_returns, timeout=timeout, fetch_local=fetch_local)  # type: ignore[no-any-return]
    _check(refs, num_returns, timeout)
    deadline = Deadline(timeout)
    ours: dict[GraphRef, list[Any]] = {ref: [] for ref in refs if type(ref) is GraphRef}
    rays = [ref for ref in refs if type(ref) is not GraphRef]
    while True:
        ours = {ref: slots for ref in ours if (slots := ref.pending())}
        if rays:
            rays = ray.wait(rays, num_returns=len(rays), timeout=0, fetch_local=fetch_local)[1]
        missing = num_returns - (len(refs) - len(ours) - len(rays))
        if missing <= 0 or deadline.passed():
            break
        if ours:
            pace = LOOK_SECONDS if any(ref.fails_fast for ref in ours) else None
            _await_progress(ours, deadline.remaining(_MIXED_POLL_SECONDS if rays else pace))
        else:
            ray.wait(
                rays, num_returns=missing, timeout=deadline.remaining(), fetch_local=fetch_local
            )
    unready = {*ours, *rays}
    ready = [ref for ref in refs if ref not in unready][:num_returns]
    chosen = set(ready)
    return ready, [ref for ref in refs if ref not in chosen]
