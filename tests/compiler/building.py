"""Builds plans with names for actors, so that no Ray is needed."""

from cgraph import MultiOutputNode, compiler, nodes
from cgraph.compiler import graph
from cgraph.compiler.placement import Place, Preferences


def call(actor, method, *args, returns=1, **kwargs):
    results = nodes.bind(actor, method, args, kwargs, returns, f"site-of-{method}")
    return results if returns > 1 else results[0]


def plan_of(output, depth=2, places=None, **options):
    root = MultiOutputNode(output) if isinstance(output, list) else output
    built = graph.build(nodes.as_dag(root), str)
    where = [(places or {}).get(actor, Place("here")) for actor in built.actors]
    return compiler.make_plan(built, Place("here"), where, depth, Preferences(**options))
