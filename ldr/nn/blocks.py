"""Priors written as maps from standard normal coordinates.

Everything that tasks share is one flat `position` whose prior is N(0, I). An optimiser or a
sampler therefore sees a single tensor with a known scale, and a variance can shrink toward
zero without the funnel that weights and their scale would form.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ldr.likelihoods.base import Weights


class Block(NamedTuple):
    """A part of the position, which stands for the values centre + spread * coordinates."""

    shape: tuple[int, ...]
    spread: Tensor | float
    centre: Tensor | float = 0.0
    optimisable: bool = True
    """False for the scale of a whole group, which only a sampler may move. An optimiser would
    inflate it to escape the prior, or would switch the features off before any were learned."""
    initial_spread: float = 0.0
    """Of the coordinates where training starts."""


class Blocks(nn.Module):
    """Named blocks, laid end to end. It has no parameters; as a module, its tables follow `.to`."""

    spread: Float[Tensor, " p"]
    centre: Float[Tensor, " p"]

    def __init__(self, blocks: dict[str, Block]) -> None:
        super().__init__()
        self.blocks = blocks
        self._sizes = [math.prod(block.shape) for block in blocks.values()]
        self.size = sum(self._sizes)
        self.starts = dict(zip(blocks, accumulate(self._sizes, initial=0), strict=False))
        register(self, spread=self.table(lambda _, block: block.spread))
        register(self, centre=self.table(lambda _, block: block.centre))

    def table(self, entry: Callable[[str, Block], Tensor | float]) -> Float[Tensor, " p"]:
        """A number for each coordinate, from its block's name and the block."""
        parts = (torch.ones(block.shape) * entry(key, block) for key, block in self.blocks.items())
        return torch.cat([part.ravel() for part in parts])

    def values(self, position: Float[Tensor, "c p"]) -> Weights:
        """The named blocks in their own units."""
        return self.split(torch.addcmul(self.centre, self.spread, position))

    def split(self, flat: Float[Tensor, "c p"]) -> Weights:
        """A view of each block, in its shape."""
        parts = zip(self.blocks.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {name: part.view(len(flat), *block.shape) for (name, block), part in parts}


def register(module: nn.Module, **tables: Tensor) -> None:
    """As buffers that follow the module's device and dtype, and stay out of its `state_dict`."""
    for name, table in tables.items():
        module.register_buffer(name, table, persistent=False)


def inverse_gamma_scale(z: Tensor) -> Tensor:
    """s with s^2 ~ inverse gamma(1, log 2), of median one, as -log Phi(z) is exponential."""
    return torch.rsqrt(torch.special.log_ndtr(z) / -math.log(2))
