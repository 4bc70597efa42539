"""The one predictive integral (Baxter eq. 45).

Under each draw of the shared weights a row's logit is normal, so over draws it is an equal
mixture of normals. Every function here takes that mixture, with draws on the first axis.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ldr.inference.kernels import cpu
from ldr.inference.quadrature import FINE, average, normal_points

_TAIL = 0.05
_BISECTIONS = 34


class Mixture(NamedTuple):
    """Over the logit for Bernoulli labels, and over the label itself for Gaussian ones."""

    likelihood: str
    mean: Float[Tensor, "draws rows"]
    variance: Float[Tensor, "draws rows"]
    compiled: bool = False
    """Whether the CPU kernels integrate it."""


def log_density(mixture: Mixture, labels: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    """log p(label), in log space throughout so that a confident mistake stays finite."""
    likelihood, mean, variance, compiled = mixture
    if likelihood == "gaussian":
        each = -0.5 * ((labels - mean).square() / variance + torch.log(2 * math.pi * variance))
    elif compiled:
        each = cpu.predictive.log_mean_sigmoid(mean * (2 * labels - 1), variance)
    else:
        z, weights = normal_points(mean * (2 * labels - 1), variance, FINE)
        each = torch.logsumexp(logsigmoid(z) + weights.log().view(-1, 1, 1), dim=0)
    return torch.logsumexp(each, dim=0) - math.log(len(each))


def moments(mixture: Mixture) -> tuple[Float[Tensor, " rows"], Float[Tensor, " rows"]]:
    """The mean and standard deviation of the probability, or of the label."""
    likelihood, mean, variance, compiled = mixture
    if likelihood == "bernoulli" and compiled:
        centre, std = cpu.predictive.sigmoid_moments(mean, variance)
        return centre, std
    if likelihood == "bernoulli":
        z, weights = normal_points(mean, variance, FINE)
        probability = z.sigmoid_()
        mean = average(probability, weights)
        variance = average(probability.sub_(mean).square_(), weights)
    centre = mean.mean(0)
    return centre, (variance + (mean - centre).square()).mean(0).sqrt()


def interval(mixture: Mixture) -> tuple[Float[Tensor, " rows"], Float[Tensor, " rows"]]:
    """The central 90% interval of the probability, or of the label."""
    levels = _TAIL, 1 - _TAIL
    if mixture.compiled:
        lower, upper = cpu.predictive.quantiles(mixture.mean, mixture.variance, levels)
    else:
        lower, upper = (_quantile(mixture, level) for level in levels)
    if mixture.likelihood == "bernoulli":
        return lower.sigmoid(), upper.sigmoid()
    return lower, upper


def _quantile(mixture: Mixture, level: float) -> Tensor:
    """A mixture's quantile lies between those of its components."""
    std = mixture.variance.sqrt().clamp(min=1e-30)
    each = mixture.mean + std * torch.special.ndtri(std.new_tensor(level))
    low, high = each.amin(0), each.amax(0)
    for _ in range(_BISECTIONS if len(each) > 1 else 0):
        middle = (low + high) / 2
        below = torch.special.ndtr((middle - mixture.mean) / std).mean(0) < level
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return (low + high) / 2
