"""Ray's treatment of refs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray

from cgraph.compat import private


def _find_graph_ref_base() -> Any:
    try:
        from ray.experimental.compiled_dag_ref import CompiledDAGRef
    except ImportError:
        return type("NoBase", (), {})
    return CompiledDAGRef


# `ray.get` calls `get` on instances of this class, in the releases that have it.
GraphRefBase = _find_graph_ref_base()


def reduce_unpinned(reducer: Callable[[Any], Any], handle: Any) -> Any:
    """Runs Ray's reducer for an ObjectRef or actor handle, leaving its lifetime to the caller.

    Outside Ray's own serialisation, the reducer pins the object until this process ends.
    """
    try:
        context = ray._private.worker.global_worker.get_serialization_context()
        if context.is_in_band_serialization():
            return reducer(handle)
        enter, leave = context.set_in_band_serialization, context.set_out_of_band_serialization
        forget = context.get_and_clear_contained_object_refs
    except AttributeError:
        return reducer(handle)
    enter()
    try:
        return reducer(handle)
    finally:
        leave()
        forget()


@contextlib.contextmanager
def blocking_on_purpose() -> Iterator[None]:
    """Silences Ray's warning about blocking calls.

    In an async actor, Ray warns once of a blocking `get` or `wait`, even off the event loop.
    """
    flags = getattr(private.find("_private.worker"), "__dict__", {})
    names = "blocking_get_inside_async_warned", "blocking_wait_inside_async_warned"
    unset = [name for name in names if flags.get(name) is False]
    flags.update(dict.fromkeys(unset, True))
    try:
        yield
    finally:
        flags.update(dict.fromkeys(unset, False))


def need_out_of_scope_callback() -> None:
    """Says which Ray tensor refs need. Call it before anything is submitted."""
    if not private.find("_raylet.CoreWorker.add_object_out_of_scope_callback"):
        raise RuntimeError(
            f"Tensor refs need to know when a ref is dropped, which Ray {ray.__version__} does "
            "not tell. Ray 2.57 is the first release that does. Install one from 2.57 to "
            f"{private.NEWEST_TESTED_RAY} on every node, or leave out tensor_transport."
        )
    if ray.is_initialized():
        private.need("A tensor ref", ray, private.CORE_WORKER)


def when_out_of_scope(ref: Any, callback: Callable[[bytes], Any]) -> None:
    """Calls back with the id of a ref that this process owns, once nobody anywhere holds it."""
    need_out_of_scope_callback()
    ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(ref, callback)
