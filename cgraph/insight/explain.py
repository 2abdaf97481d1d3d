"""Says what each actor does, how each value crosses and why, and what could be faster."""

from collections.abc import Collection, Iterator

from cgraph.compiler.placement import Place, on_different_gpus, on_one_gpu
from cgraph.insight.edges import Edge, edges, group_transport, producers
from cgraph.ir.plan import DRIVER, Plan


def _reason(edge: Edge, hint: str | None) -> str:
    if edge.transport == "ipc":
        return "the actors share a GPU"
    if edge.receive:
        return "the actors have different GPUs" if hint == "auto" else "the hint asks for it"
    return "both are on one node" if edge.transport == "shm" else "they are on different nodes"


def _advice(
    edge: Edge, places: list[Place], hint: str | None, unshared: Collection[int]
) -> Iterator[str]:
    if edge.transport == "ipc":
        return
    if receive := edge.receive:
        if not receive.static_shape:
            yield "if its shapes never change, _static_shape=True saves sending them"
        if not receive.direct_return:
            yield "if it is one tensor, _direct_return=True saves pickling it"
    elif DRIVER not in (edge.writer, edge.reader) and on_different_gpus(places):
        fix = "add with_tensor_transport()" if hint is None else 'use transport="auto"'
        yield f"GPU tensors in it go through host memory; {fix} to use NCCL"
    elif DRIVER not in (edge.writer, edge.reader) and on_one_gpu(*places) and hint != "auto":
        yield 'GPU tensors in it go through host memory; with_tensor_transport("auto") uses IPC'
    elif edge.transport == "tcp":
        yield "on one node it would use shared memory"
    if edge.link in unshared:
        yield "it fell back to TCP, as the processes are in different network namespaces"


def explain(
    plan: Plan, places: tuple[Place, ...], hints: dict[int, str], unshared: Collection[int]
) -> str:
    """Describes a plan's programs, edges and slow paths as text.

    `places` is by process. `unshared` has the links that should be rings, but are not.
    """
    lines, made_by = [*map(str, plan.actors), "", "Edges:"], producers(plan)
    for edge in edges(plan):
        source = f".{made_by[edge.value].method}" if edge.value in made_by else ""
        route = f"{plan.program(edge.writer).name}{source} -> {plan.program(edge.reader).name}"
        hint, both = hints.get(edge.value), [places[edge.writer], places[edge.reader]]
        lines.append(f"  v{edge.value}, {route}: {edge.transport}, because {_reason(edge, hint)}")
        if edge.relay is not None:
            lines.append(f"    it crosses once, and {plan.program(edge.relay).name} passes it on")
        lines += [f"    slow path: {advice}" for advice in _advice(edge, both, hint, unshared)]
    for host_group in plan.host_groups:
        how = "host links"
        if host_group.group is not None:
            on_gpus = group_transport(plan, host_group.group)
            how = f"{on_gpus} for GPU tensors, and host links for the rest"
        lines.append(f"  collectives of {plan.names(host_group.members)}: {how}")
        if host_group.group is None and all(places[member].gpus for member in host_group.members):
            problems = filter(None, (places[member].nccl_problem for member in host_group.members))
            why = next(
                problems, "NCCL needs a different GPU for each rank, and no other transport named"
            )
            lines.append(f"    slow path: GPU tensors go through host memory. {why}")
    return "\n".join(lines)
