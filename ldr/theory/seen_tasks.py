"""Learning a prior from tasks that are seen directly: Baxter's Theorems 1 to 3, and eq. 41.

A task's LDR weights are N(w, sigma^2 I), and w is uniform on a box (eq. 37). Its head's weights
are uniform on a grid, whatever the prior. The learner's posterior and predictions are exact.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from scipy import stats

from ldr.errors import check_at_least
from ldr.progress import Progress
from ldr.theory import distances
from ldr.theory.estimate import check_effort
from ldr.theory.families import Gaussian
from ldr.theory.risks import Array, Counts, Curve, columns, tabulate

_TASKS = tuple(round(10 ** (power / 2)) for power in range(9))
_SIGMA, _HALF_WIDTH = 0.1, 1.0
_HEAD_WEIGHTS, _BITS = 3, 8
_NEW_TASKS = 16


def task_prior(
    n: Sequence[int] = _TASKS,
    *,
    size: int = 23,
    repeats: int = 200,
    fit_from: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables `results`, `slopes` and `distances`, for an LDR of `size` weights."""
    check_effort(repeats, seed)
    check_at_least("size", size, 1)
    counts, rng = Counts.checked("n", n, fit_from), np.random.default_rng(seed)
    truth = rng.uniform(-_HALF_WIDTH, _HALF_WIDTH, (repeats, 1, size))
    head = _HEAD_WEIGHTS * _BITS * math.log(2)
    total, squares, seen, points = np.zeros_like(truth), np.zeros_like(truth), 0, []
    for count in counts.values:
        if more := count - seen:  # the sums of that many tasks' deviations, and of their squares
            added = _SIGMA * rng.normal(0, math.sqrt(more), truth.shape)
            squares += added**2 / more + _SIGMA**2 * rng.gamma((more - 1) / 2, 2, truth.shape)
            total, seen = total + added, count
        new = _SIGMA * rng.standard_normal((repeats, _NEW_TASKS, size))
        direct = _log_ratio(truth, total, count)
        surprise = _log_ratio(truth, total + new, count + 1) - direct
        # Once this is small, adding a term of mean zero cancels most of its noise.
        surprise += np.expm1(-surprise) * (surprise.mean((0, 1)) < 0.05)
        own = squares / (2 * _SIGMA**2) + count * math.log(_SIGMA * math.sqrt(2 * math.pi))
        information = head + (own + direct).sum((1, 2)) / (count or np.nan)
        distance = _posterior_distance(truth, total, count, rng)
        points.append([surprise.sum(2).mean(1), direct.sum((1, 2)), information, distance])
        if progress:
            progress(len(points), len(counts.values))

    risks, direct, information, distance = np.transpose(points, (1, 2, 0))
    results, slopes = tabulate(Curve(risks), counts, "n", size, learner="hierarchical")
    slopes.insert(1, "n", counts.values[-1])
    tasks = np.where(counts.values, counts.values, np.nan)
    entropy = head + size / 2 * math.log(2 * math.pi * math.e * _SIGMA**2)
    further = dict(
        **columns(direct=direct, information=information, distance=distance),
        entropy=entropy,
        information_predicted=entropy + size / 2 * np.log(tasks) / tasks,
        distance_predicted=_SIGMA * np.sqrt(2 * size / tasks),
    )
    results = results.join(pd.DataFrame(further)).reset_index(drop=True)
    return {"results": results, "slopes": slopes, "distances": _distances(size, seed)}


def _log_ratio(truth: Array, total: Array, count: int) -> Array:
    """log p(tasks | the true prior) - log p(tasks), for each weight."""
    if not count:
        return np.zeros_like(total)
    centre, spread = truth + total / count, _SIGMA / math.sqrt(count)
    inside = stats.norm.cdf((_HALF_WIDTH - abs(centre)) / spread)
    inside -= stats.norm.cdf((-_HALF_WIDTH - abs(centre)) / spread)
    mean_likelihood = inside * spread * math.sqrt(2 * math.pi) / (2 * _HALF_WIDTH)
    return -0.5 * (total / count / spread) ** 2 - np.log(mean_likelihood)


def _posterior_distance(truth: Array, total: Array, count: int, rng: np.random.Generator) -> Array:
    """From the truth to a draw from the posterior over priors (eq. 13)."""
    if not count:
        draw = rng.uniform(-_HALF_WIDTH, _HALF_WIDTH, truth.shape)
    else:
        centre, spread = truth + total / count, _SIGMA / math.sqrt(count)
        low, high = (-_HALF_WIDTH - centre) / spread, (_HALF_WIDTH - centre) / spread
        draw = stats.truncnorm.rvs(low, high, centre, spread, truth.shape, random_state=rng)
    return np.linalg.norm(draw - truth, axis=(1, 2))


def _distances(size: int, seed: int) -> pd.DataFrame:
    """Eq. 38 and 39 beside their Monte Carlo estimates, on Baxter's scale."""
    family, origin = Gaussian(size, _SIGMA), torch.zeros(size)
    rows: list[list[object]] = []
    for apart in (0.02, 0.05, 0.1, 0.2, 0.4):
        other = origin + apart / math.sqrt(size)
        for name, scale in (("hellinger", 2), ("kl", 1)):
            measured = getattr(distances, name)(family, origin, other, seed=seed + len(rows))
            exact = float(getattr(family, f"exact_{name}")(origin, other))
            rows.append(
                [name, apart, scale * exact, scale * measured.value, scale * measured.stderr]
            )
    return pd.DataFrame(rows, columns=["distance", "apart", "predicted", "measured", "stderr"])
