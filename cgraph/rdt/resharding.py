"""Plans which slices of which sources to copy into a target. It checks all, and copies nothing."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from cgraph.codec import memory
from cgraph.codec.tensors import DTYPES
from cgraph.rdt.metadata import Branch, Leaf, Metadata, identity, leaves

_SHARED_BYTES = 1 << 20  # a part this large is split among the sources that all hold it

Extent = tuple[tuple[int, int], ...]  # a start and an end in each dimension of the whole tensor
Box = tuple[slice, ...]


class ReadItem(NamedTuple):
    """One slice to read from a source's tensor, and the places in the target that it goes to."""

    local: Any  # the source's, as in its leaf
    box: Box
    dtype: str  # on the way
    places: list[Tensor]  # views of the target


class _Chunk(NamedTuple):
    """A part of a tensor that lies in one piece in a shard."""

    extent: Extent
    offsets: tuple[int, ...]  # in the shard

    def box(self, part: Extent) -> Box:
        shifts = (
            offset - start for offset, (start, _) in zip(self.offsets, self.extent, strict=True)
        )
        return tuple(
            slice(a + shift, b + shift) for (a, b), shift in zip(part, shifts, strict=True)
        )


def _chunks(leaf: Leaf) -> Iterator[_Chunk]:
    if leaf.runs is None:
        return
    for spans in itertools.product(*leaf.runs):
        extent = tuple((start, start + size) for start, _, size in spans)
        yield _Chunk(extent, tuple(offset for _, offset, _ in spans))


def _overlap(one: Extent, other: Extent) -> Extent | None:
    both = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return both if all(start < end for start, end in both) else None


def _around(whole: Extent, hole: Extent) -> Iterator[Extent]:
    """Yields the boxes that cover what is left of `whole` without `hole`."""
    for dimension, ((a, b), (c, d)) in enumerate(zip(whole, hole, strict=True)):
        for span in ((a, c), (d, b)):
            if span[0] < span[1]:
                yield *hole[:dimension], span, *whole[dimension + 1 :]


