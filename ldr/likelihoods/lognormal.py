"""Positive amounts or times whose logarithm is normal."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ldr.likelihoods.base import Targets, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.times import Times, error

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class LogNormal(Times):
    """The error e is standard normal, so a censored row has the probability Phi(-e)."""

    name, title = "lognormal", "log-normal"

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        e, event = error(z, targets), targets.extras[0]
        return event * (-0.5 * e.square() - _LOG_ROOT_TWO_PI) + (1 - event) * _tail(e)[0]

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        e, (event, gain) = error(z, targets), targets.extras
        return gain * (event * e + (1 - event) * _tail(e)[1])

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        e, (event, gain) = error(z, targets), targets.extras
        hazard = _tail(e)[1]
        return gain.square() * (event + (1 - event) * (hazard * (hazard - e)).clamp(0, 1))

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        e, (event, gain) = error(z, targets), targets.extras
        hazard = _tail(e)[1]
        bend = hazard * (1 - (hazard - e) * (2 * hazard - e))
        return gain * gain.square() * (1 - event) * bend

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        return self.observed(_with_noise(logits, weights).quantiles(levels))

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        std = _with_noise(logits, weights).variance.sqrt()
        e, event = (labels - logits.mean) / std, extras.get("event", torch.ones_like(labels))
        log_slope = (self.scale * std).log() + self.centre + self.scale * labels
        density = -0.5 * e.square() - _LOG_ROOT_TWO_PI - log_slope
        return density.where(event == 1, torch.special.log_ndtr(-e))

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        """With no censoring."""
        return torch.normal(z, weights["noise"].view(-1, 1).expand_as(z), generator=generator)

    def _log_moment(self, power: Tensor) -> Tensor:
        return power.square() / 2


def _with_noise(logits: NormalMixture, weights: Weights) -> NormalMixture:
    return replace(logits, variance=logits.variance + weights["noise"].square().view(-1, 1))


def _tail(e: Tensor) -> tuple[Tensor, Tensor]:
    """log Phi(-e) and the hazard phi(e) / Phi(-e), both exact far into either tail."""
    left = e < 0
    ratio = torch.special.erfcx((-e).where(left, e) * math.sqrt(0.5)) / 2  # Phi(-|e|) exp(e^2 / 2)
    half_square = 0.5 * e.square()
    height = (-half_square).exp()
    bulk = (1 - ratio * height).where(left, ratio)
    log_tail = bulk.log() - torch.zeros_like(e).where(left, half_square)
    return log_tail, height.where(left, 1) / (math.sqrt(2 * math.pi) * bulk)
