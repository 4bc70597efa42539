"""The usual model's predictions for a few rows, in NumPy and plain Python.

With so little arithmetic, the time goes into calls. NumPy's take a fraction of torch's, and unlike
the compiled kernels it has nothing to load before the first answer.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from scipy.linalg.blas import dtpsv
from scipy.special import expit
from torch import Tensor

from ldr.likelihoods import quadrature
from ldr.likelihoods.base import Weights
from ldr.likelihoods.mixture import NormalMixture

_NORMAL, _MOST_HALLEY_STEPS = NormalDist(), 5
_TRANSPOSED_IN_PLACE = 1, 0, 0, 1, 0, 1  # incx, offx, lower, trans, diag and overwrite_x
_SETTLED = 7e-4  # standard deviations; the error after such a step is about its cube


class Logits:
    """Under the draws of these weights, whose heads also see the `direct` inputs."""

    def __init__(self, weights: Weights, direct: np.ndarray) -> None:
        arrays = {name: weight.numpy() for name, weight in weights.items()}
        mean, factor = arrays["head.mean"], arrays["head.factor"]
        self._direct, (self._draws, self._size) = direct, mean.shape
        self._prior = np.concatenate([factor, mean[..., None]], -1)
        self._layers = [
            (arrays[f"ldr.weight{i}"], arrays[f"ldr.bias{i}"][:, None])
            for i in (1, 2)
            if self._size > len(direct) + 1  # a linear model has none
        ]

    def __call__(self, inputs: np.ndarray, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their means and variances [draws, rows], given packed heads [rows, draws, numbers]."""
        size, first_direct = self._size, self._size - len(self._direct) - 1
        seen, features = np.empty((self._draws, len(inputs), size)), inputs
        for weight, bias in self._layers:
            features = np.tanh(features @ weight + bias)
        seen[..., :first_direct] = features[..., :first_direct]
        seen[..., first_direct:-1], seen[..., -1] = inputs.take(self._direct, 1), 1
        both, heads = seen @ self._prior, heads.swapaxes(0, 1).astype(np.float64, order="C")
        design = both[..., :-1].copy()
        mean = both[..., -1] + np.vecdot(design, heads[..., :size])
        # A lower triangle, row by row, is what BLAS calls a packed upper one, transposed.
        triangles = heads.reshape(-1, heads.shape[-1])[:, size:]
        for triangle, row in zip(triangles, design.reshape(-1, size), strict=True):
            dtpsv(size, triangle, row, *_TRANSPOSED_IN_PLACE)
        return mean, np.vecdot(design, design)


class SmallMixture(NormalMixture):
    """A mixture on the CPU, for a few rows."""

    def sigmoid_moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.mean.numpy().T, self.variance.numpy().T
        nodes, weights = _rule(mean.shape[1])
        probability = expit(mean[..., None] + np.sqrt(variance)[..., None] * nodes)
        probability = probability.reshape(len(mean), -1)
        centre = probability @ weights
        std = np.sqrt(np.square(probability - centre[:, None]) @ weights)
        return torch.from_numpy(centre), torch.from_numpy(std)

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        rows = zip(self.mean.numpy().T.tolist(), self.variance.numpy().T.tolist(), strict=True)
        try:
            found = [_quantiles(means, variances, levels) for means, variances in rows]
        except ArithmeticError:
            return super().quantiles(levels)
        return torch.from_numpy(np.array(found).T)


def _quantiles(
    means: list[float], variances: list[float], levels: tuple[float, ...]
) -> list[float]:
    """By Halley's method from those of the nearest normal. An odd mixture raises an error."""
    count, scales = len(means), [(2 * variance) ** -0.5 for variance in variances]
    centre = sum(means) / count
    std = math.sqrt((sum(variances) + sum([(mean - centre) ** 2 for mean in means])) / count)
    components, settled = [*zip(means, scales, strict=True)], _SETTLED / max(scales)

    def quantile(level: float) -> float:
        x = centre + std * _NORMAL.inv_cdf(level)
        for _ in range(_MOST_HALLEY_STEPS):
            below = density = fall = 0.0
            for mean, scale in components:
                t = (mean - x) * scale
                height = math.exp(-t * t) * scale
                below += math.erfc(t)
                density += height
                fall -= height * t * scale
            newton = (below / 2 - count * level) * math.sqrt(math.pi) / density
            x -= newton / (1 + newton * fall / density)
            if abs(newton) < settled:
                return x
        raise ArithmeticError("Halley's method has not settled.")

    return [quantile(level) for level in levels]


@cache
def _rule(draws: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes, and their weights under each draw in turn."""
    nodes, weights = quadrature.rule(quadrature.FINE).T
    return nodes.copy(), np.tile(weights, draws) / draws
