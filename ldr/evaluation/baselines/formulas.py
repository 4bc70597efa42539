"""A likelihood's formulas for the baselines, on arrays of logits [rows, outputs]."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse, stats
from torch import Tensor

from ldr.evaluation.baselines.rows import Array, Rows
from ldr.likelihoods.base import Likelihood, Targets, Weights
from ldr.likelihoods.gaussian import NOISE
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import normal_strata
from ldr.nn.predictor import slices

_MOST_ITERATIONS, _POINTS = 100, 6
_ROWS_AT_ONCE = 1 << 13


@dataclass(frozen=True)
class Formulas:
    """The nuisance is the likelihood's parameters, in coordinates whose prior is N(0, I).

    Logits that come with a `variance` are normal, and the formulas average over them.
    """

    likelihood: Likelihood

    def base(self, rows: Rows) -> Array:
        """[outputs]: the logits of the base rate."""
        base = self.likelihood.base_logit(rows.labels, rows.extras) + self.likelihood.base_logits
        return np.atleast_1d(base)

    def unit(self, rows: Rows) -> float:
        """A large difference between these rows' logits, which gives priors their scale."""
        return 1.0

    def slopes(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> tuple[Array, Array]:
        """The weighted residuals and curvatures."""
        targets, _ = self._targets(rows, torch.tensor(nuisance), rows.weights)
        points = [torch.tensor(z.T) for z in _points(logits, variance)]
        residual, curvature = (
            (targets.weight * sum(formula(z, targets) for z in points) / len(points))
            .view(-1, len(rows))
            .T.numpy()
            for formula in (self.likelihood.residual, self.likelihood.curvature)
        )
        return residual, curvature

    def nuisance(
        self, rows: Rows, logits: Array, variance: Array | None = None, start: Array | None = None
    ) -> Array:
        """The most probable one. Posterior logits come with the `start` that they rest on."""
        points = _points(logits, variance)
        copies = rows[np.tile(np.arange(len(rows)), len(points))]
        none = np.zeros((len(copies), 0))
        return self.most_probable(copies, np.concatenate(points), none, start, len(points))[1]

    def losses(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> Array:
        """Each row's log loss."""
        if variance is None:
            targets, constant = self._targets(rows, torch.tensor(nuisance), np.ones(len(rows)))
            fit = self.likelihood.log_prob(torch.tensor(logits.T), targets) + constant
            return -fit.view(-1, len(rows)).sum(0).numpy()
        parts = [
            self.likelihood.log_density(normal, parameters, torch.tensor(some.labels), some.extras)
            for some, normal, parameters in self._in_parts(rows, logits, nuisance, variance)
        ]
        return -torch.cat(parts, 1)[0].numpy()

    def predictions(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> Array:
        """As the model's `prediction`."""
        variance = np.zeros_like(logits) if variance is None else variance
        parts = [
            self.likelihood.moments(normal, parameters, some.extras)[0]
            for some, normal, parameters in self._in_parts(rows, logits, nuisance, variance)
        ]
        return torch.cat(parts).numpy()

    @torch.enable_grad()
    def most_probable(
        self, rows: Rows, offset: Array, inputs: Any, start: Array | None = None, copies: int = 1
    ) -> tuple[Array, Array]:
        """The weights [inputs, outputs] under the prior N(0, 1), and the nuisance.

        The search for that may have a `start`, and the rows may hold so many `copies` of each.
        """
        shape = inputs.shape[1], self.likelihood.outputs
        count = sum(np.size(prior.median) for prior in self.likelihood.parameters.values())
        size, weights = shape[0] * shape[1], rows.weights / copies
        if not size + count:
            return np.zeros(shape), np.zeros(0)
        start = np.zeros(count) if start is None else start
        # L-BFGS needs far fewer steps in units of each coordinate's posterior spread.
        squares = inputs.power(2) if sparse.issparse(inputs) else inputs**2
        curvature = squares.T @ self.slopes(rows, offset, start)[1] if size else np.zeros(0)
        unit = (1 + np.r_[curvature.ravel(), np.full(count, weights.sum())]) ** -0.5

        def loss(scaled: Array) -> tuple[float, Array]:
            point = unit * scaled
            z = torch.tensor((offset + inputs @ point[:size].reshape(shape)).T, requires_grad=True)
            coordinates = torch.tensor(point[size:], requires_grad=True)
            targets, constant = self._targets(rows, coordinates, weights)
            fit = (targets.weight * self.likelihood.log_prob(z, targets) + constant).sum()
            by_z, by_nuisance = torch.autograd.grad(fit, (z, coordinates), materialize_grads=True)
            gradient = np.r_[(inputs.T @ by_z.numpy().T).ravel(), by_nuisance.numpy()]
            return float(point @ point / 2 - fit.item()), unit * (point - gradient)

        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-7}
        first = np.r_[np.zeros(size), start] / unit
        point = (
            unit * optimize.minimize(loss, first, jac=True, method="L-BFGS-B", options=options).x
        )
        return point[:size].reshape(shape), point[size:]

    def _in_parts(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array
    ) -> Iterator[tuple[Rows, NormalMixture, Weights]]:
        """Some rows at a time, with their logits and the parameters, as a likelihood takes them."""
        shape = 1, -1, *self.likelihood.base_logits.shape
        for part in slices(len(rows), _ROWS_AT_ONCE):
            normal = (torch.tensor(x[part]).view(shape) for x in (logits, variance))
            yield rows[part], NormalMixture(*normal), self._parameters(torch.tensor(nuisance))

    def _parameters(self, coordinates: Tensor) -> Weights:
        parameters, start = {}, 0
        for name, (median, spread, floor) in self.likelihood.parameters.items():
            own = coordinates[start : (start := start + np.size(median))].view(1, *np.shape(median))
            parameters[name] = floor + own.new_tensor(median) * (spread * own).exp()
        return parameters

    def _targets(self, rows: Rows, coordinates: Tensor, weights: Array) -> tuple[Targets, Tensor]:
        """All the rows, as those of one task."""
        labels, mask = (torch.tensor(x).unsqueeze(0) for x in (rows.labels, weights))
        extras = {name: extra.unsqueeze(0) for name, extra in rows.extras.items()}
        return self.likelihood.targets(labels, mask, self._parameters(coordinates), extras)


class Normal(Formulas):
    """Measurements have normal noise in every baseline. The nuisance is its log variance."""

    def base(self, rows: Rows) -> Array:
        return np.array([self.likelihood.base_rate(rows.labels, rows.extras)])

    def unit(self, rows: Rows) -> float:
        return float(rows.labels.std()) + NOISE.floor

    def slopes(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> tuple[Array, Array]:
        precision = rows.weights[:, None] * np.exp(-nuisance)
        return precision * (rows.labels[:, None] - logits), precision

    def nuisance(
        self, rows: Rows, logits: Array, variance: Array | None = None, start: Array | None = None
    ) -> Array:
        squares = (rows.labels[:, None] - logits) ** 2 + (0 if variance is None else variance)
        return np.log(np.average(squares, 0, rows.weights) + NOISE.floor**2)

    def losses(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> Array:
        spread = np.sqrt(np.exp(nuisance) + (0 if variance is None else variance[:, 0]))
        return np.log(self.scales(rows)) - stats.norm.logpdf(rows.labels, logits[:, 0], spread)

    def predictions(
        self, rows: Rows, logits: Array, nuisance: Array, variance: Array | None = None
    ) -> Array:
        return self.likelihood.observed(torch.tensor(logits[:, 0]), rows.extras).numpy()

    def scales(self, rows: Rows) -> Array:
        """What one of the encoded labels' units is in their own."""
        return np.asarray(rows.extras.get("scale", self.likelihood.logit_scale))


def formulas(likelihood: Likelihood) -> Formulas:
    """Those by which the baselines model these labels."""
    measured = likelihood.quadratic or likelihood.task_noise
    return (Normal if measured else Formulas)(likelihood)


def _points(logits: Array, variance: Array | None) -> list[Array]:
    """A few of equal weight, with the logits' means and variances."""
    if variance is None:
        return [logits]
    scores, rng = normal_strata(1, _POINTS).ravel(), np.random.default_rng(0)
    cloud = np.column_stack([rng.permutation(scores) for _ in logits.T])
    return [logits + np.sqrt(variance) * x for x in cloud]
