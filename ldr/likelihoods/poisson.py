"""Counts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import average, normal_points

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_LOGIT = 35.0  # past which float64 cannot count in ones
_ORDER = 24
_FEWEST_EVENTS = 10
_LEAST_COVERAGE, _FALSE_ALARMS = 0.85, 0.001


@dataclass(frozen=True)
class Poisson(Likelihood):
    """y ~ Poisson(exp(z))."""

    name, support, logit_name = "poisson", "a whole number from 0 to 1e12", "log rates"
    pseudo_labels = 0.0, 1.0
    solver_steps = 10  # Newton's method lowers a log rate that is too high by about one a step
    trust_radius = 4.0  # and raises one that is too low by about the count

    def supports(self, labels: Tensor) -> Tensor:
        return (labels >= 0) & (labels <= 1e12) & (labels % 1 == 0)

    def base_logit(self, labels: np.ndarray) -> float:
        return math.log(self.base_rate(labels))

    def describe(self, labels: np.ndarray) -> str:
        return f"Poisson; mean {labels.mean():.4g}, {np.mean(labels == 0):.1%} zeros"

    @property
    def prediction(self) -> str:
        return "the mean count"

    def targets(self, labels: Tensor, mask: Tensor, weights: Weights) -> tuple[Targets, Tensor]:
        mask = mask.double()  # the heads' condition number grows with the counts
        return Targets(labels, mask), -mask * torch.lgamma(labels.double() + 1)

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value * z - _rate(z)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value - _rate(z)

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        return _rate(z)

    curvature_slope = curvature

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z + 0.5 * variance

    def moments(self, logits: NormalMixture, weights: Weights) -> tuple[Tensor, Tensor]:
        mean = _rate(logits.mean + logits.variance / 2)
        rate_variance = mean.square() * logits.variance.clamp(max=_LARGEST_LOGIT).expm1()
        return NormalMixture(mean, mean + rate_variance).moments()

    def quantiles(
        self, logits: NormalMixture, weights: Weights, levels: tuple[float, ...]
    ) -> Tensor:
        """Whole numbers, under one normal log rate that has the mixture's mean and variance."""
        mean, std = (x.expand(len(levels), -1) for x in logits.moments())
        level = mean.new_tensor(levels).unsqueeze(1).expand_as(mean)
        # The quantile is above `low` and at most `high`.
        low, high = -torch.ones_like(mean), (2 * _rate(mean + 6 * std) + 30).ceil()
        while (open_ := high - low > 1).any():
            middle = (low + high).div(2, rounding_mode="floor")[open_]
            below = _cdf(middle, mean[open_], std[open_]) < level[open_]
            low[open_] = torch.where(below, middle, low[open_])
            high[open_] = torch.where(below, high[open_], middle)
        return high

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        return torch.poisson(_rate(z), generator)

    def shortage(self, rows: float, base_logit: float) -> str | None:
        if rows * math.exp(base_logit) >= _FEWEST_EVENTS:
            return None
        return f"the counts must add up to about {_FEWEST_EVENTS}, and the run's are fewer"

    def misfit(self, rows: pd.DataFrame) -> str | None:
        covered = rows["label"].between(rows["lower"], rows["upper"])
        if special.bdtr(covered.sum(), len(rows), _LEAST_COVERAGE) > _FALSE_ALARMS:
            return None
        return (
            f"The 90% intervals hold only {covered.mean():.0%} of {len(rows):,} counts, which vary "
            "more than a Poisson's. The model fits that variation, so its predictions can be far "
            "off. Try likelihood=gaussian on log(1 + count)."
        )

    def linear_baseline(self, rows: int) -> Any:
        from sklearn.linear_model import PoissonRegressor

        return PoissonRegressor(alpha=1 / rows, max_iter=300, tol=1e-6)

    def tree_baseline(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor(loss="poisson")

    def baseline_losses(self, labels: np.ndarray, means: np.ndarray, rmse: float) -> np.ndarray:
        return means - labels * np.log(means.clip(1e-12)) + special.gammaln(labels + 1)


def _rate(z: Tensor) -> Tensor:
    """exp(z), kept finite so that a row of padding still counts for nothing."""
    return z.clamp(max=_LARGEST_LOGIT).exp()


def _cdf(count: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """P(y <= count) = P(log G > z), where G ~ Gamma(count + 1) is the time of the next event.

    Quadrature needs a smooth integrand, so it runs over whichever of log G and z is narrower.
    """
    shape = count + 1
    z, weights = normal_points(mean, std.square(), _ORDER)
    over_rates = average(torch.special.gammaincc(shape, _rate(z)), weights)

    centre, variance = shape.digamma(), shape.polygamma(1)
    log_time, _ = normal_points(centre, variance, _ORDER)
    excess = log_time - shape.log()  # log G is only nearly normal, so the points are reweighted
    ratio = (shape * (excess - excess.expm1()) + (log_time - centre).square() / variance / 2).exp()
    later = torch.special.ndtr((log_time - mean) / std)
    over_times = average(ratio * later, weights) / average(ratio, weights)
    return torch.where(std.square() < variance, over_rates, over_times)
