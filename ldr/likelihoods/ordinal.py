"""Ordered levels, such as ratings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ldr.errors import listing
from ldr.likelihoods import metrics
from ldr.likelihoods.base import Positive, Targets, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.levels import Levels
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

_FAR = 1e4  # stands for the infinite cut points beyond the first and last levels


@dataclass(frozen=True)
class Ordinal(Levels):
    """The cumulative logit: P(y <= k) = sigmoid(cut_k - z). The `gaps` between cuts are learned.

    Between the cuts a and b, the probability is sigmoid(z - a) sigmoid(b - z) (1 - exp(a - b)).
    Those two are a row's extras.
    """

    name = "ordinal"

    @cached_property
    def _base_cuts(self) -> np.ndarray:
        """Those that give the levels their `shares` at a logit of zero."""
        return special.logit(np.cumsum(self.shares)[:-1])

    @property
    def parameters(self) -> dict[str, Positive]:
        return {"gaps": Positive(tuple(np.diff(self._base_cuts).tolist()), 1.0)}

    def cuts(self, weights: Weights) -> Tensor:
        """[c, levels - 1]. The intercept moves them all, so the most central one stays fixed."""
        cuts = pad(weights["gaps"].cumsum(-1), (1, 0))
        fixed = int(np.abs(self._base_cuts).argmin())
        return cuts - cuts[:, fixed, None] + float(self._base_cuts[fixed])

    @classmethod
    def _found(cls, labels: Labels) -> Sequence[str]:
        if labels.words.any():
            problem = (
                "is not a number, so likelihood=ordinal cannot tell the order of "
                f"{listing(super()._found(labels))}. List them from lowest to highest, as in "
                "data.levels=[low,medium,high]."
            )
            labels.table.refuse(labels.column, labels.words, problem)
        return super()._found(labels)

    def describe(self, labels: np.ndarray) -> str:
        return f"ordinal, with {len(self.levels)} levels: {listing(self.levels)}"

    @property
    def prediction(self) -> str:
        return "the most probable level"

    @property
    def rising(self) -> str:
        return f"the chance of a higher level, from {self.levels[0]!r} up to {self.levels[-1]!r}"

    def named(self, column: str, values: np.ndarray) -> np.ndarray:
        return super().named("prediction" if column in ("lower", "upper") else column, values)

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        cuts = pad(pad(self.cuts(weights).to(mask.dtype), (1, 0), value=-_FAR), (0, 1), value=_FAR)
        by_level = torch.stack([cuts[:, :-1], cuts[:, 1:], (-(-cuts.diff()).expm1()).log()])
        by_row = by_level.gather(2, labels.long().flatten().expand(3, len(cuts), -1))
        below, above, constant = by_row.view(3, len(cuts), *labels.shape)
        return Targets(labels, mask, (below, above)), mask * constant

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        below, above = targets.extras
        return logsigmoid(z - below) + logsigmoid(above - z)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        lower, higher = _other_levels(z, targets)
        return lower - higher

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        lower, higher = _other_levels(z, targets)
        return lower * (1 - lower) + higher * (1 - higher)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        lower, higher = _other_levels(z, targets)
        return higher * (1 - higher) * (1 - 2 * higher) - lower * (1 - lower) * (1 - 2 * lower)

    def probabilities(self, logits: NormalMixture, weights: Weights) -> Tensor:
        beyond = [
            replace(logits, mean=logits.mean - cut[:, None]).sigmoid_moments()[0]
            for cut in self.cuts(weights).T
        ]
        one = torch.ones_like(beyond[0])
        return (-torch.stack([one, *beyond, 0 * one]).diff(dim=0)).clamp(min=0)

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        """The number of the most probable level, and the standard deviation in levels."""
        chances = self.probabilities(logits, weights)
        numbers = torch.arange(len(chances)).to(chances).unsqueeze(1)
        variance = (chances * (numbers - (chances * numbers).sum(0)).square()).sum(0)
        return chances.argmax(0).to(chances), variance.sqrt()

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        cdf = self.probabilities(logits, weights).cumsum(0)[:-1]
        return torch.stack([(cdf < level).sum(0) for level in levels]).to(cdf)

    def flipped(self, labels: Tensor) -> Tensor:
        return len(self.levels) - 1 - labels

    def scores(self, rows: pd.DataFrame) -> metrics.Scores:
        return metrics.of_levels(rows, self._probability_columns)


def _other_levels(z: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """The probabilities of a lower level than the row's, and of a higher one."""
    below, above = targets.extras
    return (below - z).sigmoid(), (z - above).sigmoid()
