"""Gauss-Hermite quadrature for expectations under a normal distribution."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

FINE = 200
"""An order that integrates a sigmoid to 1e-5 under a standard deviation of up to 8."""
LARGEST_VARIANCES = {16: 16 / 6, 32: 32 / 6, 64: 64 / 6, FINE: math.inf}
"""For each order, the largest variance at which it is about as good as FINE."""


def normal_points(mean: Tensor, variance: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Points z and weights w for which `average(f(z), w)` is E f under N(mean, variance).

    The points lie along a new first axis, which vectorises better than a short last one.
    """
    nodes, weights = _tensors(order, mean.device, mean.dtype)
    return torch.addcmul(mean, variance.sqrt(), nodes.view(-1, *[1] * mean.ndim)), weights


def average(values: Tensor, weights: Tensor) -> Tensor:
    return (weights @ values.flatten(1)).view(values.shape[1:])


def sufficient_order(variance: Tensor) -> int:
    """The cheapest order that serves these variances. It synchronises."""
    largest = float(variance.max())
    return next((order for order, most in LARGEST_VARIANCES.items() if largest <= most), FINE)


def rule(order: int, lightest: float = 1e-12) -> np.ndarray:
    """Rows of a node and its weight. Most nodes of a high order weigh nothing, and go."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    kept = weights > lightest * weights.sum()
    return np.column_stack([nodes[kept], weights[kept] / weights[kept].sum()])


@cache
def _tensors(order: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        nodes, weights = torch.tensor(rule(order).T.copy(), device=device, dtype=dtype)
        return nodes, weights
