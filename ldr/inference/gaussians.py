"""The heads' Gaussian posteriors, in the packed form in which they are kept and saved."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import solve_triangular

from ldr.inference.regression import Regression, matvec
from ldr.likelihoods.extras import Extras


class _Packed(NamedTuple):
    packed: Float[Tensor, "c tasks numbers"]
    """The mean, then the factor's lower triangle, row by row."""
    linearisation: Float[Tensor, "c tasks k"]
    """Under soft sharing, the whitened head at which the LDR is linearised. Otherwise empty."""


class Heads(_Packed):
    """Whitened posteriors u ~ N(mean, (factor factor')^-1). The prior is zeros and I.

    Where a task has a noise level, that is one more coordinate, the last, independent of the rest.
    """

    @classmethod
    def of(cls, mean: Tensor, factor: Tensor, linearisation: Tensor) -> "Heads":
        """From their means, and the lower Cholesky factors of their precisions."""
        places = _triangle(factor.shape[-1], factor.device).expand(*factor.shape[:-2], -1)
        return cls(torch.cat([mean, factor.flatten(-2).gather(-1, places)], dim=-1), linearisation)

    @property
    def size(self) -> int:
        """The n for which there are n + n (n + 1) / 2 numbers."""
        return (math.isqrt(9 + 8 * self.packed.shape[-1]) - 3) // 2

    @property
    def mean(self) -> Float[Tensor, "c tasks n"]:
        """In float64."""
        return self.packed[..., : self.size].double()

    @cached_property
    def factor(self) -> Float[Tensor, "c tasks n n"]:
        """In float64."""
        size, triangle = self.size, self.packed[..., self.size :].double()
        factor = triangle.new_zeros(*triangle.shape[:-1], size * size)
        places = _triangle(size, factor.device).expand_as(triangle)
        return factor.scatter_(-1, places, triangle).unflatten(-1, (size, size))

    def under(self, draws: slice | list[int]) -> "Heads":
        """The heads under these draws of the shared weights."""
        return Heads(self.packed[draws], self.linearisation[draws])

    def with_noise(self, noise: Float[Tensor, "c tasks 2"]) -> "Heads":
        """With that coordinate, given its mean and variance."""
        mean, triangle = self.packed[..., : self.size], self.packed[..., self.size :]
        parts = mean, noise[..., :1], triangle, torch.zeros_like(mean), noise[..., 1:].rsqrt()
        return Heads(torch.cat(parts, dim=-1), self.linearisation)

    def without_noise(self) -> tuple["Heads", Extras]:
        """The inverse of `with_noise`. The noise is in extras [c, tasks, 1]."""
        size, packed = self.size, self.packed
        rest = torch.cat([packed[..., : size - 1], packed[..., size:-size]], dim=-1)
        mean, factor = packed[..., size - 1 : size].double(), packed[..., -1:].double()
        return Heads(rest, self.linearisation), {"noise_mean": mean, "noise_variance": factor**-2}

    def logits(self, offset: Tensor, design: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of offset + design u, for each row."""
        half = solve_triangular(self.factor, design.mT, upper=False)
        return offset + (design @ self.mean.unsqueeze(-1)).squeeze(-1), half.square().sum(-2)

    def as_prior_of(self, problem: Regression) -> Regression:
        """The same regression in v, where u = mean + factor^-T v, so that these are N(0, I)."""
        mean, factor = self.mean.flatten(0, 1), self.factor.flatten(0, 1)
        design = solve_triangular(factor.mT, problem.design, upper=True, left=False)
        offset = problem.offset + matvec(problem.design, mean)
        return problem._replace(offset=offset, design=design)

    def updated(self, posterior: "Heads") -> "Heads":
        """From a posterior of the v of `as_prior_of` back to one of u."""
        step = solve_triangular(self.factor.mT, posterior.mean.unsqueeze(-1), upper=True)
        mean, factor = self.mean + step.squeeze(-1), self.factor @ posterior.factor
        return Heads.of(mean, factor, self.linearisation)


def _triangle(size: int, device: torch.device) -> Tensor:
    """The places of a lower triangle, row by row, in a flattened square."""
    rows, columns = torch.tril_indices(size, size, device=device)
    return columns.add_(rows, alpha=size)
