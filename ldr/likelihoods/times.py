"""Positive labels, such as times, of which some may be known only to exceed their value."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ldr.errors import LDRError
from ldr.likelihoods import calibration, metrics
from ldr.likelihoods.base import Likelihood, Positive, Targets, Weights, by_row
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

_MOST_POOLED_ROWS = 20_000
_FEWEST_EVENTS = 10
LARGEST_EXPONENT = 300.0  # whose exponential can still be squared


@dataclass(frozen=True)
class Times(Likelihood):
    """An accelerated failure time model: (log y - centre) / scale = z + noise e.

    A subclass gives the distribution of e. A row's extras are its event, which is zero if it is
    censored, and 1 / noise.
    """

    centre: float = 0.0
    scale: float = 1.0
    events: float = 1.0
    """The share of the training labels that were not censored."""

    title: ClassVar[str]
    takes, metric, scores_cdf = "event", "concordance", True
    logit_name, ratio_name = "log units", "ratio of medians"
    without_signal: ClassVar = {"noise": 1.0}

    @property
    def parameters(self) -> dict[str, Positive]:
        return {"noise": Positive(0.7, 1.5, floor=1e-3)}

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        """Censored times understate the true ones, so the units are those of a pooled fit."""
        from scipy.optimize import minimize

        logs = cls().encode(labels)
        labels.require_variety()
        event = labels.extras.get("event", torch.ones_like(logs))
        if not event.any():
            raise LDRError(
                f"{labels.location}: every training time is censored; there is nothing to learn. "
                "In the column that data.event names, 1 is an event and 0 is censored."
            )
        centre, scale = float(logs.mean()), float(logs.std())
        some = np.random.default_rng(0).permutation(len(logs))[:_MOST_POOLED_ROWS]
        rows, extras, plain = (logs[some] - centre) / scale, {"event": event[some]}, cls()

        def loss(point: np.ndarray) -> float:
            noise = {"noise": torch.tensor(point[1:]).exp()}
            targets, constant = plain.targets(rows, torch.ones_like(rows), noise, extras)
            fit = plain.log_prob(torch.full_like(rows, point[0]), targets) + constant
            return float(point @ point / 50 - fit.sum())  # a weak prior keeps the fit finite

        shift, log_stretch = minimize(loss, [0.1, 0.1], method="Nelder-Mead").x.round(2).tolist()
        return cls(centre + scale * shift, scale * math.exp(log_stretch), float(event.mean()))

    @property
    def support(self) -> str:
        return "a number above zero"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return (labels > 0) & labels.isfinite()

    def standardise(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return (labels.log() - self.centre) / self.scale

    def observed(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return (self.centre + self.scale * labels).clamp(max=LARGEST_EXPONENT).exp()

    @property
    def logit_scale(self) -> float:
        return self.scale

    @property
    def logit_centre(self) -> float:
        return self.centre

    def describe(self, labels: np.ndarray) -> str:
        return self.title + f"; {1 - self.events:.1%} censored" * (self.events < 1)

    @property
    def prediction(self) -> str:
        return "the median"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        # As for a Gaussian, the heads' condition number grows as 1 / noise^2.
        noise, mask = by_row(weights["noise"], labels), mask.double()
        event = extras.get("event", torch.ones_like(mask))
        log_slope = (self.scale * noise).log() + self.centre + self.scale * labels.double()  # dy/de
        return Targets(labels, mask, (event, 1 / noise)), -mask * event * log_slope

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        """The median, and the standard deviation."""
        mean, variance = self.centre + self.scale * logits.mean, self.scale**2 * logits.variance
        noise = self.scale * weights["noise"].view(-1, 1)
        first, second = (
            (k * mean + k**2 * variance / 2 + self._log_moment(k * noise)).logsumexp(0)
            - math.log(len(mean))
            for k in (1, 2)
        )
        spread = (second / 2).clamp(max=LARGEST_EXPONENT).exp()
        std = spread * (-(2 * first - second).expm1()).clamp(min=0).sqrt()
        return self.quantiles(logits, weights, (0.5,))[0], std

    def cdf(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        censored = {"event": torch.zeros_like(labels)}
        return 1 - self.log_density(logits, weights, labels, censored).exp().mean(0)

    def information(self, z: Tensor, weights: Weights) -> Tensor:
        """A censored row is taken to hold none."""
        return (self.events / weights["noise"].square().view(-1, 1)).expand_as(z)

    def shortage(self, rows: float, base_logit: float) -> str | None:
        if rows * self.events >= _FEWEST_EVENTS:
            return None
        return f"it takes about {_FEWEST_EVENTS} times that are not censored, and the run has fewer"

    def scores(self, rows: pd.DataFrame) -> metrics.Scores:
        return metrics.of_times(rows)

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_cdf(rows)

    @abstractmethod
    def _log_moment(self, power: Tensor) -> Tensor:
        """log E exp(power e)."""


def error(z: Tensor, targets: Targets) -> Tensor:
    """The e that a row's label implies."""
    return (targets.value - z) * targets.extras[1]
