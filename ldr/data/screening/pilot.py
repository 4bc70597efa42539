"""A quick mixed model of a sample of the training rows, whose residuals show what it lacks.

It is fitted by penalised quasi-likelihood: a smooth part, and a factor for the tasks, for each
grouping and for each grid. A factor has an effect for each of its cells, under one normal prior.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

from ldr.likelihoods.base import Likelihood, Targets
from ldr.likelihoods.extras import Extras, group_keys
from ldr.ragged.tasks import Indices, Tasks

Array = NDArray[np.float64]

_SCALES = np.array([0.02, 0.04, 0.08, 0.16, 0.3, 0.6, 1.2, 2.5, 6.0, 15.0, 50.0])
"""The prior standard deviations that are tried, in units of a typical row's noise."""

_ROWS, _NUMBERS, _FEWEST_ROWS, _TASK_ROWS = 1 << 16, 1 << 26, 1024, 4096
_SMOOTH_INPUTS, _CURVED_INPUTS, _KNOTS = 48, 12, (-1.5, -0.5, 0.5, 1.5)
_SWEEPS, _LONGEST_STEP = 4, 3.0
_FINE_SCALES = 50
_FREEDOM = 4.0  # of the Student's t that weighs down far labels
_LEAST_DISPERSION, _TINY = 1e-6, 1e-12


def log_bayes_factor(slope: Array, curvature: Array, variance: Array | float) -> Array:
    """For each effect with a normal prior against none, from the log likelihood around zero."""
    shrinkage = 1 + variance * curvature
    return (variance * slope * slope / shrinkage - np.log(shrinkage)) / 2


@dataclass
class _Factor:
    cells: Indices
    effects: Array
    """[outputs, cells]"""
    freedom: float = 0.0


class _Step(NamedTuple):
    gain: float
    smooth: Array
    effects: Array
    freedom: float
    variance: float


