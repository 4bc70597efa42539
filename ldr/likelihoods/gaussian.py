"""Numeric labels with one noise level for all tasks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ldr.errors import LDRError
from ldr.likelihoods import calibration
from ldr.likelihoods.base import Likelihood, LogNormal, Targets, Weights
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.data.table import Table


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """(y - centre) / scale ~ N(z, noise^2). A row's weight is its precision."""

    centre: float = 0.0
    scale: float = 1.0

    name, quadratic = "gaussian", True
    logit_name, logit_unit = "predictions", ", here in units of the noise"
    parameters: ClassVar = {"noise": LogNormal(0.7, 1.5, floor=1e-4)}
    without_signal: ClassVar = {"noise": 1.0}
    saved_as = "real", "NumericLabel"

    def __post_init__(self) -> None:
        if not (math.isfinite(self.centre) and 0 < self.scale < math.inf):
            raise LDRError(f"centre must be finite, and scale above zero; got {self}.")

    @classmethod
    def fit(cls, table: Table, column: str, positive: str | None) -> Self:
        labels = super().fit(table, column, positive).encode(table, column)
        return cls(float(labels.mean()), float(labels.std()))

    def standardise(self, labels: Any) -> Any:
        return (labels - self.centre) / self.scale

    def unstandardise(self, labels: Any) -> Any:
        return self.centre + self.scale * labels

    def base_logit(self, labels: np.ndarray) -> float:
        return 0.0  # the labels are centred already

    def describe(self, labels: np.ndarray) -> str:
        return f"Gaussian; mean {self.centre:.4g}, s.d. {self.scale:.4g}"

    def targets(self, labels: Tensor, mask: Tensor, weights: Weights) -> tuple[Targets, Tensor]:
        # The heads' condition number grows as 1 / noise^2, past what float32 can factorise.
        noise = weights["noise"].double().view(-1, *[1] * labels.ndim)
        constant = -mask * torch.log(math.sqrt(2 * math.pi) * self.scale * noise)
        return Targets(labels, mask / noise.square()), constant

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        return -0.5 * (targets.value - z).square()

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value - z

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        return torch.ones_like(z)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        return torch.zeros_like(z)

    def moments(self, logits: NormalMixture, weights: Weights) -> tuple[Tensor, Tensor]:
        mean, std = self._with_noise(logits, weights).moments()
        return self.unstandardise(mean), self.scale * std

    def quantiles(
        self, logits: NormalMixture, weights: Weights, levels: tuple[float, ...]
    ) -> Tensor:
        return self.unstandardise(self._with_noise(logits, weights).quantiles(levels))

    def log_density(self, logits: NormalMixture, weights: Weights, labels: Tensor) -> Tensor:
        variance = self._with_noise(logits, weights).variance
        squares = (labels - logits.mean).square() / variance
        return -0.5 * (squares + torch.log(2 * math.pi * variance)) - math.log(self.scale)

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        return torch.normal(z, self.dispersion(weights).sqrt().expand_as(z), generator=generator)

    def dispersion(self, weights: Weights) -> Tensor:
        return weights["noise"].square().view(-1, 1)

    def flipped(self, labels: Tensor) -> Tensor:
        return -labels

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_normal_intervals(rows)

    def linear_baseline(self, rows: int) -> Any:
        from sklearn.linear_model import Ridge

        return Ridge(tol=1e-6)

    def tree_baseline(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor()

    def baseline_losses(self, labels: np.ndarray, means: np.ndarray, rmse: float) -> np.ndarray:
        noise = max(rmse, self.parameters["noise"].floor)
        squares = ((labels - means) / noise) ** 2
        return squares / 2 + math.log(math.sqrt(2 * math.pi) * self.scale * noise)

    def _with_noise(self, logits: NormalMixture, weights: Weights) -> NormalMixture:
        """The distribution of the standardised label."""
        return replace(logits, variance=logits.variance + self.dispersion(weights))
