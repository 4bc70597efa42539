"""Times whose hazard is a power of the time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ldr.likelihoods.base import Targets, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import normal_strata
from ldr.likelihoods.times import Times, error

_LARGEST_ERROR = 35.0
_POINTS, _STEPS = 96, 10


@dataclass(frozen=True)
class Weibull(Times):
    """exp(e) is exponential, and is the cumulative hazard. The shape is 1 / (scale noise)."""

    name, title, guesses, trust_radius = "weibull", "Weibull", True, 4.0

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        e = error(z, targets)
        return targets.extras[0] * e - _hazard(e)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        event, gain = targets.extras
        return gain * (_hazard(error(z, targets)) - event)

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.extras[1].square() * _hazard(error(z, targets))

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        return -targets.extras[1] * self.curvature(z, targets)

    def guess(self, z: Tensor, targets: Targets) -> Tensor:
        """As for a Poisson count of events, whose mean is the cumulative hazard."""
        event, gain = targets.extras
        e = (event + error(z, targets).clamp(min=-_LARGEST_ERROR).sigmoid()).log()
        return targets.value - e / gain.clamp(min=1e-12)  # which is zero in an idle lane

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """By Newton's method within a bracket, for a mixture over strata of the logit."""
        scores = logits.mean.new_tensor(normal_strata(len(logits.mean), _POINTS)).unsqueeze(-1)
        z = torch.addcmul(logits.mean, logits.variance.sqrt(), scores).flatten(0, 1)
        noise = weights["noise"].repeat(len(scores)).unsqueeze(1)
        return self.observed(torch.stack([_quantile(z, noise, level) for level in levels]))

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        """With no censoring."""
        hazard = torch.empty_like(z).exponential_(generator=generator)
        return z + weights["noise"].view(-1, 1) * hazard.log()

    def _log_moment(self, power: Tensor) -> Tensor:
        return (1 + power).lgamma()


def _hazard(e: Tensor) -> Tensor:
    return e.clamp(max=_LARGEST_ERROR).exp()


def _quantile(z: Tensor, noise: Tensor, level: float) -> Tensor:
    """Of z + noise e, where the first axis runs over equally likely components."""
    each = z + noise * math.log(-math.log1p(-level))
    low, high, x = each.amin(0), each.amax(0), each.mean(0)
    for _ in range(_STEPS):
        hazard = _hazard((x - z) / noise)
        survival = (-hazard).exp()
        excess, density = 1 - level - survival.mean(0), (survival * hazard / noise).mean(0)
        low, high = x.where(excess < 0, low), high.where(excess < 0, x)
        newton = x - excess / density
        x = newton.where((newton >= low) & (newton <= high), (low + high) / 2)
    return x
