"""The posterior predictive distribution."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ldr.errors import LDRError, check_level
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.extras import Extras, from_tensors
from ldr.likelihoods.mixture import NormalMixture


@dataclass(frozen=True, repr=False)
class Predictive:
    """What is known of some rows' labels, with the heads and the shared weights averaged out.

    Every result has one entry for each row, in the label's units. `mean`, `std` and `interval`
    describe the label itself, but for binary labels they describe the probability of a one, and
    for successes their share of the trials. For levels and classes `mean` is the number of the most
    probable one; the `std` and `interval` of a class are those of its probability.
    """

    likelihood: Likelihood
    logits: NormalMixture
    weights: Weights
    dtype: torch.dtype = torch.float64
    """Of the results."""
    extras: Extras = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Predictive({self.likelihood}, rows={self.logits.mean.shape[1]})"

    @property
    def mean(self) -> Tensor:
        """The prediction for each row."""
        return self._moments[0].to(self.dtype)

    @property
    def std(self) -> Tensor:
        """The standard deviation of each prediction."""
        return self._moments[1].to(self.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each row's central interval with the probability `level`."""
        check_level(level)
        levels = (1 - level) / 2, (1 + level) / 2
        ends = self.likelihood.quantiles(self.logits, self.weights, levels, self.extras)
        lower, upper = ends.to(self.dtype).unbind()
        return lower, upper

    @property
    def probabilities(self) -> Tensor:
        """The probability of each level or class: [rows, levels]. For other labels, [rows, 0]."""
        return self.likelihood.probabilities(self.logits, self.weights).T.to(self.dtype)

    def log_prob(self, labels: Tensor, event: Tensor | None = None) -> Tensor:
        """The log probability, or log density, of each row's label. That of a NaN is NaN.

        Where `event` is zero, it is the probability that a time lies beyond the label.
        """
        mean, likelihood = self.logits.mean, self.likelihood
        if not isinstance(labels, Tensor):
            raise LDRError(f"labels must be a tensor; got {type(labels).__name__}.")
        if labels.shape != mean.shape[1:2]:
            raise LDRError(f"labels must have the shape [{mean.shape[1]}]; got {[*labels.shape]}.")
        labels = labels.detach().to(mean)
        extras = {**self.extras, **from_tensors(likelihood, labels, event=event)}
        likelihood.check(labels, extras)
        missing = labels.isnan()
        encoded = likelihood.standardise(labels, extras).masked_fill(missing, 0)
        return replace(self, extras=extras).log_density(encoded).masked_fill(missing, torch.nan)

    def log_density(self, encoded: Tensor) -> Tensor:
        """`log_prob` of labels that have been checked and encoded."""
        each = self.likelihood.log_density(self.logits, self.weights, encoded, self.extras)
        return (torch.logsumexp(each, dim=0) - math.log(len(each))).to(self.dtype)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self.likelihood.moments(self.logits, self.weights, self.extras)
