"""Which ranks of a host group are linked. A few all link to each other, and more form a tree."""

from itertools import pairwise, permutations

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


def pairs(size: int) -> list[tuple[int, int]]:
    """The writer and the reader of each link."""
    if size <= MOST_IN_A_MESH:
        return [*permutations(range(size), 2)]
    edges = [(rank, tree[0]) for rank, trees in branches(size).items() for tree in trees]
    return [*edges, *((child, parent) for parent, child in edges)]
