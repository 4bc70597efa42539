"""Two-valued labels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ldr.errors import LDRError, listing
from ldr.likelihoods import calibration, metrics
from ldr.likelihoods.base import Targets, Weights, WithScikitLearn
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

PAPER_TO_LOGIT = 2.0
"""Baxter's output unit is (1 + tanh z) / 2 = sigmoid(2z). All else here works in logits."""

_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
_FEWEST_OF_A_LABEL = 10


@dataclass(frozen=True)
class Bernoulli(WithScikitLearn):
    """P(y | z) = sigmoid((2y - 1) z), where the `positive` label is y = 1."""

    negative: str = "0"
    positive: str = "1"

    name, binary, ordered, metric = "bernoulli", True, False, "auc"
    discrete, affordable_steps = True, 2600
    pseudo_labels = 0.0, 1.0
    saved_as = "binary", "BinaryLabel"

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        """A sample with one value still fits, if that is half of a usual pair such as yes, no."""
        table, column, positive = labels.table, labels.column, labels.positive
        values, where = table.distinct(column), labels.location
        if len(values) > 2:
            raise LDRError(
                f"{where}: likelihood=bernoulli and data.positive need two label values, "
                f"but there are {len(values):,}: {listing(values)}."
            )
        if not table.numbers(column)[1].any():
            values.sort(key=float)
        order = [table.spelling(level) for level in labels.order or ()]
        order = order if len(order) == 2 else [level for level in order if level in values]
        pair = next((pair for pair in (order, *_PAIRS) if set(values) <= set(pair)), values)
        if len(pair) < 2:
            labels.require_variety()
        chosen = pair[1] if positive is None else table.spelling(positive)
        if chosen not in pair:
            raise LDRError(
                f"{where}: data.positive is {positive!r}, but the labels are {listing(pair)}."
            )
        return cls(pair[1 - pair.index(chosen)], chosen)

    def numbers(self, labels: Labels) -> np.ndarray:
        known = [self.negative, self.positive]
        return labels.places(known, f"is not one of the two training labels, {listing(known)}.")

    @property
    def support(self) -> str:
        return "0 or 1"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return (labels == 0) | (labels == 1)

    def base_logit(self, labels: np.ndarray, extras: Extras = NO_EXTRAS) -> float:
        return log_odds(labels, 1, extras)

    def describe(self, labels: np.ndarray) -> str:
        return f"Bernoulli; {self.positive!r} is positive ({labels.mean():.1%} of rows)"

    @property
    def prediction(self) -> str:
        return f"the probability that the label is {self.positive!r}"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        return Targets(labels, mask), torch.zeros_like(mask)

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        return logsigmoid((2 * targets.value - 1) * z)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return (2 * targets.value - 1) * _other_label(z, targets)

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        other = _other_label(z, targets)
        return other * (1 - other)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        other = _other_label(z, targets)
        return (2 * targets.value - 1) * other * (1 - other) * (2 * other - 1)

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z * (1 + 0.35 * variance).rsqrt()

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        return logits.sigmoid_moments()

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        return logits.quantiles(levels).sigmoid()

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        return replace(logits, mean=logits.mean * (2 * labels - 1)).log_mean_sigmoid()

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        return torch.bernoulli(z.sigmoid(), generator=generator)

    def flipped(self, labels: Tensor) -> Tensor:
        return 1 - labels

    def shortage(self, rows: float, base_logit: float) -> str | None:
        if rows / (1 + math.exp(abs(base_logit))) >= _FEWEST_OF_A_LABEL:
            return None
        return f"it takes about {_FEWEST_OF_A_LABEL} rows of the rarer label, and the run has fewer"

    def scores(self, rows: pd.DataFrame) -> metrics.Scores:
        return metrics.of_probabilities(rows)

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_probabilities(rows)

    def linear_baseline(self) -> Any:
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(solver="newton-cg", tol=1e-5)

    def tree_baseline(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        return HistGradientBoostingClassifier()

    def baseline_losses(
        self, labels: np.ndarray, means: np.ndarray, rmse: float, extras: Extras = NO_EXTRAS
    ) -> np.ndarray:
        return -np.log(np.where(labels == 1, means, 1 - means).clip(1e-12))


def _other_label(z: Tensor, targets: Targets) -> Tensor:
    """The probability of the label that did not occur, which keeps its digits when it is tiny."""
    return (-((2 * targets.value - 1) * z)).sigmoid()


def log_odds(successes: np.ndarray, trials: Any, extras: Extras) -> float:
    """Over all the weighted rows, with one more success and one more failure."""
    weight = np.asarray(extras.get("weight", 1.0))
    sides = successes, np.asarray(trials) - successes
    yes, no = (float(np.sum(weight * side, dtype=np.float64)) for side in sides)
    return math.log((yes + 1) / (no + 1))
