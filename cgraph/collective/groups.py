"""Makes, finds and destroys groups of other actors. A process knows the groups that it made."""

import contextlib
import uuid
from typing import Any

import ray

from cgraph import accelerators
from cgraph.accelerators import StandIn
from cgraph.collective import local
from cgraph.comm.registry import CollectiveGroup, Registry
from cgraph.compat.extras import need_torch
from cgraph.process import mesh

_GLOO_SECONDS = 1800.0


def _prepare(instance: Any, name: str, backend: str, stand_in: StandIn) -> None:
    """Raises whatever would make one rank fail to join while the others wait for it."""
    need_torch("A collective group")
    local.check_name_is_free(name)
    stand_in.install()
    if backend == "NCCL":
        accelerators.current.nccl()
    import cgraph.comm.member  # noqa: F401


def _make_id(instance: Any) -> bytes:
    return mesh.make_id()


def _join(instance: Any, *details: Any) -> None:
    local.join(*details)


def _leave(instance: Any, name: str, identifier: bytes | None = None) -> None:
    local.leave(name, identifier)


def create_collective_group(
    actors: list[Any], backend: Any, name: str | None = None
) -> CollectiveGroup:
    """An actor's rank is its position. It can be in one such group for each backend."""
    actors, backend, name = list(actors), local.parse_backend(backend), name or str(uuid.uuid4())
    if not actors or not all(hasattr(actor, "__ray_call__") for actor in actors):
        raise ValueError(f"A group needs a list of actor handles, not {actors!r}.")
    if len(set(actors)) < len(actors):
        raise ValueError(f"All actors must be unique, got: {actors}")
    for actor in actors:
        for group in get_collective_groups([actor], backend):
            raise RuntimeError(
                f"{actor} is already in group {group.name!r} for {backend}. Destroy that first."
            )
    if name in Registry.get().made:
        raise ValueError(f"A group named {name!r} exists. Destroy it, or choose another name.")
    calls, stand_in = [actor.__ray_call__ for actor in actors], StandIn().install()
    ray.get([call.remote(_prepare, name, backend, stand_in) for call in calls])
    identifier = ray.get(calls[0].remote(_make_id))
    try:
        ray.get(
            [
                call.remote(_join, identifier, name, len(actors), rank, backend, _GLOO_SECONDS)
                for rank, call in enumerate(calls)
            ]
        )
    except BaseException:
        for call in calls:
            call.remote(_leave, name, identifier)
        raise
    group = Registry.get().made[name] = CollectiveGroup(actors, name, backend)
    return group


def get_collective_groups(actors: list[Any], backend: Any = None) -> list[CollectiveGroup]:
    """The groups that include all of these actors."""
    return Registry.get().made_with(actors, local.parse_backend(backend) if backend else None)


def destroy_collective_group(group_or_name: CollectiveGroup | str = "default") -> None:
    """Destroys a group that this process made, dead members and all, or leaves one."""
    name = getattr(group_or_name, "name", group_or_name)
    if group := Registry.get().made.pop(str(name), None):
        for leaving in [actor.__ray_call__.remote(_leave, name) for actor in group.actors]:
            with contextlib.suppress(ray.exceptions.RayActorError):
                ray.get(leaving)
    elif local.is_group_initialized(str(name)):
        local.leave(str(name))
    else:
        raise ValueError(f"No group with name {name!r} found in this process.")


def destroy_all_collective_groups() -> None:
    for name in list(Registry.get().made):
        destroy_collective_group(name)
