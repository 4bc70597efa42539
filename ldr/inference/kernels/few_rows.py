"""The usual model's predictions for a few rows, in NumPy.

With so little arithmetic, the time goes into calls. NumPy's take a fraction of torch's, and unlike
the compiled kernels it has nothing to load before the first answer.
"""

import math
from functools import cache

import numpy as np
import torch
from scipy.linalg.blas import dtpsv
from scipy.special import expit, ndtr, ndtri
from torch import Tensor

from ldr.likelihoods import quadrature
from ldr.likelihoods.mixture import NormalMixture

_MOST_HALLEY_STEPS = 5
_TRANSPOSED_IN_PLACE = 1, 0, 0, 1, 0, 1  # incx, offx, lower, trans, diag and overwrite_x
_SETTLED = 1e-3  # standard deviations; the error after such a step is about its cube


def logits(
    weights: dict[str, np.ndarray], direct: np.ndarray, inputs: np.ndarray, heads: np.ndarray
) -> np.ndarray:
    """[2, draws, rows]: each logit's mean and variance, given packed heads [rows, draws, ...]."""
    mean, factor = weights["head.mean"], weights["head.factor"]
    draws, size = mean.shape
    seen = np.ones((draws, len(inputs), size))
    if features := size - len(direct) - 1:
        hidden = np.tanh(inputs @ weights["ldr.weight1"] + weights["ldr.bias1"][:, None])
        sums = hidden @ weights["ldr.weight2"] + weights["ldr.bias2"][:, None]
        seen[..., :features] = np.tanh(sums)
    seen[..., features:-1] = inputs[:, direct]
    design, heads = seen @ factor, heads.swapaxes(0, 1).astype(np.float64, order="C")

    moments = np.empty((2, draws, len(inputs)))
    moments[0] = np.vecdot(seen, mean[:, None]) + np.vecdot(design, heads[..., :size])
    # A lower triangle, row by row, is what BLAS calls a packed upper one, transposed.
    pairs = zip(heads.reshape(-1, heads.shape[-1])[:, size:], design.reshape(-1, size), strict=True)
    for triangle, row in pairs:
        dtpsv(size, triangle, row, *_TRANSPOSED_IN_PLACE)
    moments[1] = np.vecdot(design, design)
    return moments


class SmallMixture(NormalMixture):
    """A mixture on the CPU, for a few rows."""

    def sigmoid_moments(self) -> tuple[Tensor, Tensor]:
        mean, std = self.mean.numpy().T[..., None], np.sqrt(self.variance.numpy()).T[..., None]
        nodes, weights = _rule()
        probability, draws = expit(mean + std * nodes), len(self.mean)
        centre = (probability @ weights).sum(1) / draws
        variance = (np.square(probability - centre[:, None, None]) @ weights).sum(1) / draws
        return torch.from_numpy(centre), torch.from_numpy(np.sqrt(variance))

    @np.errstate(all="ignore")
    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """By Halley's method from those of the nearest normal, or else by bisection."""
        mean, variance = self.mean.numpy().T, self.variance.numpy().T
        level, slope = np.array(levels)[:, None], variance**-0.5
        even = np.full(mean.shape[1], 1 / mean.shape[1])  # a product is quicker than a mean
        centre, tallness = mean @ even, slope * even / math.sqrt(2 * math.pi)
        x = centre + ndtri(level) * np.sqrt((variance + np.square(mean - centre[:, None])) @ even)
        for _ in range(_MOST_HALLEY_STEPS):
            t = (x[..., None] - mean) * slope
            heights = np.exp(-0.5 * t * t)
            density = np.vecdot(heights, tallness)
            newton = (ndtr(t) @ even - level) / density
            x -= newton / (1 + 0.5 * newton * np.vecdot(heights * t, tallness * slope) / density)
            if abs(newton[..., None] * slope).max() < _SETTLED:
                return torch.from_numpy(x)
        return super().quantiles(levels)


@cache
def _rule() -> np.ndarray:
    return quadrature.rule(quadrature.FINE).T.copy()
