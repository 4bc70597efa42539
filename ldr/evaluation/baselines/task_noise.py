"""A noise level for each task, from a baseline's held-out errors on measurements."""

import numpy as np
from scipy import optimize, special, stats

from ldr.evaluation.baselines.rows import Array, Rows
from ldr.likelihoods.gaussian import NOISE

_FREEDOM = 2.0, 1e4  # the prior is worth between so many rows


def losses_by_task(held: Rows, held_errors: Array, test: Rows, errors: Array) -> Array:
    """The log losses of the test rows' `errors`, in the encoded labels' units.

    The tasks' variances have an inverse gamma prior, which is fitted to the `held` rows of all.
    So a small task has about the common noise, and its errors follow Student's t.
    """
    weights = held.weights / held.weights.mean()
    counts, squares = (
        np.bincount(held.owners, weights * x, len(held.tasks))
        for x in (1, held_errors**2 + NOISE.floor**2)
    )
    n, total = counts[counts > 0], squares[counts > 0]

    def loss(point: Array) -> float:
        freedom, variance = np.exp(point)
        gammas = special.gammaln((freedom + n) / 2) - special.gammaln(freedom / 2)
        prior = freedom * variance
        return np.mean(n * np.log(prior) + (freedom + n) * np.log1p(total / prior) - 2 * gammas)

    logs = np.log(total / n)
    start, bounds = [np.log(10), np.median(logs)], [np.log(_FREEDOM), (logs.min(), logs.max())]
    freedom, variance = np.exp(optimize.minimize(loss, start, bounds=bounds).x)
    own = freedom + counts[test.owners]
    spread = np.sqrt((freedom * variance + squares[test.owners]) / own)
    return -stats.t.logpdf(errors, own, scale=spread)
