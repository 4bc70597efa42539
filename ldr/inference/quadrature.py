"""Gauss-Hermite quadrature for expectations under a normal distribution."""

from functools import cache

import torch
from torch import Tensor

FINE = 200
"""An order that integrates a sigmoid to 1e-5 under a standard deviation of up to 8."""


def normal_points(mean: Tensor, variance: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Points z and weights w for which `average(f(z), w)` is E f under N(mean, variance).

    The points lie along a new first axis, which vectorises better than a short last one.
    """
    nodes, weights = _rule(order, mean.device, mean.dtype)
    return torch.addcmul(mean, variance.sqrt(), nodes.view(-1, *[1] * mean.ndim)), weights


def average(values: Tensor, weights: Tensor) -> Tensor:
    return (weights @ values.flatten(1)).view(values.shape[1:])


def sufficient_order(variance: Tensor) -> int:
    """A cheaper order that is about as good as FINE for these variances. It synchronises."""
    needed = 6 * float(variance.max())
    return next((order for order in (16, 32, 64) if order >= needed), FINE)


@cache
def _rule(order: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Golub and Welsch's construction. Most nodes of a high order weigh nothing, and go."""
    with torch.inference_mode(False):
        jacobi = torch.diag(torch.arange(1, order, dtype=torch.float64).sqrt(), -1)
        nodes, vectors = torch.linalg.eigh(jacobi)
        weights = vectors[0].square()
        kept = weights > 1e-12
        return nodes[kept].to(device, dtype), (weights[kept] / weights[kept].sum()).to(
            device, dtype
        )
