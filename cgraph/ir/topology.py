"""Which ranks of a host group are linked. A few all link to each other. More form a tree, for
small messages, and a circle, for large ones."""

from itertools import pairwise, permutations
from math import isqrt

MOST_IN_A_MESH = 8
_BRANCHES = 4


def branches(size: int) -> dict[int, list[range]]:
    """Each rank's subtrees. A subtree is a run of ranks, and the first of them is its root."""
    found, trees = {}, [range(size)]
    while trees:
        tree = trees.pop()
        cuts = [1 + (len(tree) - 1) * part // _BRANCHES for part in range(_BRANCHES + 1)]
        found[tree[0]] = [tree[start:end] for start, end in pairwise(cuts) if start < end]
        trees += found[tree[0]]
    return found


def radix(size: int) -> int:
    """Returns a base in which any distance between two ranks has two digits.

    An alltoall makes a hop for each.
    """
    return isqrt(size - 1) + 1


def pairs(size: int, for_alltoall: bool = False) -> list[tuple[int, int]]:
    """The writer and the reader of each link."""
    if size <= MOST_IN_A_MESH:
        return list(permutations(range(size), 2))
    base = radix(size)
    hops = [*range(1, base), *range(base, size, base)] if for_alltoall else [1]
    edges = [(rank, tree[0]) for rank, trees in branches(size).items() for tree in trees]
    edges += [(child, parent) for parent, child in edges]
    return sorted({*edges, *((rank, (rank + hop) % size) for rank in range(size) for hop in hops)})