class Pilot:
    """The fit. Its `slope` and `curvature` are those of each row's log likelihood in its logits."""

    def __init__(self, tasks: Tasks, likelihood: Likelihood) -> None:
        examples, owners = _sample(tasks, likelihood.outputs)
        self._rows = tasks.rows_of(examples)
        self.inputs: NDArray[np.float32] = tasks.inputs.numpy()[self._rows]
        self.tasks = np.unique(owners, return_inverse=True)[1]
        labels = tasks.labels.numpy()[examples].astype(float)
        extras = {name: extra[examples] for name, extra in tasks.extras.items()}
        # Weights may be only relative, so they count for no more than their effective sample size.
        weight = np.asarray(extras.get("weight", np.ones(len(labels))))
        self._weight = weight * min(weight.sum() / (weight @ weight), 1.0)
        self._likelihood = likelihood
        self._targets = _targets(likelihood, labels, self._weight, extras)
        base = likelihood.base_logit(labels, extras) + likelihood.base_logits
        self._logits = np.reshape(base, (-1, 1)) + np.zeros(len(labels))
        self._factors: list[_Factor] = []
        self._grams: Array | None = None
        self._differentiate()

        self.linear_evidence = self._linear_evidence()
        """Each input's log Bayes factor for a slope that all tasks share, taken alone."""
        self._basis = _smooth_basis(self.inputs, self.linear_evidence)
        self._smooth = np.zeros((len(self._logits), self._basis.shape[1]))
        levels = [extras[key].numpy() for key in group_keys(extras)]
        for cells in (self.tasks, *(np.unique(x, return_inverse=True)[1] for x in levels)):
            self._factors.append(self._new_factor(cells))
        for _ in range(_SWEEPS):
            self._sweep(self._factors)

    @property
    def variances(self) -> Array:
        """The prior variances that are tried, in logits."""
        return _SCALES**2 / self.curvature.mean()

    def scales(self) -> list[float]:
        """The standard deviation of the effects of each factor but the tasks', in logits."""
        finer = np.geomspace(self.variances[0], self.variances[-1], _FINE_SCALES)
        return [self._step(factor, finer).variance ** 0.5 for factor in self._factors[1:]]

    def within(self, grouping: int, cells: Indices) -> Indices:
        """The number of each row's pair of a level of this grouping and a cell."""
        levels = self._factors[1 + grouping].cells
        return pd.factorize(levels * (cells.max() + 1) + cells)[0]

    def rough_gain(self, cells: Indices) -> float:
        """As `gain`, far sooner, with all else held fixed."""
        return float(self.evidence(self.sums(cells), (-1,)))

    def sums(self, cells: Indices, count: int = 0) -> Array:
        """[2, outputs, cells]: of the slopes and of the curvatures."""
        rows = self.slope, self.curvature
        return np.array([[np.bincount(cells, own, count) for own in x] for x in rows])

    def evidence(self, sums: Array, axes: tuple[int, ...]) -> Array:
        """Of such cells under the best of a few scales, over the outputs and these last axes."""
        variances = self.variances[2:7:2].reshape(-1, *[1] * (sums.ndim - 1))
        return log_bayes_factor(sums[0], sums[1], variances).sum((1, *axes)).max(0)

    def gain(self, cells: Indices) -> float:
        """The log Bayes factor for one more factor, with the smooth part fitted anew."""
        step = self._step(self._new_factor(cells), self.variances)
        return step.gain / self._overdispersion(cells)

    def add(self, cells: Indices) -> None:
        """Fit that factor too."""
        self._factors.append(self._new_factor(cells))
        self._sweep(self._factors[-1:])
        self._sweep(self._factors)

    def add_interaction(self, places: list[int], least: float) -> bool:
        """Fit smooth products of these inputs too, if their log Bayes factor is high enough."""
        columns = []
        for count in range(2, len(places) + 1):
            for chosen in combinations(places, count):
                if any(map(_is_continuous, (inputs := self.inputs[:, chosen].astype(float)).T)):
                    columns += [np.tanh(inputs).prod(1), (inputs / 2).prod(1)]
        wider = np.column_stack([self._basis, *columns])
        smooth = np.pad(self._smooth, ((0, 0), (0, len(columns))))
        gain = self._fit(wider, smooth) - self._fit(self._basis, self._smooth)
        if gain < least:
            return False
        self._basis, self._smooth, self._grams = wider, smooth, None
        self._sweep(self._factors)
        return True

    def _fit(self, basis: Array, smooth: Array) -> float:
        """The log evidence of a smooth part, up to a constant."""
        return _newton(self._grams_of(basis), self.slope @ basis - smooth)[1]

    def _grams_of(self, basis: Array) -> Array:
        """For each output, the precision of a smooth part whose weights have the prior N(0, I)."""
        grams = np.stack([(basis.T * own) @ basis for own in self.curvature])
        # Under very heavy rows the prior alone would be lost in rounding.
        return grams + np.eye(basis.shape[1]) * (1 + _TINY * grams)

    def _overdispersion(self, cells: Indices) -> float:
        """How much noisier than the fit expects the cells that stand out are, by rows or by tasks.

        Slopes that differ by task make a column's tails noisy, and a task's rows in a cell alike.
        So are the labels of one row of a wide table. Any of these would pass for an effect.
        """
        slope, curvature = self.sums(cells) + _TINY
        found, count = [1.0], slope.shape[1]
        for units in (self._rows, self.tasks):
            clusters, pairs = pd.factorize(units * count + cells)
            owners, (slopes, curvatures) = pairs % count, self.sums(clusters)
            errors = slopes - curvatures * (slope / curvature)[:, owners]
            scatter = np.array([np.bincount(owners, own**2, count) for own in errors])
            found.append(float(np.average(scatter / curvature, weights=slope**2 / curvature)))
        return max(found)

    def _new_factor(self, cells: Indices) -> _Factor:
        return _Factor(cells, np.zeros((len(self._logits), cells.max() + 1)))

    def _linear_evidence(self) -> Array:
        curvature, slope = (x.astype(np.float32) for x in (self.curvature, self.slope))
        totals = curvature @ self.inputs
        centres = totals / curvature.sum(1, keepdims=True)
        slope = slope @ self.inputs - slope.sum(1, keepdims=True) * centres
        spread = (curvature @ np.square(self.inputs) - totals * centres).clip(0)
        each = log_bayes_factor(slope, spread, self.variances[:, None, None])
        return each.sum(1).max(0)

    def _sweep(self, factors: list[_Factor]) -> None:
        for factor in factors:
            _, smooth, effects, factor.freedom, _ = self._step(factor, self.variances)
            change = smooth @ self._basis.T + effects[:, factor.cells]
            length = min(1.0, _LONGEST_STEP / (np.quantile(np.abs(change), 0.99) + _TINY))
            self._smooth += length * smooth
            factor.effects += length * effects
            self._logits += length * change
            self.slope -= length * self.curvature * change
        self._differentiate()

    def _differentiate(self) -> None:
        likelihood, targets, z = self._likelihood, self._targets, torch.from_numpy(self._logits)
        slope, curvature = (
            (targets.weight * formula(z, targets)).numpy().reshape(z.shape)
            for formula in (likelihood.residual, likelihood.curvature)
        )
        curvature = curvature.clip(1e-9, 1e15)
        squares = slope * slope / self._weight
        if likelihood.task_noise:
            pearson = squares / curvature
            usual = max(np.quantile(pearson, 0.7), pearson.mean() / 1e6, _LEAST_DISPERSION)
            share = (_FREEDOM + 1) / (_FREEDOM + pearson / usual)
            slope, curvature, squares = slope * share, curvature * share, squares * share
        fitted = sum(factor.freedom for factor in self._factors) / self._weight.sum()
        dispersion = squares.sum() / curvature.sum() / max(1 - fitted, 0.1)
        dispersion = 1.0 if likelihood.binary else max(dispersion, _LEAST_DISPERSION)
        self.slope: Array = slope / dispersion
        self.curvature: Array = curvature / dispersion
        self._grams = None

    def _step(self, factor: _Factor, variances: Array) -> _Step:
        """Newton's, in the smooth part and one factor together, under the best of these priors."""
        basis, rows = self._basis, len(factor.cells)
        shape = factor.effects.shape[1], rows
        if self._grams is None:
            self._grams = self._grams_of(basis)
        by_cell = [
            sparse.csc_array((own, factor.cells, np.arange(rows + 1)), shape)
            for own in self.curvature
        ]
        crossing = np.stack([own @ basis for own in by_cell])
        curvature = crossing[:, :, 0]
        # The slopes are taken where the factor has no effects, so that any scale can be tried.
        sums = np.stack([np.bincount(factor.cells, own, shape[0]) for own in self.slope])
        slope = sums + curvature * factor.effects
        pull = self.slope @ basis - self._smooth + np.einsum("kc,kcp->kp", factor.effects, crossing)

        def under(variance: float) -> _Step:
            left = variance / (1 + variance * curvature)
            shrunk = crossing * left[..., None]
            rest = pull - np.einsum("kc,kcp->kp", slope, shrunk)
            smooth, gain = _newton(self._grams - shrunk.mT @ crossing, rest)
            effects = left * (slope - np.einsum("kcp,kp->kc", crossing, smooth))
            gain += log_bayes_factor(slope, curvature, variance).sum()
            freedom = (left * curvature).sum() / len(slope)
            return _Step(float(gain), smooth, effects - factor.effects, float(freedom), variance)

        best = max(map(under, variances), key=lambda step: step.gain)
        return best._replace(gain=best.gain - under(0.0).gain)


