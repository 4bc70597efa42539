"""The position as named parameters, for a point estimate."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ldr.nn.blocks import Blocks


class Coordinates(nn.Module):
    """A tensor for each block of the prior, in prior standard deviations from its centre.

    `ldr.weight1` is named `ldr_weight1`. What no optimiser should move is a buffer.
    """

    def __init__(self, prior: Blocks, position: Float[Tensor, "c p"]) -> None:
        super().__init__()
        self.names = [name.replace(".", "_") for name in prior.blocks]
        parts = prior.split(position).values()
        for name, block, part in zip(self.names, prior.blocks.values(), parts, strict=True):
            part = part.clone(memory_format=torch.contiguous_format)
            if block.optimisable and part.numel():
                self.register_parameter(name, nn.Parameter(part))
            else:
                self.register_buffer(name, part)

    def forward(self) -> Float[Tensor, "c p"]:
        """The position."""
        return joined(getattr(self, name) for name in self.names)


def joined(blocks: Iterable[Tensor]) -> Float[Tensor, "c p"]:
    """As a position."""
    return torch.cat([block.reshape(len(block), -1) for block in blocks], 1)


class FlatView:
    """`Coordinates` that stay on one device, as a position. A small step is bound by its calls."""

    def __init__(self, coordinates: Coordinates) -> None:
        self._blocks = [getattr(coordinates, name) for name in coordinates.names]
        self._views = [block.detach().view(len(block), -1) for block in self._blocks]
        self._sizes = [view.shape[1] for view in self._views]
        self._zeros = [torch.zeros_like(view) for view in self._views]
        self.parameters = {i: x for i, x in enumerate(self._blocks) if isinstance(x, nn.Parameter)}
        """By their places among the blocks."""

    def read(self) -> Float[Tensor, "c p"]:
        """The position, outside autograd."""
        for place, parameter in self.parameters.items():
            if parameter.data_ptr() != self._views[place].data_ptr():  # `data` has been assigned
                parameter.data = parameter.data.contiguous()
                self._views[place] = parameter.detach().view_as(self._zeros[place])
        return torch.cat(self._views, 1)

    def write(self, position: Float[Tensor, "c p"]) -> None:
        """The inverse of `read`."""
        torch.split_with_sizes_copy(position, self._sizes, 1, out=self._views)

    def gradient(self) -> Float[Tensor, "c p"]:
        """From the parameters' `grad`."""
        parts = self._zeros.copy()
        for place, parameter in self.parameters.items():
            if (gradient := parameter.grad) is not None:
                parts[place] = gradient.reshape_as(parts[place])
        return torch.cat(parts, 1)

    def unless_frozen(self, gradient: Float[Tensor, "c p"]) -> Float[Tensor, "c p"]:
        """With zeros for any parameter that requires no gradient, as autograd would leave it."""
        for place, parameter in self.parameters.items():
            if not parameter.requires_grad:
                gradient.split_with_sizes(self._sizes, 1)[place].zero_()
        return gradient

    def attach(self, loss: Tensor, gradient: Float[Tensor, "c p"]) -> Tensor:
        """The loss, for which autograd will give the parameters this gradient."""
        return _KnownGradient.apply((self, loss, gradient), *self.parameters.values())

    def by_parameter(self, gradient: Float[Tensor, "c p"]) -> list[Tensor]:
        """Each one's part, in its shape."""
        parts = gradient.split_with_sizes(self._sizes, 1)
        return [parts[place].view_as(parameter) for place, parameter in self.parameters.items()]


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: tuple[FlatView, Tensor, Tensor], *parameters: Tensor) -> Tensor:
        ctx.view, loss, ctx.gradient = known
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.view.by_parameter(ctx.gradient * upstream)
