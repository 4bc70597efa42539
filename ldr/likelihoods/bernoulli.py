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
from ldr.likelihoods import calibration
from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.data.table import Table

PAPER_TO_LOGIT = 2.0
"""Baxter's output unit is (1 + tanh z) / 2 = sigmoid(2z). All else here works in logits."""

_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))
_FEWEST_OF_A_LABEL = 10


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """P(y | z) = sigmoid((2y - 1) z), where the `positive` label is y = 1."""

    negative: str = "0"
    positive: str = "1"

    name, binary, support, metric = "bernoulli", True, "0 or 1", "auc"
    pseudo_labels = 0.0, 1.0
    saved_as = "binary", "BinaryLabel"

    @classmethod
    def fit(cls, table: Table, column: str, positive: str | None) -> Self:
        """A sample with one value still fits, if that is half of a usual pair such as yes, no."""
        values, where = table.distinct(column), table.location(column)
        if len(values) > 2:
            raise LDRError(
                f"{where}: likelihood=bernoulli and data.positive need two label values, "
                f"but there are {len(values):,}: {listing(values)}."
            )
        if not table.numbers(column)[1].any():
            values.sort(key=float)
        pair = next((pair for pair in _PAIRS if set(values) <= set(pair)), values)
        if len(pair) < 2:
            raise LDRError(
                f"{where}: every training label is {values[0]!r}; there is nothing to learn."
            )
        chosen = pair[1] if positive is None else table.spelling(positive)
        if chosen not in pair:
            raise LDRError(
                f"{where}: data.positive is {positive!r}, but the labels are {listing(pair)}."
            )
        return cls(pair[1 - pair.index(chosen)], chosen)

    def encode(self, table: Table, column: str) -> np.ndarray:
        codes, values = table.factorised(column)
        known = [self.negative, self.positive]
        if (unknown := ~values.isin(known).to_numpy()).any():
            problem = f"is not one of the two training labels, {listing(known)}."
            table.refuse(column, unknown[codes], problem)
        return np.asarray(values == self.positive, np.float64)[codes]

    def supports(self, labels: Tensor) -> Tensor:
        return (labels == 0) | (labels == 1)

    def base_logit(self, labels: np.ndarray) -> float:
        positives = int(np.count_nonzero(labels))
        return math.log((positives + 1) / (len(labels) - positives + 1))

    def describe(self, labels: np.ndarray) -> str:
        return f"Bernoulli; {self.positive!r} is positive ({labels.mean():.1%} of rows)"

    @property
    def prediction(self) -> str:
        return f"the probability that the label is {self.positive!r}"

    def targets(self, labels: Tensor, mask: Tensor, weights: Weights) -> tuple[Targets, Tensor]:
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

    def moments(self, logits: NormalMixture, weights: Weights) -> tuple[Tensor, Tensor]:
        return logits.sigmoid_moments()

    def quantiles(
        self, logits: NormalMixture, weights: Weights, levels: tuple[float, ...]
    ) -> Tensor:
        return logits.quantiles(levels).sigmoid()

    def log_density(self, logits: NormalMixture, weights: Weights, labels: Tensor) -> Tensor:
        return replace(logits, mean=logits.mean * (2 * labels - 1)).log_mean_sigmoid()

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        return torch.bernoulli(z.sigmoid(), generator=generator)

    def flipped(self, labels: Tensor) -> Tensor:
        return 1 - labels

    def shortage(self, rows: float, base_logit: float) -> str | None:
        if rows / (1 + math.exp(abs(base_logit))) >= _FEWEST_OF_A_LABEL:
            return None
        return f"it takes about {_FEWEST_OF_A_LABEL} rows of the rarer label, and the run has fewer"

    def scores(self, rows: pd.DataFrame) -> tuple[dict[str, Any], dict[str, pd.Series]]:
        labels, probabilities = rows["label"], rows["prediction"]
        auc, by_task = _auc(rows.assign(task=0)).item(), _auc(rows)
        overall = {
            "auc": None if math.isnan(auc) else auc,
            "mean_task_auc": float(by_task.mean()) if by_task.count() else None,
            "tasks_with_auc": int(by_task.count()),
            "brier": float(((labels - probabilities) ** 2).mean()),
            "accuracy": float((labels == (probabilities > 0.5)).mean()),
        }
        return overall, {"auc": by_task}

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_probabilities(rows)

    def linear_baseline(self, rows: int) -> Any:
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(solver="newton-cg", tol=1e-5)

    def tree_baseline(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        return HistGradientBoostingClassifier()

    def baseline_losses(self, labels: np.ndarray, means: np.ndarray, rmse: float) -> np.ndarray:
        return -np.log(np.where(labels == 1, means, 1 - means).clip(1e-12))


def _other_label(z: Tensor, targets: Targets) -> Tensor:
    """The probability of the label that did not occur, which keeps its digits when it is tiny."""
    return (-((2 * targets.value - 1) * z)).sigmoid()


def _auc(rows: pd.DataFrame) -> pd.Series:
    """Mann and Whitney's statistic for all tasks at once. NaN where a task has one class."""
    groups = rows.groupby("task")
    positive = groups["label"].sum()
    pairs = positive * (groups.size() - positive)
    ranks = (groups["prediction"].rank() * rows["label"]).groupby(rows["task"]).sum()
    return (ranks - positive * (positive + 1) / 2) / pairs.where(pairs > 0)
