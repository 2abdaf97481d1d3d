"""Pure passes from nodes to a plan: graph, placement, schedule, verify."""

from collections.abc import Sequence

from cgraph.compiler.graph import Graph
from cgraph.compiler.placement import Place, place
from cgraph.compiler.schedule import schedule
from cgraph.compiler.verify import verify
from cgraph.plan import Plan


def make_plan(graph: Graph, driver: Place, actors: Sequence[Place], depth: int) -> Plan:
    plan = schedule(graph, place(graph, driver, actors), depth)
    verify(plan)
    return plan
