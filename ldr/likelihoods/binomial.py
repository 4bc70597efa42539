"""Successes out of a number of trials."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ldr.errors import LDRError
from ldr.likelihoods import metrics
from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.bernoulli import log_odds
from ldr.likelihoods.discrete import below_logit_beta, count_quantiles
from ldr.likelihoods.extras import NO_EXTRAS, Extras, is_count
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.recordable import only_where

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

_LEAST_COVERAGE = 0.8


class Trials(Likelihood):
    """f = successes log p + failures log(1 - p), where p = sigmoid(z + shift).

    A row's value is its successes, and its extras are the shift and the failures.
    """

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        shift, failures = targets.extras
        x = z + shift
        return targets.value * logsigmoid(x) + failures * logsigmoid(-x)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        shift, failures = targets.extras
        x = z + shift
        return targets.value * (-x).sigmoid() - failures * x.sigmoid()

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        shift, failures = targets.extras
        x = z + shift
        return (targets.value + failures) * x.sigmoid() * (-x).sigmoid()

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        return self.curvature(z, targets) * (1 - 2 * (z + targets.extras[0]).sigmoid())

    def guess(self, z: Tensor, targets: Targets) -> Tensor:
        """The row's own log odds, with up to one more of each outcome, as far as z expects any."""
        shift, failures = targets.extras
        trials, odds = targets.value + failures + 1, (z + shift).clamp(-30, 30).exp()
        more, fewer = trials / (trials + 1 / odds), trials / (trials + odds)
        return ((targets.value + more) / (failures + fewer)).log() - shift


@dataclass(frozen=True)
class Binomial(Trials):
    """y ~ Binomial(trials, sigmoid(z)). What is predicted is the share y / trials."""

    trials: float = 1.0
    """Those of a typical row, for simulated ones."""

    name, takes, guesses, trust_radius = "binomial", "trials", True, 6.0
    discrete = True

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        if "trials" not in labels.extras:
            raise LDRError(
                "likelihood=binomial needs the column of trials: name it with data.trials. "
                "For one trial a row, use likelihood=bernoulli."
            )
        cls().numbers(labels)
        return cls(float(labels.extras["trials"].mean().round()))

    @property
    def support(self) -> str:
        return "a whole number from 0 to the row's trials"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return is_count(labels) & (labels <= extras.get("trials", self.trials))

    def observed(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return labels / extras.get("trials", self.trials)

    def base_logit(self, labels: np.ndarray, extras: Extras = NO_EXTRAS) -> float:
        return log_odds(labels, extras.get("trials", self.trials), extras)

    def describe(self, labels: np.ndarray) -> str:
        return f"binomial; {labels.mean():.4g} successes in about {self.trials:,.0f} trials a row"

    @property
    def prediction(self) -> str:
        return "the probability of a success"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        mask, successes = mask.double(), labels.double()  # the condition number grows with trials
        # Labels keep seven digits, so a vast one may have been rounded past its trials.
        failures = (extras.get("trials", self.trials) - successes).clamp(min=0)
        orders = (successes + failures + 1).lgamma() - (successes + 1).lgamma()
        constant = mask * (orders - (failures + 1).lgamma())
        return Targets(labels, mask, (torch.zeros_like(mask), failures)), constant

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z * (1 + 0.35 * variance).rsqrt()

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        """Of the share of successes. Without trials, that is the probability itself."""
        mean, std = logits.sigmoid_moments()
        sampling = (mean * (1 - mean) - std.square()).clamp(min=0) / extras.get("trials", math.inf)
        return mean, (std.square() + sampling).sqrt()

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """With trials, they are under one normal logit that has the mixture's moments."""

        def cdf(count: Tensor, trials: Tensor, mean: Tensor, std: Tensor) -> Tensor:
            return below_logit_beta(count + 1, trials - count, mean, std)

        def of_trials(trials: Tensor, mean: Tensor, std: Tensor) -> Tensor:
            return count_quantiles(cdf, levels, trials, trials, mean, std) / trials

        shares = logits.quantiles(levels).sigmoid()
        if (trials := extras.get("trials")) is None:
            return shares
        known = trials.isfinite()
        return only_where(known, of_trials, shares, trials.where(known, 1), *logits.moments())

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        return torch.binomial(torch.full_like(z, self.trials), z.sigmoid(), generator)

    def misfit(self, rows: pd.DataFrame) -> str | None:
        if not (few := metrics.undercovered(rows, _LEAST_COVERAGE)):
            return None
        return (
            f"{few} shares, which vary more than independent trials would. For intervals that "
            "hold, model the successes as likelihood=negative_binomial with the trials as "
            "data.exposure."
        )
