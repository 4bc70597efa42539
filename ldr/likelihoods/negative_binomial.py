"""Counts that vary more than a Poisson's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from scipy import special
from torch import Tensor

from ldr.likelihoods.base import Positive, Targets, Weights, by_row
from ldr.likelihoods.binomial import Trials
from ldr.likelihoods.discrete import below_logit_beta
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.poisson import Poisson, rate

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class NegativeBinomial(Trials, Poisson):
    """y has the mean m = exp(z) exposure, and the variance m + m^2 / `size`.

    It is the number of successes before `size` failures, at the odds m / size.
    """

    name = "negative_binomial"
    solver_steps = 2  # after the guess, which is nearly as good as a step

    @property
    def parameters(self) -> dict[str, Positive]:
        return {"size": Positive(5.0, 2.0, floor=0.01)}

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        size, mask, counts = by_row(weights["size"], labels), mask.double(), labels.double()
        constant = mask * ((counts + size).lgamma() - size.lgamma() - (counts + 1).lgamma())
        shift = self._log_exposure(mask, extras) - size.log()
        return Targets(labels, mask, (shift, size)), constant

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        size = weights["size"].view(-1, 1).numpy()
        levels = torch.rand(z.shape, generator=generator, dtype=torch.float64).numpy()
        return torch.poisson(
            rate(z) * z.new_tensor(special.gammaincinv(size, levels) / size), generator
        )

    def information(self, z: Tensor, weights: Weights) -> Tensor:
        return 1 / (1 / rate(z) + self._overdispersion(weights))

    def misfit(self, rows: pd.DataFrame) -> None:
        return None

    def _overdispersion(self, weights: Weights) -> Tensor:
        return 1 / weights["size"].view(-1, 1)

    def _cdf(self, weights: Weights, count: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """At the draws' median size."""
        size = weights["size"].median()
        return below_logit_beta(count + 1, size.expand_as(count), mean - size.log(), std)
