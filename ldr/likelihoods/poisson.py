"""Counts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from ldr.likelihoods import metrics
from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.discrete import LARGEST_LOGIT, below_log_gamma, count_quantiles
from ldr.likelihoods.extras import NO_EXTRAS, Extras, is_count
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

_FEWEST_EVENTS = 10
_LEAST_COVERAGE = 0.85


@dataclass(frozen=True)
class Poisson(Likelihood):
    """y ~ Poisson(exp(z) exposure). A row's first extra is the logarithm of its exposure."""

    exposure: float = 1.0
    """A typical one. Exposures count in units of it, so that logits stay near those of counts."""

    name, takes, guesses, discrete = "poisson", "exposure", True, True
    logit_name, ratio_name = "log rate", "rate ratio"
    trust_radius = 4.0  # Newton's method raises a log rate that is too low by about the count

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        usual = super().fit(labels)
        exposure = labels.extras.get("exposure")
        return usual if exposure is None else cls(float(exposure.median()))

    @property
    def support(self) -> str:
        return "a whole number from 0 to 1e12"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return is_count(labels)

    @property
    def logit_centre(self) -> float:
        return -math.log(self.exposure)

    def base_logit(self, labels: np.ndarray, extras: Extras = NO_EXTRAS) -> float:
        exposure = np.asarray(extras.get("exposure", self.exposure)) / self.exposure
        weight = np.asarray(extras.get("weight", 1.0)) * np.ones(len(labels))
        return math.log((np.sum(weight * labels) + 1) / (np.sum(weight * exposure) + 2))

    def describe(self, labels: np.ndarray) -> str:
        name = self.name.replace("_", " ").capitalize()
        return f"{name}; mean {labels.mean():.4g}, {np.mean(labels == 0):.1%} zeros"

    @property
    def prediction(self) -> str:
        return "the mean count"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        mask = mask.double()  # the heads' condition number grows with the counts
        shift = self._log_exposure(mask, extras)
        return Targets(labels, mask, (shift,)), -mask * torch.lgamma(labels.double() + 1)

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        log_mean = z + targets.extras[0]
        return targets.value * log_mean - rate(log_mean)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value - rate(z + targets.extras[0])

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        return rate(z + targets.extras[0])

    curvature_slope = curvature

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z + 0.5 * variance

    def guess(self, z: Tensor, targets: Targets) -> Tensor:
        """The count's own logarithm. A zero stays at z, if that expects less than one."""
        shift = targets.extras[0]
        return (targets.value + (z + shift).clamp(min=-LARGEST_LOGIT).sigmoid()).log() - shift

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        mean = rate(logits.mean + self._log_exposure(logits.mean[0], extras) + logits.variance / 2)
        uncertainty = logits.variance.clamp(max=LARGEST_LOGIT).expm1()
        excess = uncertainty + (1 + uncertainty) * self._overdispersion(weights)
        return NormalMixture(mean, mean + excess * mean.square()).moments()

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """Whole numbers, under one normal log rate that has the mixture's mean and variance."""
        mean, std = logits.moments()
        mean = mean + self._log_exposure(mean, extras)
        # The count exceeds this so seldom that any quantile lies below it.
        spread = 2 + 20 * torch.as_tensor(self._overdispersion(weights)).max()
        highest = (spread * rate(mean + 6 * std) + 30).ceil().clamp(max=2.0**52)
        return count_quantiles(partial(self._cdf, weights), levels, highest, mean, std)

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        """At the typical exposure."""
        return torch.poisson(rate(z), generator)

    def shortage(self, rows: float, base_logit: float) -> str | None:
        if rows * math.exp(base_logit) >= _FEWEST_EVENTS:
            return None
        return f"the counts must add up to about {_FEWEST_EVENTS}, and the run's are fewer"

    def misfit(self, rows: pd.DataFrame) -> str | None:
        if not (few := metrics.undercovered(rows, _LEAST_COVERAGE)):
            return None
        return (
            f"{few} counts, which vary more than a Poisson's. The model fits that variation, so "
            "its predictions can be far off. Use likelihood=negative_binomial."
        )

    def _log_exposure(self, rows: Tensor, extras: Extras) -> Tensor:
        if "exposure" not in extras:
            return torch.zeros_like(rows)
        return extras["exposure"].log() - math.log(self.exposure)

    def _overdispersion(self, weights: Weights) -> Tensor | float:
        """[draws, 1]: a count's variance is its mean, plus this times the square of that."""
        return 0.0

    def _cdf(self, weights: Weights, count: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return below_log_gamma(count + 1, mean, std)


def rate(z: Tensor) -> Tensor:
    """exp(z), kept finite so that a row of padding still counts for nothing."""
    return z.clamp(max=LARGEST_LOGIT).exp()
