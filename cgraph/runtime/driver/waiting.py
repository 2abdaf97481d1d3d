"""`get` and `wait`, for our refs and ObjectRefs alike."""

import contextlib
import threading
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

import ray

from cgraph.compat.extras import need_torch
from cgraph.process.deadline import Deadline
from cgraph.rdt.awaiting import in_background
from cgraph.rdt.request import Request
from cgraph.runtime.driver import options
from cgraph.runtime.driver.ref import LOOK_SECONDS, Pending, Ref
from cgraph.runtime.driver.results import Watcher

T = TypeVar("T")

_PROMPT_SECONDS = 0.01  # a ref that comes this soon spares a list a look at its later ones
_MIXED_POLL_SECONDS = 0.002  # no one call waits for both kinds of ref


@overload
def get(refs: Ref[T], /, *, timeout: float | None = None) -> T: ...
@overload
def get(refs: Sequence[Ref[T]], /, *, timeout: float | None = None) -> list[T]: ...
@overload
def get(
    refs: Any,
    /,
    *,
    timeout: float | None = None,
    into: Any = None,
    cast: bool = False,
    strict: bool = True,
    **ray_options: Any,
) -> Any: ...
def get(
    refs: Any,
    /,
    *,
    timeout: float | None = None,
    into: Any = None,
    cast: bool = False,
    strict: bool = True,
    **ray_options: Any,
) -> Any:
    """Like `ray.get`. The timeout covers the whole list.

    With `into`, the refs are one value's shards, whose tensors are written into those of `into`,
    which is returned. `cast` converts floating dtypes, and without `strict` other keys are ignored.
    """
    if into is not None:
        request = Request(options.seconds("timeout", timeout))
        return _fill(refs, into, request, cast, strict, **ray_options)
    if cast or not strict:
        raise TypeError("cast= and strict= are for get(refs, into=target).")
    if isinstance(refs, Ref):
        return refs.get(timeout)
    if isinstance(refs, Coroutine):
        raise ValueError("get() needs a ref. Await execute_async() for one, or call execute().")
    if not isinstance(refs, list | tuple) or not any(isinstance(ref, Ref) for ref in refs):
        return Request(options.seconds("timeout", timeout)).get(refs, **ray_options)
    deadline = Deadline(options.seconds("timeout", timeout))
    request, results = Request(deadline.timeout), []
    early: dict[Any, Any] = {}

    def one(ref: Any, limit: Deadline) -> Any:
        if not isinstance(ref, Ref):
            return request.get(ref, **ray_options)
        ref._settle(limit)
        return ref._result(limit)

    try:
        for ref in refs:
            is_ours = isinstance(ref, Ref)
            if is_ours and ref._arrives_within(deadline.remaining(_PROMPT_SECONDS)):
                results.append(ref._result(deadline))
            elif not is_ours and not isinstance(ref, ray.ObjectRef):
                results.append(one(ref, deadline))  # which Ray refuses
            elif ref in early:
                results.append(early[ref])
            else:
                limit = ref._deadline(None) if is_ours and timeout is None else deadline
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


def _fill(*arguments: Any, **ray_options: Any) -> Any:
    need_torch("into=")
    from cgraph.rdt.filling import fill

    return fill(*arguments, **ray_options)


async def get_async(
    refs: Any, /, *, into: T, timeout: float | None = None, cast: bool = False, strict: bool = True
) -> T:
    """Like `get` with `into`, while the event loop goes on."""
    need_torch("into=")
    request = Request(options.seconds("timeout", timeout))
    await in_background(request, lambda: _fill(refs, into, request, cast, strict))
    return into


def _ready_before(ref: Any, later: Iterable[Any], deadline: Deadline) -> Iterator[Any]:
    """Waits for a ref. If that takes long, yields later ones as they come: they may have failed."""
    others = None
    while not wait([ref], timeout=deadline.remaining(LOOK_SECONDS))[0]:
        if others is None:
            others = [*dict.fromkeys(r for r in later if isinstance(r, Ref | ray.ObjectRef))]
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


def _check_wait(refs: Iterable[Ref[Any]], to_spare: int) -> None:
    """Raises if the wait needs one that this very thread holds up."""
    for ref in [ref for ref in refs if ref._own_calls()][to_spare:]:
        ref._check_wait(blocks=True)


def _await_progress(waiting: Pending, timeout: float | None) -> None:
    """Returns when any of these has come, or sooner."""
    if len({watchable for watchable, _ in waiting}) == 1 and type(one := waiting[0][0]) is Watcher:
        taken = one.queue.taken
        if all(slot.queue for _, slot in waiting):
            one.await_next(taken, LOOK_SECONDS if timeout is None else min(timeout, LOOK_SECONDS))
        return
    progress = threading.Event()
    with contextlib.ExitStack() as stack:
        for watchable, what in waiting:
            stack.callback(watchable.watch(what, lambda: progress.set()))
        progress.wait(timeout)


def wait(
    refs: list[T],
    /,
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[T], list[T]]:
    """Like `ray.wait`. A ref that will raise counts as ready."""
    if not isinstance(refs, list) or not any(isinstance(ref, Ref) for ref in refs):
        return ray.wait(refs, num_returns=num_returns, timeout=timeout, fetch_local=fetch_local)  # type: ignore[no-any-return]
    _check(refs, num_returns, timeout)
    deadline = Deadline(timeout)
    ours: dict[Ref[Any], Pending] = {ref: [] for ref in refs if isinstance(ref, Ref)}
    rays = [ref for ref in refs if not isinstance(ref, Ref)]
    while True:
        ours = {ref: slots for ref in ours if (slots := ref._pending())}
        if rays:
            rays = ray.wait(rays, num_returns=len(rays), timeout=0, fetch_local=fetch_local)[1]
        missing = num_returns - (len(refs) - len(ours) - len(rays))
        if missing <= 0 or deadline.passed():
            break
        if ours:
            _check_wait(ours, len(ours) + len(rays) - missing)
            waiting = [each for pending in ours.values() for each in pending]
            _await_progress(waiting, deadline.remaining(_MIXED_POLL_SECONDS if rays else None))
        else:
            ray.wait(
                rays, num_returns=missing, timeout=deadline.remaining(), fetch_local=fetch_local
            )
    unready = {*ours, *rays}
    ready = [ref for ref in refs if ref not in unready][:num_returns]
    chosen = set(ready)
    return ready, [ref for ref in refs if ref not in chosen]
