"""The problem that every head poses: a generalised linear model with a standard normal prior."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.model.likelihoods import Likelihood


class Regression(NamedTuple):
    """The log joint sum_j f(z_j) - |u|^2 / 2 with z = offset + design u, for many heads at once.

    A head theta = mu + L u on features F has the offset o = F mu and the design P = F L.
    """

    likelihood: Likelihood
    offset: Float[Tensor, "heads m"]
    design: Float[Tensor, "heads m n"]


class Solution(NamedTuple):
    """The posterior N(mean, H^-1) with H = I + P'WP, and the evidence E with its gradient."""

    mean: Float[Tensor, "heads n"]
    curvature: Float[Tensor, "heads m"]
    """W."""
    evidence: Float[Tensor, " heads"]
    """The log evidence, or its lower bound."""
    offset_gradient: Float[Tensor, "heads m"]
    design_gradient: Float[Tensor, "heads m n"]
    residual: Float[Tensor, " heads"]
    """The nats that the last step had to gain. Zero at convergence."""
    info: Int[Tensor, " heads"]
    """Not zero where the Cholesky factorisation failed."""


def standard_form(
    likelihood: Likelihood,
    offset: Float[Tensor, "c tasks m"],
    design: Float[Tensor, "c tasks m n"],
    labels: Float[Tensor, "tasks m"],
    mask: Float[Tensor, "tasks m"],
    noise: Float[Tensor, " c"] | None = None,
) -> tuple[Regression, Tensor]:
    """Fold the labels, noise and padding into a regression; and what that adds to each evidence."""
    noise = None if noise is None else noise.view(-1, 1, 1)
    gain, shift, constant = likelihood.standardise(labels, mask, noise)
    offset = offset * gain if shift is None else offset * gain + shift
    design = design * gain.unsqueeze(-1)
    return Regression(likelihood, offset.flatten(0, 1), design.flatten(0, 1)), constant.sum(-1)


def matvec(matrix: Float[Tensor, "b m n"], vector: Float[Tensor, "b n"]) -> Float[Tensor, "b m"]:
    return torch.bmm(vector.unsqueeze(1), matrix.mT).squeeze(1)


def vecmat(vector: Float[Tensor, "b m"], matrix: Float[Tensor, "b m n"]) -> Float[Tensor, "b n"]:
    return torch.bmm(vector.unsqueeze(1), matrix).squeeze(1)
