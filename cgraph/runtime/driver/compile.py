"""The steps of `compile`: number the graph, and have a keeper attach, plan and load."""

from typing import Any

from cgraph.compat import handles
from cgraph.compiler import graph as graphs
from cgraph.ir.dag import Dag
from cgraph.runtime.driver import attach
from cgraph.runtime.driver.graph import CompiledGraph
from cgraph.runtime.driver.keeper import Keeper
from cgraph.runtime.driver.options import Options


def compile_dag(dag: Dag, options: Options) -> CompiledGraph[Any]:
    keeper = Keeper(graphs.build(dag, handles.class_name), options)
    attach.check_actors(keeper.graph)
    return keeper.load(CompiledGraph)
