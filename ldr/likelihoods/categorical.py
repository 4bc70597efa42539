"""Three or more classes within each task."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ldr.errors import listing
from ldr.likelihoods import metrics
from ldr.likelihoods.base import Targets, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.levels import Levels
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import normal_cloud
from ldr.likelihoods.recordable import is_uncertain, sample_quantiles

if TYPE_CHECKING:
    import pandas as pd

_POINTS, _NUMBERS = 512, 1 << 19


@dataclass(frozen=True)
class Categorical(Levels):
    """P(y = k) = softmax(z)_k, with a head for each class in each task.

    The formulas take logits [..., tasks * classes, m], and a row's value is one under the head of
    its class. `curvature` is the diagonal of the Hessian. `inference.softmax` couples the heads.
    """

    name, ordered, solver_steps = "categorical", False, 4

    @property
    def outputs(self) -> int:
        return len(self.levels)

    def describe(self, labels: np.ndarray) -> str:
        return f"categorical, with {len(self.levels):,} classes: {listing(self.levels)}"

    @property
    def prediction(self) -> str:
        return "the most probable class"

    @property
    def rising(self) -> str:
        return f"the chance of a class, against that of {self.levels[self._commonest]!r}"

    def contrasts(self) -> dict[str, np.ndarray]:
        """Each other class against the commonest."""
        each, reference = np.eye(self.outputs), self._commonest
        return {x: each[i] - each[reference] for i, x in enumerate(self.levels) if i != reference}

    @property
    def _commonest(self) -> int:
        return int(np.argmax(self.shares))

    @property
    def base_logits(self) -> np.ndarray:
        """Those that give the classes their `shares`. They add up to zero."""
        return np.log(self.shares) - np.log(self.shares).mean()

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        classes = torch.arange(self.outputs, device=labels.device).unsqueeze(1)
        chosen = (labels.unsqueeze(1) == classes).flatten(0, 1).to(mask.dtype)
        mask = mask.repeat_interleave(self.outputs, 0)
        return Targets(chosen, mask), torch.zeros_like(mask)

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        by_class = z.unflatten(-2, (-1, self.outputs))
        return targets.value * by_class.log_softmax(-2).flatten(-3, -2)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value - self._softmax(z)

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        chance = self._softmax(z)
        return chance * (1 - chance)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        return self.curvature(z, targets) * (1 - 2 * self._softmax(z))

    def _softmax(self, z: Tensor) -> Tensor:
        return z.unflatten(-2, (-1, self.outputs)).softmax(-2).flatten(-3, -2)

    def probabilities(self, logits: NormalMixture, weights: Weights) -> Tensor:
        return torch.cat([x.softmax(2).mean((0, 1)) for x in self._points(logits)], dim=1)

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        """The number of the most probable class, and the standard deviation of its probability."""
        parts = [
            (best, (chances - chances.mean(0)).square().mean(0).sqrt())
            for best, chances in self._leading(logits)
        ]
        best, std = map(torch.cat, zip(*parts, strict=True))
        return best.to(std), std

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """Of the most probable class's probability."""
        return torch.cat([sample_quantiles(x, levels) for _, x in self._leading(logits)], dim=1)

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        parts, start = [], 0
        for z in self._points(logits):
            rows = torch.arange(z.shape[-1], device=z.device)
            each = z.log_softmax(2)[:, :, labels[start + rows].long(), rows]
            parts.append(each.logsumexp(0) - math.log(len(each)))
            start += len(rows)
        return torch.cat(parts, dim=1)

    def _leading(self, logits: NormalMixture) -> Iterator[tuple[Tensor, Tensor]]:
        """Each row's most probable class, and that one's probability [points, rows]."""
        for z in self._points(logits):
            chances = z.softmax(2).flatten(0, 1)
            best = chances.mean(0).argmax(0)
            yield best, chances.gather(1, best.expand(len(chances), 1, -1)).squeeze(1)

    def _points(self, logits: NormalMixture) -> Iterator[Tensor]:
        """Logits [repeats, draws, classes, rows] of equal weight, for some rows at a time."""
        draws, uncertain = len(logits.mean), is_uncertain(logits.variance)
        repeats = 2 * math.ceil(_POINTS / (2 * draws)) if uncertain else 2
        cloud = logits.mean.new_tensor(normal_cloud(repeats * draws, self.outputs))
        cloud, rows = cloud.view(repeats, draws, -1, 1), max(_NUMBERS // cloud.numel(), 8)
        parts = (x.mT.contiguous().split(rows, -1) for x in (logits.mean, logits.variance.sqrt()))
        return (torch.addcmul(mean, std, cloud) for mean, std in zip(*parts, strict=True))

    def scores(self, rows: pd.DataFrame) -> metrics.Scores:
        return metrics.of_classes(rows, self._probability_columns)
