"""Parts that `torch.distributed.pipelining.pipeline` split.

Such a part takes values from any earlier one, in an order of its own. So values go by the names
that they had in the whole model's graph.
"""

import contextlib
import importlib
import io
import operator
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from ray import cloudpickle
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from cgraph.compat.extras import need_torch_release
from cgraph.pipeline.config import TracedWiring

_NAME, _ARGUMENTS = "cgraph_name", "cgraph_arguments"  # keys of `meta`
_IN_EVAL_MODE = {"train": False, "training": False, "dropout_p": 0.0}


def is_part(module: Any) -> bool:
    return isinstance(module, fx.GraphModule) and (
        _ARGUMENTS in module.meta or "pipelining" in type(module).__reduce__.__module__
    )


def _graphs(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, each in module.named_modules(remove_duplicate=False):
        if isinstance(getattr(each, "graph", None), fx.Graph):
            yield prefix, each


def _mark(module: Any) -> None:
    """Keeps what is needed of torch's own notes, which cannot be pickled."""
    if _ARGUMENTS not in module.meta:
        need_torch_release("A part that torch.distributed.pipelining split", "2.10")
        signature = getattr(module.graph._codegen, "pytree_info", None)
        module.meta[_ARGUMENTS] = tuple(signature.orig_args) if signature else ()
        for _, each in _graphs(module):
            for node in each.graph.nodes:
                sources = node.meta.get("from_node")
                node.meta[_NAME] = sources[0].name if sources else node.name


def _returned(module: Any) -> list[fx.Node]:
    result = module.graph.output_node().args[0]
    return list(result) if isinstance(result, tuple | list) else [result]


def _name(module: Any, node: fx.Node) -> str:
    """Returns a value's name in the whole model's graph.

    A submodule's result has the name of the operation inside that made it.
    """
    call: Any = node.args[0] if node.target is operator.getitem else node
    if call.op != "call_module":
        return str(node.meta[_NAME])
    inner = module.get_submodule(call.target)
    index: Any = 0 if call is node else node.args[1]
    return _name(inner, _returned(inner)[index])


class _EvalMode(TorchFunctionMode):
    """Switches a traced part's operations to eval mode.

    Tracing has written training mode into each operation.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [each.name for each in func._schema.arguments] if hasattr(func, "_schema") else []
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        changes = {name: value for name, value in _IN_EVAL_MODE.items() if name in named}
        if named.get("running_mean", ...) is None:  # then it always uses the batch's own
            changes = {}
        elif "use_input_stats" in named:
            changes["use_input_stats"] = False
        if not changes:
            return func(*args, **kwargs or {})
        values = named | changes
        return func(*[values.pop(name) for name in names[: len(args)]], **values)


class TracedPart:
    """Runs one part that torch split, taking and giving values by their names."""

    def __init__(self, module: Any, device: torch.device) -> None:
        _mark(module)
        self._module = module
        module.graph.set_codegen(fx.graph.CodeGen())  # so that it takes its values in order
        for _, each in _graphs(module):
            self._move(each, device)
        self._takes = [node.meta[_NAME] for node in module.graph.find_nodes(op="placeholder")]
        self._makes = [_name(module, node) for node in _returned(module) if node is not None]

    @staticmethod
    def _move(module: Any, device: torch.device) -> None:
        """Moves a traced graph to a device.

        Tracing has also written in the device, and made constants that `to` leaves behind.
        """

        def here(value: Any) -> Any:
            return device if isinstance(value, torch.device) else value

        for node in module.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), here)
        for each in module.modules():
            constants = {k: v for k, v in vars(each).items() if isinstance(v, torch.Tensor)}
            vars(each).update({name: value.to(device) for name, value in constants.items()})
        if isinstance(module, fx.GraphModule):
            module.recompile()

    def wiring(self) -> TracedWiring:
        parameters = dict(self._module.named_parameters(remove_duplicate=False))
        found = (
            (node.meta[_NAME], f"{prefix}.{node.target}".lstrip("."))
            for prefix, each in _graphs(self._module)
            for node in each.graph.find_nodes(op="get_attr")
        )
        weights = tuple(pair for pair in found if pair[1] in parameters)
        return TracedWiring(frozenset(self._takes), frozenset(self._makes), weights)

    def name_inputs(self, inputs: tuple[Any, ...], passed_on: frozenset[str]) -> dict[str, Any]:
        needed = passed_on.difference(self._makes).union(self._takes)
        names = self._module.meta[_ARGUMENTS] or list(needed)
        if len(inputs) != len(names) or (len(names) > 1 and not self._module.meta[_ARGUMENTS]):
            raise TypeError(f"Give this model its inputs as a mapping, with {sorted(needed)}.")
        return dict(zip(names, inputs, strict=True))

    def __call__(self, values: dict[str, Any], passed_on: frozenset[str] | None) -> Any:
        """Runs the part, and returns the values that later parts need.

        The last part passes nothing on, and gives its own result.
        """
        if missing := {*self._takes, *(passed_on or ())} - {*values, *self._makes}:
            raise TypeError(f"The model was traced with {sorted(missing)}, which the batch lacks.")
        with contextlib.nullcontext() if self._module.training else _EvalMode():
            result = self._module(*[values[name] for name in self._takes])
        if passed_on is None:
            return result
        made = zip(self._makes, result if isinstance(result, tuple) else (result,), strict=False)
        return {name: value for name, value in (values | dict(made)).items() if name in passed_on}


@dataclass(frozen=True)
class _OperatorUse:
    """Stands for an fx node, by its name, in the pickled arguments of another."""

    name: str


def _registering_module(operation: Any) -> str | None:
    """The module whose import registers an operator, if a library has added it to torch."""
    namespace, name, *_ = str(operation).split(".")
    if definition := torch._library.custom_ops.OPDEFS.get(f"{namespace}::{name}"):
        module: str = definition._init_fn.__module__
        return module
    return namespace if namespace in sys.modules else None


def _operation(name: str, module: str | None = None) -> Any:
    if module:
        importlib.import_module(module)
    return operator.attrgetter(name)(torch.ops)


def _graph(nodes: list[tuple[Any, ...]]) -> fx.Graph:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}

    def find(value: Any) -> Any:
        return made[value.name] if isinstance(value, _OperatorUse) else value

    for name, kind, target, arguments, original in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, find)
        made[name] = graph.create_node(kind, target, args, kwargs, name)
        made[name].meta[_NAME] = original
    return graph


def _graph_module(state: dict[str, Any]) -> fx.GraphModule:
    module = fx.GraphModule(nn.Module(), fx.Graph())
    vars(module).update(state)
    module.graph = state["_graph"]
    return module


class _PartPickler(cloudpickle.CloudPickler):
    """Pickles the fx graphs and operators of a part that torch split."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _operation, (f"{value.namespace}.{value.name()}",)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operation, (str(value), _registering_module(value))
        if isinstance(value, fx.GraphModule):
            notes = {_ARGUMENTS: value.meta[_ARGUMENTS]} if _ARGUMENTS in value.meta else {}
            return _graph_module, (vars(value) | {"meta": notes, "shape_env": None},)
        if isinstance(value, fx.Graph):
            return _graph, ([self._node(node) for node in value.nodes],)
        return super().reducer_override(value)

    @staticmethod
    def _node(node: fx.Node) -> tuple[Any, ...]:
        def by_name(used: fx.Node) -> Any:
            return _OperatorUse(used.name)

        arguments = fx.node.map_arg((node.args, node.kwargs), by_name)
        return node.name, node.op, node.target, arguments, node.meta.get(_NAME)


class Packed:
    """Wraps a module that torch split, and is unpickled as that module.

    torch itself cannot pickle its parts.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        for each in filter(is_part, self._module.modules()):
            _mark(each)
        file = io.BytesIO()
        _PartPickler(file).dump(self._module)
        return pickle.loads, (file.getvalue(),)
