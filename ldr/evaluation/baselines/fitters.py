"""How a baseline's constant, linear model and trees are fitted under each kind of likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor

from ldr.evaluation.baselines.formulas import Formulas, formulas
from ldr.evaluation.baselines.rows import Array, Rows
from ldr.evaluation.baselines.tree_inputs import TreeInputs
from ldr.likelihoods.base import Likelihood, WithScikitLearn

Encode = Callable[[Rows], Any]
"""Gives the inputs of a linear model, as a dense or sparse matrix."""

_FEWEST_TO_STOP_EARLY = 20
_ROUNDS, _LONGEST_STEP = 2, 4.0


class Fitter(ABC):
    """Fits a model to the `train` rows, and gives its answers for the `test` rows."""

    likelihood: Likelihood

    @property
    def formulas(self) -> Formulas:
        """The likelihood's, for the baselines that work on logits under any."""
        return formulas(self.likelihood)

    @abstractmethod
    def constant(self, train: Rows, test: Rows) -> Array:
        """The same answer for every row."""

    @abstractmethod
    def linear(self, encode: Encode, train: Rows, test: Rows) -> Array:
        """Under the prior N(0, 1) on each weight."""

    @abstractmethod
    def trees(self, inputs: TreeInputs, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        """Gradient boosting."""

    @abstractmethod
    def nuisance(self, rows: Rows, answers: Array) -> Array:
        """What else the losses need, such as a noise level, on a log scale."""

    @abstractmethod
    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        """Each row's log loss."""

    @abstractmethod
    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        """As the model's `prediction`; or, for classes, the true one's probability."""

    def scores(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        """[2, rows]: the `losses` and the `predictions`."""
        return np.stack([x(rows, answers, nuisance) for x in (self.losses, self.predictions)])


def fitter(likelihood: Likelihood, classes: int) -> Fitter:
    """`classes` is their number if the tasks are classes, and otherwise zero."""
    if isinstance(likelihood, WithScikitLearn):
        return _OfMeans(likelihood, classes)
    return _OfLogits(likelihood)


def _boosting(
    model: Any, inputs: TreeInputs, leaves: int, seed: int, rarest: float, trees: int
) -> Any:
    """Early stopping sets rows aside, and needs enough of the `rarest` label among them."""
    model.set_params(max_iter=trees, max_leaf_nodes=leaves, l2_regularization=5.0)
    if inputs.categories:
        width = inputs.train.shape[1]
        model.set_params(categorical_features=np.arange(width) >= width - inputs.categories)
    stops = bool(rarest >= _FEWEST_TO_STOP_EARLY)
    return model.set_params(early_stopping=stops, random_state=seed % 2**32)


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
        return self._answers(self.likelihood.linear_baseline(), encode(train), encode, train, test)

    def trees(self, inputs: TreeInputs, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        model, labels = self.likelihood.tree_baseline(), train.labels
        rarest = min(labels.sum(), (1 - labels).sum()) if is_classifier(model) else len(labels)
        model = _boosting(model, inputs, leaves, seed, rarest, trees=300)
        return self._answers(model, inputs.train, inputs.encode, train, test)

    def nuisance(self, rows: Rows, answers: Array) -> Array:
        return self.formulas.nuisance(rows, answers[:, None])

    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        labels = np.ones(len(rows)) if self.classes else rows.labels
        rmse = np.exp(nuisance.sum() / 2)
        return self.likelihood.baseline_losses(labels, answers, rmse, rows.extras)

    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        return self.likelihood.observed(torch.from_numpy(answers), rows.extras).numpy()

    def _answers(self, model: Any, inputs: Any, encode: Encode, train: Rows, test: Rows) -> Array:
        """A blank row for each pseudo-label lets a sample lack a label."""
        added = np.arange(self.classes) if self.classes else self.likelihood.pseudo_labels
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

        return test.in_parts(answer)


@dataclass(frozen=True)
class _OfLogits(Fitter):
    """By the likelihood's own formulas. An answer is a row's logits, one for each head."""

    likelihood: Likelihood

    def constant(self, train: Rows, test: Rows) -> Array:
        return self.linear(lambda rows: np.full((len(rows), 1), 3.0), train, test)

    def linear(self, encode: Encode, train: Rows, test: Rows) -> Array:
        base = self.formulas.base(train)
        offset = np.broadcast_to(base, (len(train), self.likelihood.outputs))
        weights, _ = self.formulas.most_probable(train, offset, encode(train))
        return test.in_parts(lambda rows: base + encode(rows) @ weights)

    def trees(self, inputs: TreeInputs, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
        """Each round is a Newton step, whose weighted least squares fit is a boosted one."""
        z, outputs = self.constant(train, train), self.likelihood.outputs
        base, share = z[0].copy(), 1 - 1 / outputs if outputs > 1 else 1  # all classes step at once
        rounds: list[list[Any]] = []

        def step(models: list[Any], inputs: Array) -> Array:
            return share * np.column_stack([model.predict(inputs) for model in models])

        for _ in range(_ROUNDS):
            residuals, curvatures = self.formulas.slopes(train, z, self.nuisance(train, z))
            curvatures = np.maximum(curvatures, np.abs(residuals) / _LONGEST_STEP) + 1e-12
            rounds.append([])
            for residual, weight in zip(residuals.T, curvatures.T, strict=True):
                model = HistGradientBoostingRegressor()
                model = _boosting(model, inputs, leaves, seed, len(train), trees=100)
                model.fit(inputs.train, residual / weight, weight / weight.mean())
                rounds[-1].append(model)
            z = z + step(rounds[-1], inputs.train)
        return test.in_parts(lambda rows: base + sum(step(x, inputs.encode(rows)) for x in rounds))

    def nuisance(self, rows: Rows, answers: Array) -> Array:
        return self.formulas.nuisance(rows, answers)

    def losses(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        return self.formulas.losses(rows, answers, nuisance)

    def predictions(self, rows: Rows, answers: Array, nuisance: Array) -> Array:
        return self.formulas.predictions(rows, answers, nuisance)
