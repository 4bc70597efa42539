"""How a baseline's constant, linear model and trees are fitted under each kind of likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor

from ldr.evaluation.rows import TUNING_CELLS, Array, Rows
from ldr.likelihoods.base import Likelihood, Targets, Weights, WithScikitLearn
from ldr.likelihoods.mixture import NormalMixture
from ldr.nn.predictor import slices

Encode = Callable[[Rows], Any]
"""Gives the inputs of a linear model, as a dense or sparse matrix."""

_FEWEST_TO_STOP_EARLY = 20
_MOST_ITERATIONS, _ROUNDS, _LONGEST_STEP = 100, 2, 4.0


class Fitter(ABC):
    """Fits a model to the `train` rows, and gives its answers for the `test` rows."""

    @abstractmethod
    def constant(self, train: Rows, test: Rows) -> Array:
        """The same answer for every row."""

    @abstractmethod
    def linear(self, encode: Encode, train: Rows, test: Rows) -> Array:
        """Under the prior N(0, 1) on each weight."""

    @abstractmethod
    def trees(self, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        """Gradient boosting."""

    @abstractmethod
    def nuisance(self, rows: Rows, answers: Array) -> Array:
        """What else the losses need, such as a noise level, fitted to these held-out answers."""

    @abstractmethod
    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        """Each row's log loss."""

    @abstractmethod
    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        """As the model's `prediction`; or, for classes, the true one's probability."""


def fitter(likelihood: Likelihood, classes: int) -> Fitter:
    """`classes` is their number if the tasks are classes, and otherwise zero."""
    if isinstance(likelihood, WithScikitLearn):
        return _OfMeans(likelihood, classes)
    return _OfLogits(likelihood)


def _boosting(model: Any, leaves: int, seed: int, rarest: float, trees: int) -> Any:
    """Early stopping sets rows aside, and needs enough of the `rarest` label among them."""
    model.set_params(max_iter=trees, max_leaf_nodes=leaves, l2_regularization=5.0)
    stops = bool(rarest >= _FEWEST_TO_STOP_EARLY)
    return model.set_params(early_stopping=stops, random_state=seed % 2**32)


def _in_parts(answer: Callable[[Rows], Array], rows: Rows) -> Array:
    parts = slices(len(rows), rows.affordable(TUNING_CELLS))
    return np.concatenate([answer(rows[part]) for part in parts])


