"""A forecast that has learned from refits how far off it is. docs/planning.md has the method."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from ldr.evaluation.intervals import Interval
from ldr.planning.check import KEPT, Check
from ldr.planning.forecast import Array, Forecast

_SAMPLES = 1 << 13
# Chosen on tables that the back-test does not use.
_OWN_ERROR, _SHARED_ERROR, _DRIFT = 0.35, 0.5, 0.3
_UNSEEN, _UNSEEN_ERROR, _PRIOR_ROWS = 0.3, 1.2, 5
_LUCK, _RETRAINING = 0.6, 0.005


@dataclass(frozen=True)
class Corrected(Forecast):
    """Its changes are a weighted sample of the ways in which the Fisher forecast may be wrong."""

    check: Check = field(kw_only=True)
    sizes: Array = field(kw_only=True)
    """[3, samples]: factors on the heads' part and the shared part; and unseen head weights."""
    noise: Array = field(kw_only=True)
    """[2, samples], standard normal: for what no refit can show, drift and luck."""
    weights: Array = field(kw_only=True)

    def change(self, tasks: float, rows: float) -> Interval:
        if tasks * rows == 1:
            return Interval(0.0, 0.0, 0.0)
        own, shared = (self.risks(tasks, rows) - self.risks(1, 1)).mean(1).clip(max=0)
        changes = np.array([own, shared, _unseen(self.rows, self.rows * rows)]) @ self.sizes
        steps = (self.check.tasks, tasks), (self.check.rows, rows)
        variance = sum(step.error**2 * abs(math.log2(times)) for step, times in steps)
        luck = math.hypot(_LUCK * math.sqrt(variance), _RETRAINING)
        outcomes = changes * np.exp(_DRIFT * self.noise[0]) + luck * self.noise[1]
        return Interval(*self._quantiles(changes, 0.5), *self._quantiles(outcomes, 0.05, 0.95))

    def _quantiles(self, values: Array, *shares: float) -> list[float]:
        order = values.argsort()
        return list(map(float, np.interp(shares, self.weights[order].cumsum(), values[order])))


def corrected(forecast: Forecast, check: Check) -> Corrected:
    """By Bayes' rule, so a measurement moves the forecast only as far as its error warrants."""
    normal = stats.norm.ppf(stats.qmc.Sobol(5, seed=0).random(_SAMPLES)).T
    sizes = np.exp(normal[:3] * [[_OWN_ERROR], [_SHARED_ERROR], [_UNSEEN_ERROR]])
    sizes[2] *= _UNSEEN
    kept, misfit = KEPT * forecast.rows, np.zeros(_SAMPLES)
    for step, unseen in ((check.tasks, 0), (check.rows, _unseen(kept / 2, kept))):
        expected = np.array([step.own, step.shared, unseen]) @ sizes
        drift = _DRIFT * (abs(step.predicted) + abs(step.measured)) / 2
        misfit += ((step.measured - expected) / math.hypot(step.error, _RETRAINING, drift)) ** 2
    weights = np.exp((misfit.min() - misfit) / 2)
    sample = {"sizes": sizes, "noise": normal[3:], "weights": weights / weights.sum()}
    return Corrected(**vars(forecast), check=check, **sample)


def _unseen(rows: float, more_rows: float) -> float:
    """The change for each weight in which tasks differ, though today's rows do not show it."""
    return (1 / (more_rows + _PRIOR_ROWS) - 1 / (rows + _PRIOR_ROWS)) / 2
