"""The simple options, tuned by cross-validation on training rows, on the model's own inputs."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from threadpoolctl import threadpool_limits

from ldr.evaluation.fitters import Fitter, fitter
from ldr.evaluation.rows import FITTING_CELLS, TUNING_CELLS, Array, Rows
from ldr.likelihoods.base import Likelihood
from ldr.progress import Progress
from ldr.ragged.tasks import Indices

_FOLDS, _PROGRESS = 5, 1e-4
_FACTORS = 4, 2  # a coarse search, and then a fine one
_WIDEST_FOR_TREES, _MOST_OUTPUTS_FOR_TREES = 256, 10
_MOST_CLASS_CELLS = 1 << 28


class Baseline(NamedTuple):
    """A simple option's results on the test examples."""

    description: str
    losses: Array
    predictions: Array
    """As the model's `prediction`; or, for classes, the true one's probability."""


class _Tuned(NamedTuple):
    """A model, and what cross-validation found of it."""

    model: Any
    loss: float
    nuisance: Array


@dataclass(eq=False, repr=False)
class _BaseRate(BaseEstimator):
    """The same answer for every row. The other baselines change how it is found."""

    fitter: Fitter

    def fit(self, rows: Rows) -> Self:
        self.train_ = rows
        return self

    def predict(self, rows: Rows) -> Array:
        return self.fitter.constant(self.train_, rows)


@dataclass(eq=False, repr=False)
class _Linear(_BaseRate):
    """Its weights have the prior N(0, 1), so the inputs' scale sets their penalty."""

    scale: float = 0.2

    def predict(self, rows: Rows) -> Array:
        return self.fitter.linear(lambda some: self.scale * some.inputs, self.train_, rows)


@dataclass(eq=False, repr=False)
class _Trees(_BaseRate):
    leaves: int = 31
    seed: int = 0

    def predict(self, rows: Rows) -> Array:
        return self.fitter.trees(self.leaves, self.seed, self.train_, rows)


@dataclass(eq=False, repr=False)
class _Separate(_BaseRate):
    """A linear model for each task. Many are fitted as one, with a block of columns for each."""

    intercept: float = 1.0
    slope: float = 0.2

    def predict(self, rows: Rows) -> Array:
        answers, train = super().predict(rows), self.train_
        sizes = np.bincount(train.owners, minlength=len(train.tasks))
        groups = (sizes.cumsum() - sizes) // train.affordable(FITTING_CELLS // 8)
        groups[sizes == 0] = -1
        for group in np.setdiff1d(groups[rows.owners], [-1]):
            own = train[groups[train.owners] == group][: train.affordable(FITTING_CELLS)]
            asked = groups[rows.owners] == group
            blocks = partial(self._blocks, np.flatnonzero(groups == group))
            answers[asked] = self.fitter.linear(blocks, own, rows[asked])
        return answers

    def _blocks(self, tasks: Indices, rows: Rows) -> sparse.csr_matrix:
        inputs = rows.inputs
        count, width = inputs.shape
        inputs *= np.repeat([self.slope, self.intercept], [width - 1, 1])
        columns = np.searchsorted(tasks, rows.owners)[:, None] * width + np.arange(width)
        parts = inputs.ravel(), columns.ravel(), width * np.arange(count + 1)
        return sparse.csr_matrix(parts, (count, len(tasks) * width))


@dataclass(frozen=True)
class Baselines:
    """The settings of the simple options, which suit any encoding of similar rows."""

    classes: bool
    seed: int

    @classmethod
    def tune(
        cls,
        train: Rows,
        likelihood: Likelihood,
        classes: bool,
        seed: int,
        progress: Progress | None,
    ) -> Self:
        """By cross-validation on these rows."""
        return cls(classes, seed)

    def results(self, train: Rows, test: Rows, likelihood: Likelihood) -> dict[str, Baseline]:
        """Each baseline, fitted to `train` and scored on `test`. Too many classes get none."""
        return baselines(train, test, likelihood, self.classes, self.seed, None)


