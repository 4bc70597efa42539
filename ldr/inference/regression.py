"""The problem that every head poses: a generalised linear model with a standard normal prior."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras


class Regression(NamedTuple):
    """The log joint sum_j w_j f(z_j) - |u|^2 / 2 with z = offset + design u, for many heads.

    A head theta = mu + L u on features F has the offset o = F mu and the design P = F L.
    """

    likelihood: Likelihood
    targets: Targets
    """Each is [heads, m]."""
    offset: Float[Tensor, "heads m"]
    design: Float[Tensor, "heads m n"]

    def residual(self, z: Tensor) -> Tensor:
        """r = w f'(z)."""
        return self.targets.weight * self.likelihood.residual(z, self.targets)

    def curvature(self, z: Tensor) -> Tensor:
        """W = -w f''(z)."""
        return self.targets.weight * self.likelihood.curvature(z, self.targets)

    def select(self, heads: Tensor | slice) -> "Regression":
        """The regressions of these heads alone."""
        value, weight, extras = self.targets
        targets = Targets(value[heads], weight[heads], tuple(x[heads] for x in extras))
        return Regression(self.likelihood, targets, self.offset[heads], self.design[heads])


class Logits(NamedTuple):
    """The posterior of each row's logit."""

    mean: Float[Tensor, "*heads m"]
    variance: Float[Tensor, "*heads m"]
    moved: Float[Tensor, "*heads m"]
    """Under a Laplace posterior, the evidence's derivative in the row's residual: p'q."""


class Solution(NamedTuple):
    """The posterior N(mean, H^-1) with H = I + P'WP, and the evidence E with its gradient."""

    mean: Float[Tensor, "heads n"]
    curvature: Float[Tensor, "heads m"]
    """W."""
    evidence: Float[Tensor, " heads"]
    """The log evidence, or its lower bound."""
    offset_gradient: Float[Tensor, "heads m"]
    design_gradient: Float[Tensor, "heads m n"]
    weight_gradient: Float[Tensor, "heads m"]
    """With respect to the rows' weights, through which the noise level is learned."""
    residual: Float[Tensor, " heads"]
    """The nats that the last step had to gain. Zero at convergence."""
    info: Int[Tensor, " heads"]
    """Not zero where the Cholesky factorisation failed."""
    logits: Logits | None = None
    """For `surrogate`. A solver may leave them out if the likelihood has no use for them."""
    noise: Float[Tensor, "heads 2"] | None = None
    """If each task has a noise level, the mean and variance of its whitened log precision."""


Solver = Callable[[Regression, int | None], Solution]
"""Takes so many steps from the prior or, given `None`, converges."""


def pose(
    likelihood: Likelihood,
    offset: Float[Tensor, "c heads m"],
    design: Float[Tensor, "c heads m n"],
    labels: Float[Tensor, "tasks m"],
    mask: Float[Tensor, "tasks m"],
    weights: Weights,
    given: Extras = NO_EXTRAS,
) -> tuple[Regression, Tensor]:
    """The regression of every chain and head, and the constant that each one's evidence lacks."""
    (value, weight, extras), constant = likelihood.targets(labels, mask, weights, given)
    dtype = torch.promote_types(weight.dtype, design.dtype)

    def flat(rows: Tensor) -> Tensor:
        return rows.to(dtype).expand_as(offset).flatten(0, 1)

    targets = Targets(flat(value), flat(weight), tuple(map(flat, extras)))
    problem = Regression(likelihood, targets, flat(offset), design.to(dtype).flatten(0, 1))
    return problem, constant.sum(-1)


def matvec(matrix: Float[Tensor, "b m n"], vector: Float[Tensor, "b n"]) -> Float[Tensor, "b m"]:
    """Each matrix times its vector."""
    return torch.bmm(vector.unsqueeze(1), matrix.mT).squeeze(1)


def vecmat(vector: Float[Tensor, "b m"], matrix: Float[Tensor, "b m n"]) -> Float[Tensor, "b n"]:
    """Each vector times its matrix."""
    return torch.bmm(vector.unsqueeze(1), matrix).squeeze(1)
