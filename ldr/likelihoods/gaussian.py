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
from ldr.likelihoods.base import Positive, Targets, Weights, WithScikitLearn, by_row
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

NOISE = Positive(0.7, 1.5, floor=1e-4)


@dataclass(frozen=True)
class Gaussian(WithScikitLearn):
    """Numeric labels with normal noise: (y - centre) / scale ~ N(z, noise^2), for the logit z.

    A row's weight multiplies its precision.

    Args:
        centre: A typical label, which is subtracted from all of them.
        scale: The labels' typical spread, by which they are then divided.
    """

    centre: float = 0.0
    scale: float = 1.0

    name, quadratic, training_steps = "gaussian", True, 2400
    logit_name, ratio_name = "the label's units", None
    without_signal: ClassVar = {"noise": 1.0}
    saved_as: ClassVar[tuple[str, str] | None] = "real", "NumericLabel"

    def __post_init__(self) -> None:
        if not (math.isfinite(self.centre) and 0 < self.scale < math.inf):
            raise LDRError(f"centre must be finite, and scale above zero; got {self}.")

    @property
    def parameters(self) -> dict[str, Positive]:
        return {"noise": NOISE}

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        numbers = cls().numbers(labels)
        labels.require_variety()
        return cls(float(numbers.mean()), float(numbers.std()))

    def standardise(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return (labels - extras.get("centre", self.centre)) / self._scale(extras)

    def observed(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return extras.get("centre", self.centre) + self._scale(extras) * labels

    @property
    def logit_scale(self) -> float:
        return self.scale

    @property
    def logit_centre(self) -> float:
        return self.centre

    @property
    def rising(self) -> str:
        return "the typical value"

    def describe(self, labels: np.ndarray) -> str:
        return f"Gaussian; mean {self.centre:.4g}, s.d. {self.scale:.4g}"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        # The heads' condition number grows as 1 / noise^2, past what float32 can factorise.
        noise = by_row(weights["noise"], labels)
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

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        mean, std = self._with_noise(logits, weights).moments()
        return self.observed(mean), self.scale * std

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        return self.observed(self._with_noise(logits, weights).quantiles(levels))

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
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

    def linear_baseline(self) -> Any:
        from sklearn.linear_model import Ridge

        return Ridge(tol=1e-6)

    def tree_baseline(self) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor()

    def baseline_losses(
        self, labels: np.ndarray, means: np.ndarray, rmse: float, extras: Extras = NO_EXTRAS
    ) -> np.ndarray:
        noise = max(rmse, NOISE.floor)
        squares = ((labels - means) / noise) ** 2
        scale = np.asarray(self._scale(extras))
        return squares / 2 + np.log(math.sqrt(2 * math.pi) * scale * noise)

    def _scale(self, extras: Extras) -> Tensor | float:
        """A task with units of its own has them among its rows' extras."""
        return extras.get("scale", self.scale)

    def _with_noise(self, logits: NormalMixture, weights: Weights) -> NormalMixture:
        """The distribution of the standardised label."""
        return replace(logits, variance=logits.variance + self.dispersion(weights))
