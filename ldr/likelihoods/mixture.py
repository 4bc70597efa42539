"""The distribution of a row's logit, and the integrals over it that likelihoods need."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ldr.likelihoods.quadrature import FINE, average, log_average, normal_points

BISECTIONS = 34


@dataclass(frozen=True)
class NormalMixture:
    """For each row, an equal mixture of one normal for each draw of the shared weights (eq. 45).

    Where a task has a head for each class, a last axis runs over those.
    """

    mean: Float[Tensor, "draws *rows"]
    variance: Float[Tensor, "draws *rows"]

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each row's mean and standard deviation, by the law of total variance."""
        centre = self.mean.mean(0)
        return centre, (self.variance + (self.mean - centre).square()).mean(0).sqrt()

    def sigmoid_moments(self) -> tuple[Tensor, Tensor]:
        """The `moments` of sigmoid(z)."""
        z, weights = normal_points(self.mean, self.variance, FINE)
        probability = z.sigmoid_()
        mean = average(probability, weights)
        return NormalMixture(mean, average(probability.sub_(mean).square_(), weights)).moments()

    def log_mean_sigmoid(self) -> Float[Tensor, "draws rows"]:
        """log E sigmoid(z) under each draw. It stays finite for a confident mistake."""
        z, weights = normal_points(self.mean, self.variance, FINE)
        return log_average(logsigmoid(z), weights)

    def quantiles(self, levels: tuple[float, ...]) -> Float[Tensor, "levels rows"]:
        """By bisection, as a mixture's quantile lies between those of its components."""
        std = self.variance.sqrt().clamp(min=1e-30)
        level = std.new_tensor(levels).view(-1, 1, 1)
        each = self.mean + std * torch.special.ndtri(level)
        low, high = each.aminmax(dim=1, keepdim=True)
        for _ in range(BISECTIONS if (high > low).any() else 0):
            middle = (low + high) / 2
            below = torch.special.ndtr((middle - self.mean) / std).mean(1, keepdim=True) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return (low + high).squeeze(1) / 2
