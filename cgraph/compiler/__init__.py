"""Pure passes from a DAG to a plan: graph, placement, schedule and lowering, overlap, verify."""

from collections.abc import Sequence

from cgraph.compiler.graph import Graph
from cgraph.compiler.overlap import overlap
from cgraph.compiler.placement import Place, Preferences, place
from cgraph.compiler.schedule import schedule
from cgraph.compiler.verify import verify
from cgraph.ir.plan import Plan


def make_plan(
    graph: Graph, driver: Place, actors: Sequence[Place], depth: int, preferences: Preferences
) -> Plan:
    plan = schedule(graph, place(graph, driver, actors, preferences), depth)
    if preferences.overlap:
        plan = overlap(plan)
    verify(plan)
    return plan
