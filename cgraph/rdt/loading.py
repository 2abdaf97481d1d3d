"""Copies refs' tensors into a target, for `get(refs, into=target)`.

Importing this imports torch.
"""

import random
from collections.abc import Iterator
from typing import Any

import ray
import torch

from cgraph.codec import values
from cgraph.codec.memory import overwrite
from cgraph.codec.tensors import DTYPES
from cgraph.errors import ClosedByDeathError, GraphTimeoutError
from cgraph.rdt import metadata, reader
from cgraph.rdt.descriptor import Descriptor
from cgraph.rdt.request import Described, GetRequest
from cgraph.rdt.resharding import Planner, ReadItem
from cgraph.rdt.store import Store

_PARTLY = "The target is partly written, with a mixture of old and new values."


def _decoded_metadata(descriptor: Descriptor) -> metadata.Metadata:
    """Describes a ref's value by unpickling it with meta tensors, which have no memory."""
    if not all(info.is_torchs for info in descriptor.tensors):
        raise TypeError(f"into= takes only torch tensors, and {descriptor.name} has others.")
    metas: list[torch.Tensor] = []
    for info in descriptor.tensors:
        new = torch.empty(info.shape, dtype=DTYPES[info.dtype], device="meta")
        metas.append(new if info.tied_to is None else metas[info.tied_to])
    return metadata.describe(values.decode(*descriptor.rest, metas), metadata.among(metas))


def _metadata_of(descriptor: Descriptor) -> metadata.Metadata:
    found: metadata.Metadata = descriptor.structure or _decoded_metadata(descriptor)
    leaves = metadata.leaves(found)
    unreached = {n for n, info in enumerate(descriptor.tensors) if info.tied_to is None}
    unreached -= {*descriptor.of_meshes, *(leaf.local for leaf in leaves)}
    # A module keeps some tensors out of its state dict, and a leaf's problem says more.
    if unreached and not metadata.has_module(found) and not any(leaf.problem for leaf in leaves):
        raise ValueError(
            "into= reaches only tensors in dicts, lists, tuples, dataclasses and modules."
        )
    return found


def _copy(source: Any, items: list[ReadItem], request: GetRequest) -> None:
    entry = type(source) is Described and Store.get().entries.get(source.descriptor.key)
    if type(source) is Described and not entry:
        reader.pull_for(request, source.descriptor, items)
        return
    for item in items:
        for place in item.places:
            request.has_written = True
            tensor = entry.tensors[item.local] if entry else item.local
            overwrite(tensor[item.box], place)


def load_into(
    refs: Any, target: Any, request: GetRequest, cast: bool, strict: bool, **options: Any
) -> Any:
    """Copies the refs' tensors into the target's, and returns the target.

    It works for any ObjectRefs, but only tensor refs avoid a second copy of their tensors.
    """
    refs = list(refs) if isinstance(refs, list | tuple) else [refs]
    if not refs or not all(isinstance(ref, ray.ObjectRef) for ref in refs):
        raise TypeError(
            "into= needs an ObjectRef, or a list with one from each rank, not "
            f"{[type(ref).__name__ for ref in refs[:5]]}. To hand a method the refs rather than "
            "their values, pass them inside a list."
        )
    if not isinstance(cast, bool):
        raise TypeError(f"cast is True or False, not {cast!r}. The target says to which dtype.")
    if isinstance(target, Iterator):
        raise TypeError("into= cannot be an iterator. Pass the module itself, or a list.")
    sources = request.describe(refs, **options)
    sources_metadata = [
        _metadata_of(each.descriptor) if type(each) is Described else metadata.describe(each)
        for each in sources
    ]
    first = random.SystemRandom().randrange(len(refs))  # whatever seed the program has set
    items = Planner(len(refs), cast, strict, first).plan(
        sources_metadata, metadata.describe(target, is_target=True)
    )
    try:
        for number in sorted(items, key=lambda number: (number - first) % len(refs)):
            _copy(sources[number], items[number], request)
    except Exception as error:
        if not request.has_written:
            raise
        is_ours = isinstance(error, ClosedByDeathError | GraphTimeoutError)
        raise (type(error) if is_ours else RuntimeError)(
            f"{str(error).rstrip('.')}. {_PARTLY}"
        ) from error
    return target
