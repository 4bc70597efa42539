"""A (1, b)-model: Baxter's section 4.4, whose cumulative risk has the slope 1 + b/n (eq. 72).

Task i's examples are N(mu, sigma_i^2 I) in b dimensions. The shared mu is uniform on the unit
ball, and each sigma_i on [1, 2]. The learner samples its posterior and averages its predictions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from ldr.errors import check_at_least
from ldr.progress import Progress
from ldr.theory.estimate import check_effort, grid
from ldr.theory.risks import EXAMPLES, MOST_TASKS, TASKS, Array, Counts, Curve, compare_learners

_DRAWS, _SWEEPS, _TEST_POINTS = 96, 8, 16


class _Sample(NamedTuple):
    """Sufficient statistics, [repeats, 1, tasks, ...]."""

    rows: int
    mean: Array
    scatter: Array

    def squares(self, mu: Array) -> Array:
        """Each task's sum of squared distances from mu."""
        return self.scatter + self.rows * ((self.mean - mu) ** 2).sum(-1, keepdims=True)


def gaussian_mean(
    n: Sequence[int] = TASKS,
    m: Sequence[int] = EXAMPLES,
    *,
    size: int = 4,
    repeats: int | None = None,
    fit_from: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables `results` and `slopes`, for b = `size`."""
    check_effort(repeats, seed)
    check_at_least("size", size, 1)
    tasks, counts = grid("n", n, most=MOST_TASKS), Counts.checked("m", m, fit_from)
    rng = np.random.default_rng(seed)

    def run(learner: str, n: int, report: Progress) -> Curve:
        known = learner == "known_prior"
        # The noise of a repeat falls with the number of parameters that it averages over.
        runs = repeats or max(2400 // (n + size * (not known)), 8)
        batches, parts = np.array_split(np.arange(runs), min(math.ceil(runs * n / 128), runs)), []
        for batch in batches:
            parts.append(_risks(len(batch), n, size, counts, known, rng))
            report(len(parts), len(batches))
        return Curve(np.concatenate(parts))

    return compare_learners(run, tasks, counts, 1, size, progress)[0]


def _risks(repeats: int, n: int, size: int, counts: Counts, known: bool, rng: Generator) -> Array:
    """Arrays are [repeats, draws, tasks, dimensions], with ones where an axis does not apply."""
    true_mu, true_sigma = (
        _in_ball((repeats, 1, 1, size), rng),
        rng.uniform(1, 2, (repeats, 1, n, 1)),
    )
    mu = true_mu if known else _in_ball((repeats, _DRAWS, 1, size), rng)
    sigma = rng.uniform(1, 2, (repeats, _DRAWS, n, 1))
    sample, risks = _Sample(0, np.zeros((repeats, 1, n, size)), 0 * true_sigma), []
    for count in counts.values:
        if count:
            sample = _extended(sample, count, true_mu, true_sigma, rng)
            for _ in range(_SWEEPS * (2 if count < 30 else 1)):
                sigma = _draw_sigma(sample, mu, sigma, rng)
                mu = mu if known else _draw_mu(sample, mu, sigma, rng)
        new = true_mu + true_sigma * rng.standard_normal((_TEST_POINTS, repeats, 1, n, size))
        predictive = logsumexp(_log_density(new, mu, sigma), axis=2) - math.log(_DRAWS)
        surprise = _log_density(new, true_mu, true_sigma)[:, :, 0] - predictive
        # The added term has mean zero, and cancels most of a small risk's noise.
        risks.append((surprise + np.expm1(-surprise) * (surprise.mean() < 0.2)).mean((0, 2)))
    return np.transpose(risks)


def _extended(sample: _Sample, count: int, mu: Array, sigma: Array, rng: Generator) -> _Sample:
    more, size = count - sample.rows, mu.shape[-1]
    mean = mu + sigma * rng.standard_normal(sample.mean.shape) / math.sqrt(more)
    added = _Sample(more, mean, sigma**2 * rng.gamma((more - 1) * size / 2, 2, sigma.shape))
    pooled = (sample.rows * sample.mean + more * mean) / count
    return _Sample(count, pooled, sample.squares(pooled) + added.squares(pooled))


def _draw_sigma(sample: _Sample, mu: Array, sigma: Array, rng: Generator) -> Array:
    """Two Metropolis steps: one proposes from the prior, and one from the likelihood."""
    squares, numbers = sample.squares(mu), sample.rows * mu.shape[-1]
    proposal = rng.uniform(1, 2, sigma.shape)
    gain = numbers * np.log(sigma / proposal) + squares * (sigma**-2 - proposal**-2) / 2
    sigma = np.where(gain > -rng.exponential(size=sigma.shape), proposal, sigma)
    if numbers == 1:  # this likelihood cannot be normalised
        return sigma
    proposal = np.sqrt(squares / rng.chisquare(numbers - 1, sigma.shape))
    return np.where((proposal >= 1) & (proposal <= 2), proposal, sigma)


def _draw_mu(sample: _Sample, mu: Array, sigma: Array, rng: Generator) -> Array:
    """A normal, cut off at the ball: a draw of it all if that falls inside, then one by one."""
    weights = sample.rows * sigma**-2
    precision = weights.sum(2, keepdims=True)
    centre, spread = (weights.swapaxes(2, 3) @ sample.mean) / precision, precision**-0.5
    proposal = centre + spread * rng.standard_normal(mu.shape)
    mu = np.where((proposal**2).sum(-1, keepdims=True) <= 1, proposal, mu)
    room = 1 - (mu**2).sum(-1)
    for own, middle in zip(np.moveaxis(mu, -1, 0), np.moveaxis(centre, -1, 0), strict=True):
        room = room + own**2
        # Mirrored into the lower tail, where the logarithm of the distribution function is exact.
        reach, chance = np.sqrt(room.clip(0)), rng.random(own.shape)
        low, high = (log_ndtr((edge - abs(middle)) / spread[..., 0]) for edge in (-reach, reach))
        level = np.logaddexp(low + np.log1p(-chance), high + np.log(chance))
        own[:] = np.copysign(1, middle) * (abs(middle) + spread[..., 0] * ndtri_exp(level))
        room = room - own**2
    return mu


def _log_density(z: Array, mu: Array, sigma: Array) -> Array:
    """Up to a constant."""
    return -0.5 * (((z - mu) / sigma) ** 2).sum(-1) - z.shape[-1] * np.log(sigma[..., 0])


def _in_ball(shape: tuple[int, ...], rng: Generator) -> Array:
    """A sphere with two more dimensions projects uniformly onto the ball."""
    point = rng.standard_normal((*shape[:-1], shape[-1] + 2))
    return point[..., 2:] / np.linalg.norm(point, axis=-1, keepdims=True)
