"""The posterior predictive distribution."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ldr.errors import LDRError
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.mixture import NormalMixture


@dataclass(frozen=True, repr=False)
class Predictive:
    """What is known of some rows' labels, with the heads and the shared weights averaged out.

    Every result has one entry for each row, in the label's units. For binary labels `mean`, `std`
    and `interval` describe the probability of a one, and for others the label itself.
    """

    likelihood: Likelihood
    logits: NormalMixture
    weights: Weights
    dtype: torch.dtype = torch.float64
    """Of the results."""

    def __repr__(self) -> str:
        return f"Predictive({self.likelihood}, rows={self.logits.mean.shape[1]})"

    @property
    def mean(self) -> Tensor:
        """The prediction."""
        return self._moments[0].to(self.dtype)

    @property
    def std(self) -> Tensor:
        """Its standard deviation."""
        return self._moments[1].to(self.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval that has this probability."""
        if not 0 < level < 1:
            raise LDRError(f"level must lie between 0 and 1; got {level!r}.")
        levels = (1 - level) / 2, (1 + level) / 2
        lower, upper = self.likelihood.quantiles(self.logits, self.weights, levels).to(self.dtype)
        return lower, upper

    def log_prob(self, labels: Tensor) -> Tensor:
        """The log probability, or log density, of each row's label. That of a NaN is NaN."""
        mean = self.logits.mean
        if not isinstance(labels, Tensor):
            raise LDRError(f"labels must be a tensor; got {type(labels).__name__}.")
        if labels.shape != mean.shape[1:]:
            raise LDRError(f"labels must have the shape [{mean.shape[1]}]; got {[*labels.shape]}.")
        labels = labels.detach().to(mean)
        self.likelihood.check(labels)
        encoded = self.likelihood.standardise(labels)
        each = self.likelihood.log_density(self.logits, self.weights, encoded)
        return (torch.logsumexp(each, dim=0) - math.log(len(each))).to(self.dtype)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.likelihood.moments(self.logits, self.weights)
