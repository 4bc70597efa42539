"""Expectations under a normal distribution: Gauss-Hermite rules, and points of equal weight."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.special import ndtri, roots_hermitenorm
from torch import Tensor

FINE = 200
"""An order that integrates a sigmoid to 1e-5 under a standard deviation of up to 8."""
LARGEST_VARIANCES = {16: 16 / 6, 32: 32 / 6, 64: 64 / 6, FINE: math.inf}
"""For each order, the largest variance at which it is about as good as FINE."""

_ADAPTIVE_ORDER, _MOST_NEWTON_STEPS = 32, 100

Formula = Callable[[Tensor], Tensor]


def normal_points(mean: Tensor, variance: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Points z and weights w for which `average(f(z), w)` is E f under N(mean, variance).

    The points lie along a new first axis, which vectorises better than a short last one.
    """
    nodes, weights = _tensors(order, mean.device, mean.dtype)
    return torch.addcmul(mean, variance.sqrt(), nodes.view(-1, *[1] * mean.ndim)), weights


def average(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over the first axis."""
    return (weights @ values.flatten(1)).view(values.shape[1:])


def log_average(log_values: Tensor, weights: Tensor) -> Tensor:
    """`average` in log space, where nothing underflows."""
    return torch.logsumexp(log_values + weights.log().view(-1, *[1] * (log_values.ndim - 1)), 0)


def log_integral(
    mean: Tensor, variance: Tensor, start: Tensor, f: Formula, slope: Formula, curvature: Formula
) -> Tensor:
    """log E exp f(z) under N(mean, variance) for a concave f, given f' and -f''.

    The rule is centred on the integrand's mode, so exp f may be far narrower than the normal.
    The search for that begins at `start`.
    """
    std = variance.sqrt()
    mode = ((start - mean) / std.clamp(min=1e-30)).clamp(-10, 10)  # in standard deviations
    for _ in range(_MOST_NEWTON_STEPS):
        z = mean + std * mode
        precision = 1 + variance * curvature(z)
        step = (std * slope(z) - mode) / precision
        mode = mode + step / (std * step).abs().clamp(min=1)  # z moves by at most one
        if not (step.square() * precision > 1e-10).any():
            break
    u, weights = normal_points(mode, 1 / precision, _ADAPTIVE_ORDER)
    log_ratio = (precision * (u - mode).square() - u.square() - precision.log()) / 2
    return log_average(f(mean + std * u) + log_ratio, weights)


def strata(draws: int, total: int) -> np.ndarray:
    """[repeats, draws]: about `total` evenly spaced levels, dealt out to the draws.

    An average over the draws then integrates one more variable, at a cost that does not grow with
    them. Each draw's levels span the whole range.
    """
    repeats = 2 * math.ceil(total / (2 * draws))
    levels = ((np.arange(repeats * draws) + 0.5) / (repeats * draws)).reshape(repeats, draws)
    levels[1::2] = levels[1::2, ::-1]
    return levels


def normal_strata(draws: int, total: int) -> np.ndarray:
    """The `strata` of a standard normal, stretched to make up the variance that they miss."""
    points = ndtri(strata(draws, total))
    return points / points.std()


@cache
def normal_cloud(count: int, dimensions: int) -> np.ndarray:
    """[count, dimensions]: quasi-random points of equal weight under N(0, I), in opposite pairs.

    They have exactly that covariance if the pairs are at least as many as the dimensions.
    """
    engine = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0)
    points = ndtri(engine.draw(count // 2, dtype=torch.float64).numpy().clip(1e-6, 1 - 1e-6))
    left, _, right = np.linalg.svd(points, full_matrices=False)
    points = left @ right
    points /= np.sqrt(np.square(points).mean(0))
    return np.r_[points, -points]


def sufficient_order(variance: Tensor) -> int:
    """The cheapest order that serves these variances. It synchronises."""
    largest = float(variance.max())
    return next((order for order, most in LARGEST_VARIANCES.items() if largest <= most), FINE)


def rule(order: int, lightest: float = 1e-12) -> np.ndarray:
    """Rows of a node and its weight. Most nodes of a high order weigh nothing, and go."""
    nodes, weights = roots_hermitenorm(order)
    kept = weights > lightest * weights.sum()
    return np.column_stack([nodes[kept], weights[kept] / weights[kept].sum()])


@cache
def _tensors(order: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        nodes, weights = torch.tensor(rule(order).T.copy(), device=device, dtype=dtype)
        return nodes, weights
