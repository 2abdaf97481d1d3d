"""A topological order that follows changes to its graph, by the method of Pearce and Kelly.

A search for a cycle then covers only what lies between two nodes, and not the whole graph.
"""

from collections.abc import Callable, Hashable, Iterable

import networkx as nx


class Ranking:
    """Keeps a graph's nodes in topological order while its edges change."""

    def __init__(self, graph: nx.DiGraph) -> None:
        self._graph = graph
        self._rank = {node: rank for rank, node in enumerate(nx.topological_sort(graph))}

    def _reach(
        self, start: Hashable, neighbours: Callable[[Hashable], Iterable[Hashable]], within: range
    ) -> list[Hashable]:
        found, unvisited = {start}, [start]
        while unvisited:
            new = {n for n in neighbours(unvisited.pop()) if self._rank[n] in within} - found
            found |= new
            unvisited += new
        return sorted(found, key=self._rank.__getitem__)

    def put_before(self, first: Hashable, second: Hashable) -> bool:
        """Restores the order after a new edge that goes against it.

        Returns False if the edge closes a cycle.
        """
        between = range(self._rank[second], self._rank[first] + 1)
        later = self._reach(second, self._graph.successors, between)
        if later[-1] == first:
            return False
        moved = self._reach(first, self._graph.predecessors, between) + later
        self._rank.update(zip(moved, sorted(self._rank[node] for node in moved), strict=True))
        return True
