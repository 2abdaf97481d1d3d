"""Makes, finds and destroys groups of other actors. A process knows the groups that it made."""

import contextlib
import uuid
from numbers import Integral
from typing import Any, overload

import ray

from cgraph import accelerators
from cgraph.collective import local
from cgraph.comm.registry import CollectiveGroup, Registry
from cgraph.compat.extras import need_torch
from cgraph.process import mesh
from cgraph.process.version_check import ForActor

_GLOO_SECONDS = 1800.0
_ASKING_SECONDS = 5.0


def _prepare(instance: Any, name: str, backend: str) -> None:
    """Raises whatever would make one rank fail to join while the others wait for it."""
    need_torch("A collective group")
    local.check_name_is_free(name)
    if backend == "NCCL":
        accelerators.current.nccl()
    import cgraph.comm.process_group  # noqa: F401


def _make_id(instance: Any) -> bytes:
    return mesh.make_id()


def _join(instance: Any, *details: Any) -> None:
    local.join(*details)


def _leave(instance: Any, name: str, identifier: bytes | None = None) -> None:
    local.leave(name, identifier)


def _is_in(instance: Any, name: str) -> bool:
    return local.is_group_initialized(name)


@overload
def create_collective_group(
    actors: list[Any], backend: str, name: str | None = None
) -> CollectiveGroup: ...


@overload
def create_collective_group(
    actors: list[Any],
    world_size: int,
    ranks: list[int],
    backend: Any = "nccl",
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> CollectiveGroup: ...


def create_collective_group(actors: list[Any], *args: Any, **options: Any) -> CollectiveGroup:
    """Makes a group of these actors, and waits until all have joined.

    It takes the arguments of either `ray.experimental.collective` or `ray.util.collective`. With
    the first, an actor's rank is its position, and it can be in one group for each backend.
    """
    actors = list(actors)
    if not actors or not all(hasattr(actor, "__ray_call__") for actor in actors):
        raise ValueError(f"A group needs a list of actor handles, not {actors!r}.")
    if len(set(actors)) < len(actors):
        raise ValueError(f"All actors must be unique, got: {actors}")
    if "world_size" in options or (args and isinstance(args[0], Integral)):
        return _create_with_ranks(actors, *args, **options)
    return _create_in_order(actors, *args, **options)


def _create_in_order(actors: list[Any], backend: Any, name: str | None = None) -> CollectiveGroup:
    backend = local.parse_backend(backend)
    for actor in actors:
        for group in get_collective_groups([actor], backend):
            raise RuntimeError(
                f"{actor} is already in group {group.name!r} for {backend}. Destroy that first."
            )
    return _create(actors, backend, name or str(uuid.uuid4()), _GLOO_SECONDS)


def _create_with_ranks(
    actors: list[Any],
    world_size: int,
    ranks: list[int],
    backend: Any = "nccl",
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> CollectiveGroup:
    ranks = list(ranks)
    if world_size != len(actors) or sorted(ranks) != list(range(world_size)):
        raise RuntimeError(
            f"{len(actors)} actors need a world_size of {len(actors)}, and each rank from 0 to "
            f"{len(actors) - 1} once. Got a world_size of {world_size}, and the ranks {ranks}."
        )
    by_rank = [actors[ranks.index(rank)] for rank in range(world_size)]
    return _create(by_rank, local.parse_backend(backend), group_name, gloo_timeout / 1000)


def _has_members(group: CollectiveGroup) -> bool:
    """Whether any actor is still in the group. One that is too busy to answer counts as in it."""
    asked = [actor.__ray_call__.remote(_is_in, group.name) for actor in group.actors]
    if ray.wait(asked, num_returns=len(asked), timeout=_ASKING_SECONDS)[1]:
        return True
    for answer in asked:
        with contextlib.suppress(ray.exceptions.RayActorError):
            if ray.get(answer):
                return True
    return False


def _create(actors: list[Any], backend: str, name: str, timeout: float) -> CollectiveGroup:
    existing = Registry.get().made.get(name)
    if existing and _has_members(existing):
        raise ValueError(f"A group named {name!r} exists. Destroy it, or choose another name.")
    calls = [actor.__ray_call__ for actor in actors]
    ray.get([call.remote(ForActor(_prepare), name, backend) for call in calls])
    identifier = ray.get(calls[0].remote(_make_id))
    try:
        ray.get(
            [
                call.remote(_join, identifier, name, len(actors), rank, backend, timeout)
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


def destroy_collective_group(
    group_or_name: CollectiveGroup | str = "default", *, group_name: str | None = None
) -> None:
    """Destroys a group that this process made, dead members and all, or leaves one."""
    given = group_or_name.name if isinstance(group_or_name, CollectiveGroup) else group_or_name
    name = group_name or given
    if group := Registry.get().made.pop(name, None):
        for leaving in [actor.__ray_call__.remote(_leave, name) for actor in group.actors]:
            with contextlib.suppress(ray.exceptions.RayActorError):
                ray.get(leaving)
    elif local.is_group_initialized(name):
        local.leave(name)
    else:
        raise ValueError(f"No group with name {name!r} found in this process.")


def destroy_all_collective_groups() -> None:
    for name in list(Registry.get().made):
        destroy_collective_group(name)