def baselines(
    train: Rows,
    test: Rows,
    likelihood: Likelihood,
    classes: bool,
    seed: int,
    progress: Progress | None,
) -> dict[str, Baseline]:
    """`base_rate`, `pooled` and `separate`. Classes cannot be pooled, and too many get none."""
    count, rng = len(train.tasks) if classes else 0, np.random.default_rng(seed)
    train, width = train[rng.permutation(len(train))], train.tasks.inputs.shape[1]
    folds = rng.permutation(len(train.tasks.inputs)) % _FOLDS
    fitting, outputs = fitter(likelihood, count), count or likelihood.outputs
    some = train[: train.affordable(TUNING_CELLS // outputs)]
    most = train[: train.affordable(FITTING_CELLS)]
    if len(most) * width * outputs > _MOST_CLASS_CELLS:
        return {}
    sample = "" if len(most) == len(train) else f", on {len(most):,} rows"

    def searched(model: Any, rows: Rows, **grid: Any) -> _Tuned:
        """The best point of the grid. The folds go by the row, which tasks may share."""
        split = PredefinedSplit(folds[rows.tasks.rows_of(rows.examples)])
        search = GridSearchCV(
            model, grid, scoring=_errors, cv=split, refit=False, error_score="raise"
        )
        found = search.fit(rows).cv_results_
        best = found["mean_test_loss"].argmin()
        means = (x[best] for key, x in found.items() if key.startswith("mean_test_nuisance"))
        loss, nuisance = found["mean_test_loss"][best], np.fromiter(means, float)
        return _Tuned(replace(model, **found["params"][best]), loss, nuisance)

    def tuned(model: Any, rows: Rows, *scales: str) -> _Tuned:
        """Each scale in turn goes up or down by a factor, for as long as that helps."""
        best = searched(model, rows)
        for factor, name in product(_FACTORS, scales):
            steps = np.array([1 / factor, factor])
            while True:
                scale = getattr(best.model, name)
                moved = searched(best.model, rows, **{name: scale * steps})
                if not moved.loss < best.loss - _PROGRESS:
                    break
                best, steps = moved, np.array([getattr(moved.model, name) / scale])
        return best

    def finished(description: str, best: _Tuned, rows: Rows) -> Baseline:
        found = test, best.model.fit(rows).predict(test), best.nuisance
        return Baseline(description, fitting.losses(*found), fitting.predictions(*found))

    constant = searched(_BaseRate(fitting), some)
    base = finished("the same answer for every row", constant, train)
    # Fits fail to converge only under penalties too weak to be chosen.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        best = tuned(_Linear(fitting), some, "scale")
        if classes:
            each = finished(f"a linear model for each class{sample}", best, most)
            return {"base_rate": base, "separate": each}
        name = "one linear model for all tasks"
        if width <= _WIDEST_FOR_TREES and outputs <= _MOST_OUTPUTS_FOR_TREES:
            trees = searched(_Trees(fitting, seed=seed), some, leaves=[4, 31])
            if trees.loss < best.loss:
                name, best = "one set of boosted trees for all tasks", trees
        pooled = finished(name + sample, best, most)
        if progress:
            progress(1, 2)
        with threadpool_limits(1, "blas"):  # on these sparse fits, its threads only contend
            best = tuned(_Separate(fitting), _whole_tasks(train, rng), "intercept", "slope")
            each = finished("a linear model for each task", best, train)
    new = ~np.isin(test.owners, train.owners)
    each.losses[new] = base.losses[new]  # with the spread between tasks, not that within one
    return {"base_rate": base, "pooled": pooled, "separate": each}


def _errors(model: _BaseRate, rows: Rows) -> dict[str, float]:
    answers = model.predict(rows)
    nuisance = model.fitter.nuisance(rows, answers)
    loss = np.average(model.fitter.losses(rows, answers, nuisance), weights=rows.weights)
    return {"loss": float(loss)} | {f"nuisance {i}": x for i, x in enumerate(nuisance)}


def _whole_tasks(train: Rows, rng: np.random.Generator) -> Rows:
    """A sample to tune on. The best penalty depends on a task's size, so none is cut short."""
    places = rng.permutation(len(train.tasks))[train.owners]
    last = np.searchsorted(np.bincount(places).cumsum(), train.affordable(TUNING_CELLS))
    return train[places <= last][: train.affordable(FITTING_CELLS // 2)]
