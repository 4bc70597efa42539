"""The integrals and quantiles of a `NormalMixture`, with a row in each lane."""

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ldr.inference.kernels.cpu import threads
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, empty, inlined, vectors, where, zero
from ldr.inference.kernels.cpu.vector import LANES, Vector
from ldr.likelihoods import quadrature
from ldr.likelihoods.mixture import BISECTIONS, NormalMixture

_CHUNK_CELLS = 1 << 14
_STRICTER = 2.5  # than the solver in choosing a rule, so as to agree with the finest to 1e-8
_HALLEY_STEPS = 8

sigmoid, normal_cdf = inlined(Vector.sigmoid), inlined(Vector.normal_cdf)


class CompiledMixture(NormalMixture):
    """A mixture on the CPU, which the kernels integrate."""

    def sigmoid_moments(self) -> tuple[Tensor, Tensor]:
        mean, std = _by_row(_sigmoid_moments, self.mean, self.variance, 2, *_rules())
        return mean, std

    def log_mean_sigmoid(self) -> Tensor:
        return _by_row(_log_mean_sigmoid, self.mean, self.variance, len(self.mean), *_rules())

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        table = np.array([(level, NormalDist().inv_cdf(level)) for level in levels])
        return _by_row(_quantiles, self.mean, self.variance, len(levels), table)


def _by_row(
    statistic: Callable[..., None], mean: Tensor, variance: Tensor, count: int, *arguments: object
) -> Tensor:
    (draws, rows), given = mean.shape, (mean.numpy(), variance.numpy())
    results, step = np.empty((count, rows)), LANES * math.ceil(_CHUNK_CELLS / (draws * LANES))

    def work(start: int) -> None:
        size = min(step, rows - start)
        normals = empty(2, draws, math.ceil(size / LANES), dtype=np.float64)
        flat = normals.reshape(2, draws, -1)
        flat[0, :, :size], flat[1, :, :size] = (x[:, start : start + size] for x in given)
        flat[..., size:] = 0
        np.sqrt(flat[1], out=flat[1])
        out = empty(count, normals.shape[2], dtype=np.float64)
        statistic(normals[0], normals[1], out, *arguments)
        results[:, start : start + size] = out.reshape(count, -1)[:, :size]

    list(threads.each(work, range(0, rows, step)))
    return torch.from_numpy(results).to(mean.dtype)


@cache
def _rules() -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Ever finer rules, and the standard deviation that each serves."""
    limits = quadrature.LARGEST_VARIANCES
    return tuple(map(quadrature.rule, limits)), np.sqrt(np.array([*limits.values()]) / _STRICTER)


@helper
def _level(deviation: Lanes, limits: np.ndarray) -> int:
    level = 0
    while any(deviation > limits[level]):
        level += 1
    return level


@kernel
def _sigmoid_moments(
    means: np.ndarray,
    deviations: np.ndarray,
    out: np.ndarray,
    rules: tuple[np.ndarray, ...],
    limits: np.ndarray,
) -> None:
    draws = len(means)
    for block in range(means.shape[1]):
        # Sums are taken around a typical value, or a small variance would be lost in rounding.
        typical = sigmoid(vectors(means)[0, block])
        first = second = zero(vectors(means))
        for draw in range(draws):
            mean, deviation = vectors(means)[draw, block], vectors(deviations)[draw, block]
            rule = rules[_level(deviation, limits)]
            for i in range(len(rule)):
                distance = sigmoid(mean + rule[i, 0] * deviation) - typical
                first += rule[i, 1] * distance
                second += rule[i, 1] * distance * distance
        first, second = first / float(draws), second / float(draws)
        vectors(out)[0, block] = typical + first
        vectors(out)[1, block] = math.sqrt(max(second - first * first, 0.0))


@kernel
def _log_mean_sigmoid(
    means: np.ndarray,
    deviations: np.ndarray,
    out: np.ndarray,
    rules: tuple[np.ndarray, ...],
    limits: np.ndarray,
) -> None:
    for draw in range(len(means)):
        for block in range(means.shape[1]):
            mean, deviation = vectors(means)[draw, block], vectors(deviations)[draw, block]
            rule = rules[_level(deviation, limits)]
            # In units of about the largest term, so that a confident mistake does not underflow.
            unit, total = min(mean + rule[-1, 0] * deviation, 0.0), zero(vectors(means))
            for i in range(len(rule)):
                z = mean + rule[i, 0] * deviation
                total += rule[i, 1] * math.exp(min(z, 0.0) - unit) / (1.0 + math.exp(-abs(z)))
            vectors(out)[draw, block] = unit + math.log(total)


@kernel
def _quantiles(
    means: np.ndarray, deviations: np.ndarray, out: np.ndarray, levels: np.ndarray
) -> None:
    for block in range(means.shape[1]):
        mean, deviation = vectors(means)[:, block], vectors(deviations)[:, block]
        for i in range(len(levels)):
            vectors(out)[i, block] = _quantile(mean, deviation, levels[i, 0], levels[i, 1])


@helper
def _quantile(mean: Vectors, deviation: Vectors, level: float, score: float) -> Lanes:
    """Halley's method between the components' quantiles, and bisection wherever that fails."""
    draws = float(len(mean))
    low = high = mean[0] + score * deviation[0]
    x, narrowest = zero(mean), deviation[0]
    for draw in range(len(mean)):
        each = mean[draw] + score * deviation[draw]
        low, high, x = min(low, each), max(high, each), x + each / draws
        narrowest = min(narrowest, deviation[draw])

    resolution = (high - low) * 0.5**BISECTIONS
    unsettled = where(high > low, zero(mean) + 1.0, 0.0)
    for step in range(_HALLEY_STEPS + BISECTIONS):
        if not any(unsettled > 0.0):
            break
        excess = density = slope = zero(mean)
        for draw in range(len(mean)):
            scale = 1.0 / max(deviation[draw], 1e-30)
            t = (x - mean[draw]) * scale
            height = scale * math.exp(-0.5 * t * t) * (1 / math.sqrt(2 * math.pi))
            excess += normal_cdf(t)
            density, slope = density + height, slope - height * t * scale
        excess -= level * draws
        low, high = where(excess < 0.0, x, low), where(excess < 0.0, high, x)
        newton = excess / density
        guess, middle = x - newton / (1.0 - 0.5 * newton * slope / density), 0.5 * (low + high)
        close = abs(newton) < 1e-3 * narrowest  # the error after this step is about its cube
        if step < _HALLEY_STEPS:
            middle = where((guess > low) & (guess < high), guess, middle)
        x = where(unsettled > 0.0, where(close, guess, middle), x)
        unsettled = where(close, zero(mean), where(high - low > resolution, unsettled, 0.0))
    return x
