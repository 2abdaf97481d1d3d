"""All that a stage trains: its module, and the parameters of its loss."""

from collections.abc import Iterator

from torch import Tensor, nn

LOSS_PREFIX = "loss:"  # before the names of a loss's own tensors. No module's name has a colon


class Trained:
    """A module and its loss, with the part of nn.Module's interface that an update needs."""

    def __init__(self, module: nn.Module, loss: nn.Module | None) -> None:
        self.module, self.loss = module, loss
        self.roots = [module] if loss is None else [module, loss]

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        """Returns the loss's parameters that take gradients, and that the module lacks."""
        named = self.loss.named_parameters() if self.loss is not None else ()
        own = {f"{LOSS_PREFIX}{name}": each for name, each in named if each.requires_grad}
        shared = set(self.module.parameters()) if own else ()
        return {name: each for name, each in own.items() if each not in shared}

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.module.named_parameters()
        yield from self.loss_parameters().items()

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def get_parameter(self, name: str) -> nn.Parameter:
        if name.startswith(LOSS_PREFIX):
            return self.loss_parameters()[name]
        return self.module.get_parameter(name)

    def has_half_precision_loss(self) -> bool:
        parameters = self.loss.parameters() if self.loss is not None else ()
        return any(parameter.element_size() < 4 for parameter in parameters)

    def all_buffers(self) -> list[Tensor]:
        return [buffer for root in self.roots for buffer in root.buffers()]

    def persistent_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that a state dict holds."""
        return {
            f"{index}.{prefix}.{name}": buffer
            for index, root in enumerate(self.roots)
            for prefix, module in root.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def zero_grad(self) -> None:
        for root in self.roots:
            root.zero_grad()
