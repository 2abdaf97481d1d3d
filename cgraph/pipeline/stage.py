"""A ready stage, which runs the passes."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cgraph.compat.extras import need_torch_release
from cgraph.pipeline import backward, batches, losses, parts, snapshots, traced, updates
from cgraph.pipeline.roles import Role


class NoRows:
    """What goes in place of a microbatch that the batch is too small for."""


class ClippedLoss(float):
    grad_norm: float | None


class _Saved(NamedTuple):
    """From a forward pass, for its backward one."""

    inputs: list[Any]
    outputs: list[Any]
    seed: torch.Tensor | None  # the gradient to start from, if the output is the loss


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _make_optimizer(make: Callable[[Any], Any], parameters: list[Any]) -> Any:
    if not callable(make):
        raise TypeError(
            "optimizer must be a function from the parameters to an optimiser, such as "
            f"functools.partial(torch.optim.AdamW, lr=1e-4), not a {type(make).__name__}."
        )
    mine, optimizer = {*parameters}, make(parameters)
    held = [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
    if held and mine.isdisjoint(held):  # no error, as it may keep master copies
        warnings.warn(
            "The optimiser holds none of its stage's parameters. Make it from those that it is "
            "given, as the driver's are only copies.",
            stacklevel=1,
        )
    return optimizer


def _make_scheduler(make: Callable[[Any], Any], optimizer: Any) -> Any:
    scheduler = make(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
        raise TypeError(
            "scheduler must be a function from the optimiser to a scheduler whose step() takes no "
            f"arguments, but it gave {scheduler!r}."
        )
    return scheduler


class Stage:
    """One part of a model, and its optimiser. Make actors of it with `cgraph.remote(Stage)`.

    `module` is an nn.Module, a list of chunks, or a function that makes either. It takes the
    tensor, or the tuple, that the part before returned. `optimizer` is a function of its
    parameters, and `scheduler` one of that optimiser. The last stage needs a `loss` of its output
    and the targets: one of torch's, a mean over dimension 0, a "sum", or a pair (sum, weight).
    """

    def __init__(
        self,
        module: Any,
        optimizer: Callable[[Any], Any],
        loss: Callable[[Any, Any], Any] | None = None,
        *,
        device: Any = None,
        reduction: str = "mean",
        scheduler: Callable[[Any], Any] | None = None,
        autocast: Any = None,
    ) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}.')
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16 or torch.float16, not {autocast!r}.")
        self.module = parts.make(module).to(device)
        parameters = list(self.module.parameters())
        self.optimizer = _make_optimizer(optimizer, parameters) if parameters else None
        # Subclasses may have a `scheduler` of their own, which they step themselves.
        self._lr_scheduler = None
        if scheduler and self.optimizer:
            self.scheduler = self._lr_scheduler = _make_scheduler(scheduler, self.optimizer)
        self._device = torch.device(device or (parameters[0].device if parameters else "cpu"))
        self._loss_modules = [loss.to(self._device)] if isinstance(loss, torch.nn.Module) else []
        self._loss = None if loss is None else losses.Loss(loss, reduction == "sum")
        self._autocast_dtype = autocast
        self._traced: dict[Any, traced.Part] = {}  # by module
        self._assigned_role = Role()
        self._step_update = updates.Update(self.module, Role(), updates.Accumulated(), self._device)
        self._undo: snapshots.Snapshot | None = None  # while an execution is unfinished
        # A pass has the index `chunk * microbatches + microbatch`.
        self._saved: dict[int, _Saved] = {}
        self._deferred: dict[int, Callable[[], None] | None] = {}
        self._forget_batch()

    @staticmethod
    def _cgraph_argument(value: Any) -> Any:
        """`remote()` asks this of each argument."""
        if "torch.distributed.pipelining" not in sys.modules:
            return value
        if type(value) in (list, tuple):
            return type(value)(map(Stage._cgraph_argument, value))
        is_module = hasattr(type(value), "named_modules")
        has_part = is_module and any(map(traced.is_part, value.modules()))
        return traced.Packed(value) if has_part else value

    def state_dict(self) -> dict[str, Any]:
        """A copy of the module's state, on the CPU."""
        state = self.module.state_dict()
        if self._undo:  # buffers are as they were after the last whole step
            state.update(self._undo.buffers_of(self.module))
        return {
            name: item.to("cpu", copy=True) if hasattr(item, "to") else item
            for name, item in state.items()
        }

    def _forget_batch(self) -> None:
        self._inputs: list[tuple[Any, int]] | None = None  # each microbatch, and its rows
        self._targets: list[tuple[Any, int]] | None = None
        self._microbatch_outputs: list[Any] = []
        self._saved.clear()
        self._deferred.clear()

    def _roll_back(self) -> None:
        """Undoes an evaluation, or a step that failed or was skipped."""
        if self._undo:
            self._undo.restore()
            if not self._step_update.role.evaluates:
                self.module.zero_grad()
        self._undo = None
        self._forget_batch()

    def _assign_role(self, role: Role) -> None:
        self._assigned_role = role

    def begin(self, microbatches: int, inputs: Any, targets: Any, is_last: bool) -> None:
        self._roll_back()
        role, accumulated = self._assigned_role, self._step_update.accumulated
        self._step_update = updates.Update(self.module, role, accumulated, self._device)
        if is_last and (self._loss is None if targets is not None else not role.evaluates):
            raise ValueError("The last stage needs a loss function, and each step needs targets.")
        if role.splits_backward:
            need_torch_release('schedule="zero_bubble"', "2.10")
        self._module_chunks, self._microbatch_count = parts.chunks(self.module), microbatches
        self._last_chunk = len(self._module_chunks) - 1 if is_last else None
        where = role.replica, role.replicas, microbatches, self._device
        if inputs is not None:
            self._inputs = batches.split(batches.plain(inputs), *where)
        if targets is not None:
            targets = batches.plain(targets)
            targets = targets[0] if isinstance(targets, tuple) and len(targets) == 1 else targets
            self._targets = batches.split(targets, *where)
            self._step_update.estimate = losses.Estimate(
                *accumulated.estimate or losses.Estimate.of(targets)
            )
        self._undo = snapshots.Snapshot(self._device, self.module, *self._loss_modules)
        if role.evaluates:
            for module in (self.module, *self._loss_modules):
                module.eval()
        else:
            parts.clear_gradients(self.module)
            self._step_update.start_from_accumulated()

    def _pass_modes(self) -> contextlib.AbstractContextManager[Any]:
        if not (self._assigned_role.evaluates or self._autocast_dtype):
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        if self._assigned_role.evaluates:
            stack.enter_context(torch.no_grad())
        if self._autocast_dtype:
            stack.enter_context(torch.autocast(self._device.type, self._autocast_dtype))
        return stack

    def _run_chunk(self, chunk: int, value: Any, is_batch: bool) -> Any:
        module, passed_on = self._module_chunks[chunk], self._assigned_role.passed_on
        if not passed_on:
            is_mapping = is_batch and isinstance(value, dict)
            return module(**value) if is_mapping else module(*_as_tuple(value))
        if module not in self._traced:
            self._traced[module] = traced.Part(module, self._device)
        part = self._traced[module]
        if not isinstance(value, dict):
            value = part.name_inputs(_as_tuple(value), passed_on[chunk])
        return part(value, None if chunk == self._last_chunk else passed_on[chunk])

    def forward(self, index: int, begun: None, received: Any = None) -> Any:
        chunk, microbatch = divmod(index, self._microbatch_count)
        inputs = None if chunk else self._inputs
        is_last = chunk == self._last_chunk
        targets = self._targets if is_last else None
        is_empty = isinstance(received, NoRows) if inputs is None else microbatch >= len(inputs)
        if targets is not None and is_empty != (microbatch >= len(targets)):
            raise ValueError("The inputs and targets need the same number of rows.")
        if is_empty:
            return None if is_last else NoRows()
        if inputs is None:
            value, leaves = parts.receive(received, self._device)
        else:
            value, leaves = parts.receive(inputs[microbatch][0], self._device)[0], []
        seed = None
        with self._pass_modes():
            if targets is None:
                output = self._run_chunk(chunk, value, inputs is not None)
            else:
                assert self._loss and self._step_update.estimate
                with self._loss.watching(value):
                    output = self._run_chunk(chunk, value, inputs is not None)
                output, seed, figures = self._loss(
                    output, *targets[microbatch], self._step_update.estimate
                )
                losses.add(self._step_update.figures, figures)
        if not self._assigned_role.evaluates:
            self._saved[index] = _Saved(leaves, parts.differentiable(output), seed)
        elif is_last and targets is None:
            self._microbatch_outputs.append(output)
        return None if is_last else output

    def backward(self, index: int, forwarded: None, gradients: Any = None) -> Any:
        if index not in self._saved:  # it had no rows
            return None
        inputs, outputs, seed = self._saved.pop(index)
        if seed is not None:
            given = [seed]
        else:
            pairs = [p for p in zip(outputs, _as_tuple(gradients), strict=True) if p[1] is not None]
            outputs, given = [x for x, _ in pairs], [batches.move(g, x.device) for x, g in pairs]
        if outputs and self._assigned_role.splits_backward:
            self._deferred[index] = backward.start(outputs, given, inputs)
        elif outputs:
            torch.autograd.backward(outputs, given)
        # A lone tensor crosses without a pickle.
        return inputs[0].grad if len(inputs) == 1 else tuple(x.grad for x in inputs)

    def _backward_weights(self, index: int, begun: None) -> None:
        if rest := self._deferred.pop(index, None):
            rest()

    def _run_update(self, method: str, *arguments: Any) -> Any:
        return getattr(self._step_update, method)(*arguments)

    def _evaluation_results(self, *forwards: None) -> Any:
        return self._microbatch_outputs if self._targets is None else self._step_update.figures

    def finish(self, *backwards: Any) -> None:
        """Runs only if every microbatch has been through every stage and back."""

    def step(self, finished: None) -> float:
        update = self._step_update
        verdict = update.verdict or update.decide(update.figures)
        if not verdict.skips:
            self._undo = None
        if update.steps and self.optimizer:
            self.optimizer.step()
            if self._lr_scheduler:
                self._lr_scheduler.step()
        if update.role.clip_grad_norm is None:
            return verdict.loss
        loss = ClippedLoss(verdict.loss)
        loss.grad_norm = verdict.grad_norm
        return loss
