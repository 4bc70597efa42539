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

from ldr.inference.kernels.cpu.fused import Arranged
from ldr.likelihoods import quadrature
from ldr.likelihoods.mixture import NormalMixture

_MOST_HALLEY_STEPS = 5
_SETTLED = 1e-3  # standard deviations; the error after such a step is about its cube


def logits(weights: Arranged, inputs: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """[2, draws, rows]: each logit's mean and variance, given packed heads [rows, draws, ...]."""
    layer1, layer2, mean, factor = weights.parameters
    (draws, size), features = mean.shape, layer2.shape[-1]
    seen = np.ones((draws, len(inputs), size))
    hidden = np.tanh(inputs @ layer1[:, :-1] + layer1[:, -1:])
    np.tanh(hidden @ layer2[:, :-1] + layer2[:, -1:], out=seen[..., :features])
    seen[..., features:-1] = inputs[:, weights.direct]
    design, heads = seen @ factor, heads.swapaxes(0, 1).astype(np.float64, order="C")

    moments = np.empty((2, draws, len(inputs)))
    moments[0] = np.vecdot(seen, mean[:, None]) + np.vecdot(design, heads[..., :size])
    # A lower triangle, row by row, is what BLAS calls a packed upper one, transposed.
    pairs = zip(heads.reshape(-1, heads.shape[-1])[:, size:], design.reshape(-1, size), strict=True)
    for triangle, row in pairs:
        dtpsv(size, triangle, row, trans=1, overwrite_x=1)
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
        """By Halley's method from the mean of the components' quantiles, or else by bisection."""
        mean, std, level = self.mean.numpy().T, np.sqrt(self.variance.numpy()).T, np.array(levels)
        count, slope = mean.shape[1], 1 / std
        x = (mean.sum(1) + ndtri(level)[:, None] * std.sum(1)) / count
        wanted, settled = count * level[:, None], _SETTLED * std.min(1)
        for _ in range(_MOST_HALLEY_STEPS):
            t = (x[..., None] - mean) * slope
            heights = np.exp(-0.5 * t * t) * slope
            density = heights.sum(-1)
            newton = (ndtr(t).sum(-1) - wanted) * math.sqrt(2 * math.pi) / density
            x -= newton / (1 + 0.5 * newton * np.vecdot(heights, t * slope) / density)
            if (abs(newton) < settled).all():
                return torch.from_numpy(x)
        return super().quantiles(levels)


@cache
def _rule() -> np.ndarray:
    return quadrature.rule(quadrature.FINE).T.copy()
