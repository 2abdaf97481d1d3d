"""The steps of `compile`: number the graph, attach to its actors, plan, and load."""

import traceback

import ray

from cgraph import compiler
from cgraph.compat import handles
from cgraph.compiler import graph as graphs
from cgraph.compiler.placement import Place
from cgraph.ir.dag import Dag
from cgraph.runtime.driver import attach, diagnosis, load
from cgraph.runtime.driver.graph import CompiledGraph
from cgraph.runtime.driver.options import Options
from cgraph.runtime.driver.supervisor import Supervisor


def compile_dag(dag: Dag, options: Options) -> CompiledGraph:
    graph = graphs.build(dag, handles.class_name)
    constants = load.encode_constants(graph)
    attach.check_actors(graph)
    deployment = Supervisor.get().new_deployment(graph.names)
    try:
        Supervisor.get().enlist(deployment, graph.actors)
        welcomes = attach.attach(deployment, graph, constants, options)
        places, here = [w.place for w in welcomes], Place(ray.get_runtime_context().get_node_id())
        deployment.places = (*places, here)
        deployment.plan = compiler.make_plan(
            graph, here, places, options.depth, options.preferences
        )
        feeds = load.load(deployment, welcomes, constants, options)
        # In no variable of this frame, where a kept traceback would keep it running.
        return CompiledGraph(graph, options, deployment, feeds)
    except BaseException as error:
        try:
            explained = diagnosis.explain(deployment, error)
        finally:
            deployment.abandon()
        if isinstance(error, KeyboardInterrupt):
            # A prompt keeps the last traceback, whose frames may hold half-open connections.
            traceback.clear_frames(error.__traceback__)
        deployment.await_closed()
        if explained is error:
            raise
        raise explained from error