def _newton(precision: Array, slope: Array) -> tuple[Array, float]:
    """Each output's step, and the log evidence of them all up to a constant."""
    step = np.linalg.solve(precision, slope[..., None])[..., 0].astype(float)
    return step, float((slope * step).sum() - np.linalg.slogdet(precision)[1].sum()) / 2


def _targets(likelihood: Likelihood, labels: Array, weight: Array, extras: Extras) -> Targets:
    """Of all the rows as one task, with the likelihood's parameters at their priors' medians."""
    medians = {
        name: torch.tensor([prior.median], dtype=torch.float64)
        for name, prior in likelihood.parameters.items()
    }
    rows, mask = (torch.from_numpy(x)[None] for x in (labels, weight))
    return likelihood.targets(rows, mask, medians, {k: x[None] for k, x in extras.items()})[0]


def _smooth_basis(inputs: NDArray[np.float32], evidence: Array) -> Array:
    """A one, the most telling inputs, and curves in them, which the LDR fits better than a grid."""
    chosen = inputs[:, np.argsort(-evidence)[:_SMOOTH_INPUTS]].astype(float)
    varied = [*filter(_is_continuous, chosen.T)]
    curved = [np.tanh(x - knot) for x in varied[:_CURVED_INPUTS] for knot in _KNOTS]
    return np.column_stack([np.ones(len(inputs)), chosen, *curved])


def _is_continuous(values: Array) -> bool:
    return len(np.unique(values[:_FEWEST_ROWS])) > len(_KNOTS) + 1


def _sample(tasks: Tasks, outputs: int) -> tuple[Indices, Indices]:
    """Some examples, and their tasks. Short tasks are taken whole."""
    most = max(min(_ROWS // outputs, _NUMBERS // max(tasks.inputs.shape[1], 1)), _FEWEST_ROWS)
    if len(tasks.order) <= most:
        return tasks.order, tasks.owners
    rng, found, room = np.random.default_rng(0), [], most
    longest = max(most // len(tasks), min(_TASK_ROWS, most // 16))
    for task in rng.permutation(len(tasks)):
        start, end = tasks.offsets[task : task + 2]
        count = end - start
        own = rng.choice(count, longest, replace=False) if count > longest else np.arange(count)
        found.append(start + own)
        if (room := room - len(found[-1])) <= 0:
            break
    places = np.concatenate(found)
    return tasks.order[places], np.searchsorted(tasks.offsets, places, "right") - 1
