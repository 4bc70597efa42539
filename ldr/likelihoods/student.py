"""Numeric labels with heavy tails, and a noise level for each task."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from ldr.errors import listing
from ldr.likelihoods import calibration, units
from ldr.likelihoods.base import Positive, Targets, Weights, by_row
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.gaussian import NOISE, Gaussian
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import normal_strata, strata
from ldr.likelihoods.units import Spreads, Units

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

log = logging.getLogger(__name__)

_WIDEST_SCALE = 5.0  # times the spread within tasks; the intercepts' prior takes up the rest
_OTHER_UNITS, _TELLING_ROWS = 20.0, 6
_COMPONENTS, _NOISE_LEVELS, _GRID = 96, 48, 28
_TAIL = 10.0  # nats below its peak at which an integrand is cut off


class Noise(NamedTuple):
    """The `Targets.extras` of `Student`. Only the last differs among a task's rows."""

    centre: Tensor
    spread: Tensor
    """The task's log precision has the prior N(centre, spread^2)."""
    freedom: Tensor
    rounding: Tensor
    """The variance that rounding adds to a label. It keeps ties from driving the noise to zero."""


@dataclass(frozen=True)
class Student(Gaussian):
    """Numeric labels with heavy tails: (y - centre) / scale = z + sigma t, for the logit z.

    t is Student's t with `freedom` degrees of freedom. Each task has its own noise level sigma, and
    log sigma is N(log `noise`, `noise_spread`^2). Those three parameters are learned.

    Args:
        centre: A typical label, which is subtracted from all of them.
        scale: The labels' typical spread, by which they are then divided.
    """

    # Student's t is a normal whose precision is gamma distributed, so given every row's precision
    # the formulas are the Gaussian's. `inference.robust` finds those precisions.

    step: float = 0.0
    between: float = 1.0
    """The `intercept_spread`."""
    own: dict[str, Units] = field(default_factory=dict, hash=False, repr=False)
    """The tasks that have other units: all of a wide table's, and any on a far larger scale."""

    name, quadratic, task_noise, scores_cdf = "student", False, True, True
    training_steps = 2100
    saved_as: ClassVar = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "own", {task: Units(*x) for task, x in self.own.items()})

    @property
    def parameters(self) -> dict[str, Positive]:
        return {
            "noise": NOISE,
            "noise_spread": Positive(0.2, 1.0, floor=1e-3),
            "freedom": Positive(15.0, 1.5, floor=2.1),  # so that the variance is finite
        }

    @property
    def intercept_spread(self) -> float:
        return self.between

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        numbers = cls().numbers(labels)
        labels.require_variety()
        centre, spreads = float(np.median(numbers)), Spreads.of(numbers, labels.tasks)
        overall = units.spread(numbers - centre)
        scale = min(overall, _WIDEST_SCALE * spreads.within(numbers) or overall)
        common = cls(centre, scale, units.step(numbers), 1.0 if labels.wide else overall / scale)
        return common.including(labels, spreads.ids)

    def including(self, labels: Labels, anew: pd.Index) -> Self:
        numbers = self.numbers(labels)
        ids, rows, varying, centres, scales, owners = Spreads.of(numbers, labels.tasks)
        vast = (scales > _OTHER_UNITS * self.scale) & (varying >= _TELLING_ROWS)
        chosen = np.flatnonzero(ids.isin(anew) & (vast | labels.wide))
        if len(chosen) and not labels.wide:
            log.warning(
                f"{labels.location}: the labels of {listing(ids[chosen])} vary about "
                f"{np.median(scales[chosen]) / self.scale:,.0f} times as much as other tasks', "
                "so each of these gets its own centre and scale. Check that this is no mistake."
            )
        own = {task: kept for task, kept in self.own.items() if labels.wide or task not in anew}
        few = varying < _TELLING_ROWS
        chosen = chosen[~(few[chosen] & ids[chosen].isin(own))]  # whose earlier units are better
        if few[chosen].any():
            log.warning(
                f"{labels.table.source}: the centre and scale of "
                f"{listing(ids[chosen[few[chosen]]])} come from very few labels. Once there are "
                "more, adapt to all of them with mode=replace."
            )
        by_task = np.split(numbers[np.argsort(owners)], rows.cumsum()) if len(chosen) else []
        for i in chosen.tolist():
            scale = scales[i] or abs(centres[i]) or self.scale
            own[ids[i]] = Units(float(centres[i]), float(scale), units.step(by_task[i]))
        return replace(self, own=own)

    @property
    def has_task_units(self) -> bool:
        return bool(self.own)

    def task_extras(self, tasks: pd.Index) -> Extras:
        if not self.own:
            return NO_EXTRAS
        (places, ids), common = tasks.factorize(), Units(self.centre, self.scale, self.step)
        found = [self.own.get(task, common) for task in ids]
        table = np.reshape(found, (-1, len(common))).T.take(places, axis=1)
        return dict(zip(Units._fields, torch.from_numpy(table), strict=True))

    def describe(self, labels: np.ndarray) -> str:
        return "Student's t, with a noise level for each task"

    @property
    def prediction(self) -> str:
        return "the centre of the label's distribution"

    def fingerprint(self) -> str:
        return f"{self!r} {self.own!r}"

    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        """A row's weight is not yet its precision. Any posterior of the noise becomes its prior."""
        freedom, prior = by_row(weights["freedom"], labels), _log_precision(weights, extras, labels)
        scale, mask = self._scale(extras), mask.double()
        variance = (extras.get("step", self.step) / scale) ** 2 / 12 + NOISE.floor**2
        rounding = torch.ones_like(mask) * variance
        gammas = torch.lgamma((freedom + 1) / 2) - torch.lgamma(freedom / 2)
        constant = mask * (gammas - torch.log((math.pi * freedom).sqrt() * scale))
        return Targets(labels, mask, Noise(*prior, freedom, rounding)), constant

    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        centre, std = _log_precision(weights, extras, logits.mean[0])
        freedom = weights["freedom"].view(-1, 1)
        noise = (std.square() / 2 - centre).exp() * freedom / (freedom - 2)
        mean, std = replace(logits, variance=logits.variance + noise).moments()
        return self.observed(mean, extras), self._scale(extras) * std

    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        return self.observed(_as_normals(logits, weights, extras).quantiles(levels), extras)

    def cdf(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        normals = _as_normals(logits, weights, extras)
        return torch.special.ndtr((labels - normals.mean) * normals.variance.rsqrt()).mean(0)

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        centre, std = _log_precision(weights, extras, logits.mean[0])
        scores = centre.new_tensor(normal_strata(len(centre), _NOISE_LEVELS)).unsqueeze(-1)
        noise, squares = (-centre - std * scores).exp(), (labels - logits.mean).square()
        each = _log_convolution(squares, logits.variance, noise, weights["freedom"].view(-1, 1))
        return torch.logsumexp(each, 0) - torch.log(
            torch.ones_like(labels) * len(each) * self._scale(extras)
        )

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        """At the median noise level."""
        freedom = weights["freedom"].view(-1, 1).numpy()
        levels = torch.rand(z.shape, generator=generator, dtype=torch.float64).numpy()
        return z + (weights["noise"].view(-1, 1) * z.new_tensor(special.stdtrit(freedom, levels)))

    def information(self, z: Tensor, weights: Weights) -> Tensor:
        """At the median noise level."""
        freedom = weights["freedom"].view(-1, 1)
        return ((freedom + 1) / (freedom + 3) / self.dispersion(weights)).expand_as(z)

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_cdf(rows)


def _log_precision(weights: Weights, extras: Extras, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Its mean and standard deviation [draws, *rows], from the task's whitened posterior."""
    centre = -2 * by_row(weights["noise"], rows).log()
    spread = 2 * by_row(weights["noise_spread"], rows)
    mean, variance = extras.get("noise_mean", 0.0), extras.get("noise_variance", 1.0)
    return centre + spread * mean, spread * variance**0.5


def _as_normals(logits: NormalMixture, weights: Weights, extras: Extras) -> NormalMixture:
    """The encoded label as a mixture over the draws, the task's precision and the row's."""
    centre, std = _log_precision(weights, extras, logits.mean[0])
    scores, inflation = map(centre.new_tensor, _lattice(tuple(weights["freedom"].tolist())))
    variance = torch.addcmul(logits.variance, (-centre - std * scores).exp(), inflation)
    mean = logits.mean.expand_as(variance)
    return replace(logits, mean=mean.flatten(0, 1), variance=variance.flatten(0, 1))


@lru_cache(maxsize=8)
def _lattice(freedom: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """[repeats, draws, 1]: normal scores for a task's precision, and the inverses of a row's."""
    levels, shape = strata(len(freedom), _COMPONENTS), np.array(freedom) / 2
    # Steps of the golden ratio pair the two variables' strata evenly.
    golden = levels * levels.size * (math.sqrt(5) - 1) / 2 % 1
    ranks = golden.argsort(axis=None).argsort().reshape(levels.shape)
    scores = np.sort(normal_strata(len(freedom), _COMPONENTS), axis=None)[ranks]
    return scores[..., None], (shape / special.gammaincinv(shape, levels))[..., None]


def _log_convolution(squares: Tensor, variance: Tensor, noise: Tensor, freedom: Tensor) -> Tensor:
    """The log density of N(0, variance) + sqrt(noise) t, at points with these `squares`.

    The trapezoid rule runs over the log of the row's precision, from where the prior ends to below
    where the label would put it were the logit known. So it reaches any outlier.
    """
    shape = freedom / 2
    width = (2 * _TAIL / shape).sqrt()
    high = torch.log1p(width + width.square() / 3)
    low = -torch.log1p(squares / (noise * freedom)) - width - width.square() / 6
    gap, total = (high - low) / _GRID, torch.full_like(low, -math.inf)
    for node in range(_GRID):
        x = torch.add(low, gap, alpha=node + 0.5)
        precision = x.exp()
        spread = torch.addcdiv(variance, noise, precision)
        total = torch.logaddexp(
            total, shape * (x - precision) - (squares / spread + spread.log()) / 2
        )
    return total + gap.log() + shape * shape.log() - shape.lgamma() - math.log(2 * math.pi) / 2