@dataclass(frozen=True)
class _OfMeans(Fitter):
    """By scikit-learn's models. An answer is the encoded label's mean, or a class's probability."""

    likelihood: WithScikitLearn
    classes: int

    def constant(self, train: Rows, test: Rows) -> Array:
        if not self.classes:
            return np.full(len(test), self.likelihood.base_rate(train.labels, train.extras))
        counts = np.bincount(train.owners, minlength=self.classes) + 1
        return counts[test.owners] / counts.sum()

    def linear(self, encode: Encode, train: Rows, test: Rows) -> Array:
        return self._answers(self.likelihood.linear_baseline(), encode, train, test)

    def trees(self, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        model, labels = self.likelihood.tree_baseline(), train.labels
        rarest = min(labels.sum(), (1 - labels).sum()) if is_classifier(model) else len(labels)
        model = _boosting(model, leaves, seed, rarest, trees=300)
        return self._answers(model, lambda some: some.inputs, train, test)

    def nuisance(self, rows: Rows, answers: Array) -> Array:
        return np.array([np.average((rows.labels - answers) ** 2, weights=rows.weights)])

    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        labels = np.ones(len(rows)) if self.classes else rows.labels
        return self.likelihood.baseline_losses(labels, answers, nuisance[0] ** 0.5, rows.extras)

    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        return self.likelihood.observed(torch.from_numpy(answers), rows.extras).numpy()

    def _answers(self, model: Any, encode: Encode, train: Rows, test: Rows) -> Array:
        """A blank row for each pseudo-label lets a sample lack a label."""
        added = np.arange(self.classes) if self.classes else self.likelihood.pseudo_labels
        inputs = encode(train)
        stack = sparse.vstack if sparse.issparse(inputs) else np.vstack
        blank = 0 * inputs[np.zeros(len(added), int)]
        weighted = "weight" in train.tasks.extras
        weights = np.r_[train.weights, np.ones(len(added))] if weighted else None
        model.fit(stack([inputs, blank]), np.r_[train.labels, added], sample_weight=weights)

        def answer(rows: Rows) -> Array:
            if not is_classifier(model):
                return model.predict(encode(rows))
            wanted = rows.owners if self.classes else 1
            return model.predict_proba(encode(rows))[np.arange(len(rows)), wanted]

        return _in_parts(answer, test)


@dataclass(frozen=True)
class _OfLogits(Fitter):
    """By the likelihood's own formulas. An answer is a row's logits, one for each head.

    The nuisance is the likelihood's parameters, in coordinates whose prior is N(0, I).
    """

    likelihood: Likelihood

    def constant(self, train: Rows, test: Rows) -> Array:
        return self.linear(lambda rows: np.full((len(rows), 1), 3.0), train, test)

    def linear(self, encode: Encode, train: Rows, test: Rows) -> Array:
        base = self.likelihood.base_logit(train.labels, train.extras) + self.likelihood.base_logits
        offset = np.broadcast_to(base, (len(train), self.likelihood.outputs))
        weights, _ = self._most_probable(train, offset, encode(train))
        return _in_parts(lambda rows: base + encode(rows) @ weights, test)

    def trees(self, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        """Each round is a Newton step, whose weighted least squares fit is a boosted one."""
        z, inputs, outputs = self.constant(train, train), train.inputs, self.likelihood.outputs
        base, share = z[0].copy(), 1 - 1 / outputs if outputs > 1 else 1  # all classes step at once
        rounds: list[list[Any]] = []

        def step(models: list[Any], inputs: Array) -> Array:
            return share * np.column_stack([model.predict(inputs) for model in models])

        for _ in range(_ROUNDS):
            residuals, curvatures = self._slopes(train, z, self.nuisance(train, z))
            curvatures = np.maximum(curvatures, np.abs(residuals) / _LONGEST_STEP) + 1e-12
            rounds.append([])
            for residual, weight in zip(residuals.T, curvatures.T, strict=True):
                model = _boosting(HistGradientBoostingRegressor(), leaves, seed, len(train), 100)
                rounds[-1].append(model.fit(inputs, residual / weight, weight / weight.mean()))
            z = z + step(rounds[-1], inputs)
        return _in_parts(lambda rows: base + sum(step(x, rows.inputs) for x in rounds), test)

    def nuisance(self, rows: Rows, answers: Array) -> Array:
        return self._most_probable(rows, answers, np.zeros((len(rows), 0)))[1]

    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        targets, constant = self._targets(rows, torch.tensor(nuisance), np.ones(len(rows)))
        fit = self.likelihood.log_prob(torch.tensor(answers.T), targets) + constant
        return -fit.view(-1, len(rows)).sum(0).numpy()

    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        z = torch.tensor(answers).view(1, len(rows), *self.likelihood.base_logits.shape)
        given = NormalMixture(z, torch.zeros_like(z)), self._parameters(torch.tensor(nuisance))
        return self.likelihood.moments(*given, rows.extras)[0].numpy()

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

    def _slopes(self, rows: Rows, logits: Array, nuisance: Array) -> tuple[Array, Array]:
        """The weighted residuals and curvatures [rows, outputs]."""
        targets, _ = self._targets(rows, torch.tensor(nuisance), rows.weights)
        residual, curvature = (
            (targets.weight * formula(torch.tensor(logits.T), targets))
            .view(-1, len(rows))
            .T.numpy()
            for formula in (self.likelihood.residual, self.likelihood.curvature)
        )
        return residual, curvature

    @torch.enable_grad()
    def _most_probable(self, rows: Rows, offset: Array, inputs: Any) -> tuple[Array, Array]:
        """The weights [inputs, outputs] and the nuisance, under their priors."""
        shape = inputs.shape[1], self.likelihood.outputs
        count = sum(np.size(prior.median) for prior in self.likelihood.parameters.values())
        size, weights = shape[0] * shape[1], rows.weights
        if not size + count:
            return np.zeros(shape), np.zeros(0)
        # L-BFGS needs far fewer steps in units of each coordinate's posterior spread.
        squares = inputs.power(2) if sparse.issparse(inputs) else inputs**2
        curvature = squares.T @ self._slopes(rows, offset, np.zeros(count))[1]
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
        found = optimize.minimize(loss, 0 * unit, jac=True, method="L-BFGS-B", options=options)
        point = unit * found.x
        return point[:size].reshape(shape), point[size:]
