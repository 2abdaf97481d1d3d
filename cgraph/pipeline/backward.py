"""A backward pass in two halves, of which only the first holds up another stage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

# These refuse to give only some of their gradients, or to run with the graph retained.
_WHOLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


def _reachable(starts: Iterable[Any], edges: dict[Any, list[Any]], stop: Any = ()) -> set[Any]:
    """Returns the nodes that `edges` lead to from `starts`.

    It includes the nodes of `stop` that it meets, and goes no further from those.
    """
    found, stack = set(), list(starts)
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            if node not in stop:
                stack += edges[node]
    return found


def _users(roots: Iterable[Any]) -> dict[Any, list[Any]]:
    """Each node of the autograd graph, and those that send it gradients."""
    users: dict[Any, list[Any]] = {root: [] for root in roots}
    stack = list(users)
    while stack:
        user = stack.pop()
        for node, _ in user.next_functions:
            if node in users:
                users[node].append(user)
            elif node is not None:
                users[node] = [user]
                stack.append(node)
    return users


def nodes_behind(outputs: Sequence[Tensor]) -> list[Any]:
    """Every node of the autograd graph that these outputs came from."""
    nodes: list[Any] = list({output.grad_fn for output in outputs if output.grad_fn})
    seen = {None, *nodes}
    for node in nodes:  # which grows meanwhile
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


def runs_only_whole(node: Any) -> bool:
    return type(node).__name__ in _WHOLE


def _plan(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Any], dict[Any, Any]]:
    """The leaves to do now, and those to defer, by the node where they leave the inputs' path.

    A weight waits only if one built-in operation on that path is its only way in, as then running
    that operation again gives all of its gradient and nothing twice. Vectors are not worth it.
    """
    roots = {get_gradient_edge(output).node for output in outputs}
    users = _users(roots)
    if any(map(runs_only_whole, users)):
        return [], {}
    path = _reachable(users.keys() & {get_gradient_edge(x).node for x in inputs}, users)
    now, later = [], defaultdict(list)
    for node in users:
        leaf = getattr(node, "variable", None)
        if leaf is None or node.next_functions:
            continue
        if leaf.ndim > 1 and node not in path:
            above = _reachable([node], users, path)
            forks = above & path
            if len(forks) == 1 and roots.isdisjoint(above - forks):
                [fork] = forks
                if not isinstance(fork, BackwardCFunction):
                    later[fork].append(leaf)
                    continue
        now.append(leaf)
    return now, later


def _replay(kept: list[Any], gradients: Any) -> Any:
    """Keeps a node's gradients on its first run, as a pre-hook.

    The second run gets what the first did, so that tensors' hooks have effect only once.
    """
    if not kept:
        kept.append(gradients)
    return kept[0]


def _finish(forks: list[tuple[Any, list[Any], list[Tensor]]]) -> None:
    for node, kept, weights in forks:
        gradients = kept[0] if kept else ()
        if given := {GradientEdge(node, i): g for i, g in enumerate(gradients) if g is not None}:
            torch.autograd.backward(list(given), list(given.values()), inputs=weights)


def start(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None, inputs: Sequence[Tensor]
) -> Callable[[], None] | None:
    """Gives the inputs their gradients. What it returns, if anything, gives the weights theirs."""
    now, later = _plan(outputs, inputs) if inputs else ([], {})
    if not later:
        torch.autograd.backward(outputs, gradients)
        return None
    forks: list[Any] = [(node, [], weights) for node, weights in later.items()]
    for node, kept, _ in forks:
        node.register_prehook(partial(_replay, kept))
    torch.autograd.backward(outputs, gradients, retain_graph=True, inputs=now)
    return partial(_finish, forks)
