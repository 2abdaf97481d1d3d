"""A ready stage. It imports torch only when one is made."""

from collections.abc import Callable
from typing import Any


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _needs_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _differentiable(value: Any) -> list[Any]:
    """The tensors that take gradients. One that appears twice is one tensor on both stages."""
    from torch import Size, Tensor
    from torch.utils._pytree import tree_leaves

    leaves = tree_leaves(value)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | Size | int | float | str | None):
            raise TypeError(
                f"A stage returned a {type(leaf).__name__}, which gradients cannot pass through. "
                "Return tensors, in tuples, lists or dicts."
            )
    return list({id(leaf): leaf for leaf in leaves if _needs_grad(leaf)}.values())


class Stage:
    """One part of a model, and its optimiser. Make actors of it with `cgraph.remote(Stage)`.

    `module` is an nn.Module, or a function that makes one. It takes the tensor, or the tuple, that
    the stage before returned. `optimizer` is a function of its parameters. The last stage needs a
    `loss` of its output and the targets, which is a mean over dimension 0, or else a "sum".
    """

    def __init__(
        self,
        module: Any,
        optimizer: Callable[[Any], Any],
        loss: Callable[[Any, Any], Any] | None = None,
        *,
        device: Any = None,
        reduction: str = "mean",
    ) -> None:
        import torch

        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}.')
        self.module = (module if isinstance(module, torch.nn.Module) else module()).to(device)
        parameters = list(self.module.parameters())
        self.optimizer = optimizer(parameters) if parameters else None
        self._loss, self._reduction = loss, reduction
        self._device = torch.device(device or (parameters[0].device if parameters else "cpu"))
        self._generators: list[tuple[Any, dict[str, Any]]] = [(torch, {})]
        if hasattr(module := getattr(torch, self._device.type, None), "get_rng_state"):
            self._generators.append((module, {"device": self._device}))
        self._saved: dict[int, tuple[list[Any], list[Any]]] = {}  # inputs, outputs of a microbatch
        self._undo: tuple[list[Any], list[Any]] | None = None  # while a step is unfinished
        self._inputs: list[tuple[Any, ...]] = []
        self._targets: list[tuple[Any, ...]] = []
        self._total: Any = 0.0

    def state_dict(self) -> dict[str, Any]:
        """A copy of the module's state, on the CPU."""
        state = self.module.state_dict()
        if self._undo:  # buffers are as they were after the last whole step
            before = zip(self.module.named_buffers(), self._undo[0], strict=True)
            state.update({name: copy for (name, _), copy in before if name in state})
        return {name: item.to("cpu", copy=True) for name, item in state.items()}

    def _here(self, value: Any) -> Any:
        return value.to(self._device) if hasattr(value, "to") else value

    def _split(self, batch: Any, count: int) -> list[tuple[Any, ...]]:
        if batch is None:
            return []
        parts = _as_tuple(batch)
        if not all(hasattr(part, "tensor_split") for part in parts):
            raise TypeError(
                f"A batch is a tensor or a tuple of tensors, not {type(batch).__name__}."
            )
        if len(sizes := {len(part) for part in parts}) > 1 or min(sizes) < count:
            raise ValueError(
                f"A batch needs {count} rows or more, and the same number in each tensor: {sizes}."
            )
        return list(zip(*(self._here(part).tensor_split(count) for part in parts), strict=True))

    def _roll_back(self) -> None:
        """A failed step must leave no trace in buffers, such as BatchNorm's, or in dropout."""
        if self._undo:
            for buffer, before in zip(self.module.buffers(), self._undo[0], strict=True):
                buffer.detach().copy_(before)
            for (module, which), state in zip(self._generators, self._undo[1], strict=True):
                module.set_rng_state(state, **which)
        self._undo = None
        self._saved.clear()

    def begin(self, microbatches: int, inputs: Any, targets: Any, is_last: bool) -> None:
        self._roll_back()
        if is_last and (self._loss is None or targets is None):
            raise ValueError("The last stage needs a loss function, and each step needs targets.")
        self._inputs = self._split(inputs, microbatches)
        self._targets = self._split(targets, microbatches)
        buffers = [buffer.detach().clone() for buffer in self.module.buffers()]
        self._undo = buffers, [module.get_rng_state(**which) for module, which in self._generators]
        self.module.zero_grad()
        self._total = 0.0

    def forward(self, index: int, begun: None, received: Any = None) -> Any:
        from torch.utils._pytree import tree_map

        inputs = self._inputs[index] if self._inputs else _as_tuple(received)
        # Cloning lets the module's first operation work in place.
        output = self.module(
            *tree_map(lambda x: self._here(x.clone() if _needs_grad(x) else x), inputs)
        )
        if self._loss and self._targets:
            targets = self._targets[index]
            output = self._loss(output, targets if len(targets) > 1 else targets[0])
            if self._reduction == "mean":
                output = output * (len(targets[0]) / sum(len(each[0]) for each in self._targets))
            self._total = self._total + output.detach()
        self._saved[index] = _differentiable(inputs), _differentiable(output)
        return None if self._targets else output

    def backward(self, index: int, forwarded: None, gradients: Any = None) -> Any:
        import torch

        inputs, outputs = self._saved.pop(index)
        if self._targets:
            torch.autograd.backward(outputs)
        else:
            pairs = zip(outputs, _as_tuple(gradients), strict=True)
            if given := [(x, self._here(g)) for x, g in pairs if g is not None]:
                torch.autograd.backward([x for x, _ in given], [g for _, g in given])
        if self._inputs:
            return None
        # A lone tensor crosses without a pickle.
        return inputs[0].grad if len(inputs) == 1 else tuple(x.grad for x in inputs)

    def finish(self, *backwards: Any) -> None:
        """Runs only if every microbatch has been through every stage and back."""

    def step(self, finished: None) -> float:
        if self.optimizer:
            self.optimizer.step()
        self._undo, self._inputs, self._targets = None, [], []
        return float(self._total)
