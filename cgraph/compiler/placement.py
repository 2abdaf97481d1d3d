"""Picks a transport for each edge, from where its parties run."""

from collections.abc import Sequence
from dataclasses import dataclass

from cgraph.compiler.graph import Graph


@dataclass(frozen=True)
class Place:
    node: str  # Ray's node id


@dataclass(frozen=True)
class Placement:
    places: tuple[Place, ...]  # by party: the driver's comes last, where DRIVER indexes

    def transport(self, writer: int, reader: int) -> str:
        return "shm"


def place(graph: Graph, driver: Place, actors: Sequence[Place]) -> Placement:
    for name, where in zip(graph.names, actors, strict=True):
        if where.node != driver.node:
            raise ValueError(
                f"{name} runs on node {where.node}, and the driver on {driver.node}. A graph "
                "cannot span nodes yet: schedule its actors on the driver's node."
            )
    return Placement((*actors, driver))