def _split(extent: Extent, count: int) -> Iterator[Extent]:
    (start, end), rest = extent[0], extent[1:]
    step = -(-(end - start) // count)
    return (((at, min(at + step, end)), *rest) for at in range(start, end, step))


def _name_of(source: Leaf) -> Any:
    return source.local if type(source.local) is int else identity(source.local)


def _size(extent: Extent, dtype: str) -> int:
    return prod(end - start for start, end in extent) * DTYPES[dtype].itemsize


@dataclass
class Planner:
    """Matches the sources' metadata with a target's, and lists the `ReadItem`s for each source.

    `first` is the source that wins a tie. Readers differ in it, which spreads their load.
    """

    count: int
    cast: bool
    strict: bool
    first: int = 0
    moves: dict[int, dict[Any, ReadItem]] = field(default_factory=lambda: defaultdict(dict))
    matched: int = 0
    _loads: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    _filled: dict[Any, Any] = field(default_factory=dict)  # its sources, by a target's identity
    _absent: list[tuple[str, dict[Any, Metadata]]] = field(default_factory=list)

    def plan(self, sources: list[Metadata], target: Metadata) -> dict[int, list[ReadItem]]:
        self._match(dict(enumerate(_flattened(sources, target))), target, "into")
        for path, children in self._absent:  # a tied weight needs only one of its keys
            extra = [key for key, child in children.items() if not self._is_planned(child)]
            if extra:
                raise _keys_differ(path, [], extra)
        if not self.strict and not self.matched and leaves(target):
            raise ValueError(f"into has no key in common with the ref: {_some_keys(sources)}.")
        return {source: list(items.values()) for source, items in self.moves.items()}

    def _is_planned(self, target: Metadata) -> bool:
        is_tensor = isinstance(target, Leaf) and not target.problem
        return is_tensor and identity(target.local) in self._filled  # type: ignore[union-attr]

    def _match(self, sources: dict[int, Metadata], target: Metadata, path: str) -> None:
        for source in sources.values():
            if type(source) is not type(target) and (leaves(source) or leaves(target)):
                raise ValueError(f"{path} is {target}, but the ref has {source} there.")
        if isinstance(target, Leaf):
            self._plan_tensor(sources, target, path)  # type: ignore[arg-type]
            return
        branches = {
            n: source.children for n, source in sources.items() if isinstance(source, Branch)
        }
        if not (branches and isinstance(target, Branch)):
            return
        theirs = {key: None for some in branches.values() for key in some}
        ours = target.children
        extra = {key: child for key, child in ours.items() if key not in theirs}
        if self.strict:
            lacking = [key for key in theirs if key not in ours]
            if lacking:
                raise _keys_differ(path, lacking, list(extra))
            self._absent.append((path, extra))
        for key in filter(ours.__contains__, theirs):
            having = {n: children[key] for n, children in branches.items() if key in children}
            self._match(having, ours[key], f"{path}[{key!r}]")

    def _check(self, source: Leaf, target: Leaf, path: str) -> None:
        if target.problem or source.problem:
            where = path if target.problem else f"What the ref has for {path}"
            raise ValueError(f"{where} {target.problem or source.problem}.")
        floats = DTYPES[source.dtype].is_floating_point and DTYPES[target.dtype].is_floating_point
        may_cast = floats and source.shape == target.shape
        if str(source) != str(target) and not (may_cast and self.cast):
            advice = "Pass cast=True to convert it" if may_cast else "Both must be alike"
            raise ValueError(f"{path} is {target}, but the ref has {source} there. {advice}.")

    def _plan_tensor(self, sources: dict[int, Leaf], target: Leaf, path: str) -> None:
        for source in sources.values():
            self._check(source, target, path)
        self.matched += 1
        if target.local.is_meta:
            raise ValueError(f"{path} is on the meta device. Give it memory with to_empty() first.")
        memory.check(target.local)
        origin = [(number, _name_of(source)) for number, source in sources.items()]
        key = identity(target.local)
        if self._filled.get(key) == origin:
            return
        self._filled[key] = origin
        holders: dict[Extent, dict[int, _Chunk]] = defaultdict(dict)
        for number, source in sources.items():
            for chunk in _chunks(source):
                holders[chunk.extent][number] = chunk
        for chunk in _chunks(target):
            left = [chunk.extent]
            for extent, replicas in holders.items():
                for whole in list(left):
                    part = _overlap(whole, extent)
                    if part is not None:
                        left.remove(whole)
                        left += _around(whole, part)
                        self._take(part, replicas, sources, chunk, target)
            if left:
                missing = ", ".join(f"{start}:{end}" for start, end in left[0])
                raise ValueError(
                    f"No ref holds {path}[{missing}]. Pass a list with one ref from each rank that "
                    "has a shard of it."
                )

    def _take(
        self,
        part: Extent,
        replicas: dict[int, _Chunk],
        sources: dict[int, Leaf],
        chunk: _Chunk,
        target: Leaf,
    ) -> None:
        is_shared = len(replicas) > 1 and _size(part, target.dtype) >= _SHARED_BYTES
        for piece in _split(part, len(replicas)) if is_shared else [part]:
            keys = {
                n: (_name_of(sources[n]), str(replica.box(piece)), target.dtype)
                for n, replica in replicas.items()
            }
            number = min(  # a tied weight may be on its way already
                replicas,
                key=lambda n: (
                    keys[n] not in self.moves.get(n, ()),
                    self._loads[n],
                    (n - self.first) % self.count,
                ),
            )
            source, box, key = sources[number], replicas[number].box(piece), keys[number]
            if key not in self.moves[number]:
                dtype = min(source.dtype, target.dtype, key=lambda name: DTYPES[name].itemsize)
                self.moves[number][key] = ReadItem(source.local, box, dtype, [])
                self._loads[number] += _size(piece, dtype)
            self.moves[number][key].places.append(target.local.detach()[chunk.box(piece)])


def _flattened(sources: list[Metadata], target: Metadata) -> list[Metadata]:
    """Flattens the sources if the target is a flat list.

    A flat list of tensors takes those of any value, in their order.
    """

    def is_flat(metadata: Metadata) -> bool:
        if not (isinstance(metadata, Branch) and metadata.is_sequence):
            return False
        return all(isinstance(child, Leaf) for child in metadata.children.values())

    if not is_flat(target):
        return sources
    if any(_keys(source) != _keys(sources[0]) for source in sources):
        raise ValueError("into is a flat list, so all of the refs must have the same keys.")
    count = len(leaves(sources[0]))
    if count != len(leaves(target)):
        raise ValueError(
            f"into is a flat list of {len(leaves(target))} tensors, but the ref has {count}. They "
            "go by position, so to take only some, pass a dict or a module with strict=False."
        )
    return [Branch("list", dict(enumerate(leaves(source))), True) for source in sources]


def _keys(of: Metadata) -> list[Any]:
    children = of.children if isinstance(of, Branch) else {}
    return [(key, _keys(child)) for key, child in children.items() if leaves(child)]


def _some_keys(sources: list[Metadata]) -> str:
    keys = [key for source in sources if isinstance(source, Branch) for key in source.children]
    return f"it has {keys[:5]}"


def _keys_differ(path: str, lacking: list[Any], extra: list[Any]) -> ValueError:
    return ValueError(
        f"{path} does not match the ref: it lacks {lacking[:5]}, and has {extra[:5]} to spare. "
        "With strict=False, only the keys that both have are taken."
    )
