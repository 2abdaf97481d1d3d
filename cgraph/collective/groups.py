"""Makes, finds and destroys groups of other actors. A process knows the groups that it made."""

import contextlib
import uuid
from dataclasses import dataclass
from typing import Any

import ray

from cgraph import accelerator, mesh, mock_nccl
from cgraph.collective import local
from cgraph.extras import need_torch

_GLOO_SECONDS = 1800.0


@dataclass(frozen=True, eq=False)
class CollectiveGroup:
    actors: list[Any]
    name: str
    backend: str

    def get_rank(self, actor: Any) -> int:
        """Returns -1 for an actor outside the group."""
        return self.actors.index(actor) if actor in self.actors else -1


_by_job: dict[tuple[str, str], dict[str, CollectiveGroup]] = {}


def _groups() -> dict[str, CollectiveGroup]:
    """Groups end with `ray.shutdown()`."""
    context = ray.get_runtime_context()
    job = context.get_node_id(), context.get_job_id()
    if job not in _by_job:
        _by_job.clear()
    return _by_job.setdefault(job, {})


def _prepare(instance: Any, name: str, backend: str, mock: str) -> None:
    """Raises whatever would make one rank fail to join while the others wait for it."""
    need_torch("A collective group")
    local.check_name_is_free(name)
    mock_nccl._install_as(mock)
    if backend == "NCCL":
        accelerator.current.nccl()
    import cgraph.collective.member  # noqa: F401


def _make_id(instance: Any) -> bytes:
    return mesh.make_id()


def _join(instance: Any, *details: Any) -> None:
    local.join(*details)


def _leave(instance: Any, name: str, identifier: bytes | None = None) -> None:
    if name in local.members and identifier in (None, local.members[name].identifier):
        local.leave(name)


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
    if name in _groups():
        raise ValueError(f"A group named {name!r} exists. Destroy it, or choose another name.")
    calls, mock = [actor.__ray_call__ for actor in actors], mock_nccl._install_if_asked()
    ray.get([call.remote(_prepare, name, backend, mock) for call in calls])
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
    group = _groups()[name] = CollectiveGroup(actors, name, backend)
    return group


def get_collective_groups(actors: list[Any], backend: Any = None) -> list[CollectiveGroup]:
    """The groups that include all of these actors."""
    wanted = backend and local.parse_backend(backend)
    groups = [group for group in _groups().values() if wanted in (None, group.backend)]
    return [group for group in groups if all(actor in group.actors for actor in actors)]


def destroy_collective_group(group_or_name: CollectiveGroup | str = "default") -> None:
    """Destroys a group that this process made, dead members and all, or leaves one."""
    name = getattr(group_or_name, "name", group_or_name)
    if group := _groups().pop(str(name), None):
        for leaving in [actor.__ray_call__.remote(_leave, name) for actor in group.actors]:
            with contextlib.suppress(ray.exceptions.RayActorError):
                ray.get(leaving)
    elif name in local.members:
        local.leave(str(name))
    else:
        raise ValueError(f"No group with name {name!r} found in this process.")


def destroy_all_collective_groups() -> None:
    for name in list(_groups()):
        destroy_collective_group(name)
