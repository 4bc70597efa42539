"""The simple options, tuned by cross-validation on training rows, on the model's own inputs."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from threadpoolctl import threadpool_limits

from ldr.likelihoods.base import Likelihood
from ldr.nn.predictor import slices
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks

Array = NDArray[np.float64]

_FOLDS, _PROGRESS = 5, 1e-4
_FACTORS = 4, 2  # a coarse search, and then a fine one
_WIDEST_FOR_TREES = 256
# Rows times inputs: in a sample to tune on, and in any one fit.
_TUNING_CELLS, _FITTING_CELLS, _NARROWEST = 1 << 19, 1 << 24, 16
_FEWEST_TUNING_ROWS = 2000
_MOST_CLASS_CELLS = 1 << 28


@dataclass(frozen=True)
class Rows:
    """Examples of `tasks`, which index like an array. Their inputs are fetched only when needed."""

    tasks: Tasks
    examples: Indices
    owners: Indices
    labels: Array

    @classmethod
    def of(cls, tasks: Tasks, classes: bool) -> "Rows":
        """All the examples. Among `classes`, the label is the number of the class."""
        owners = np.empty(len(tasks.order), np.int64)
        owners[tasks.order] = tasks.owners
        labels = owners if classes else tasks.labels.numpy()
        return cls(tasks, np.arange(len(owners)), owners, labels.astype(float))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: Any) -> "Rows":
        return Rows(self.tasks, self.examples[key], self.owners[key], self.labels[key])

    @property
    def shape(self) -> tuple[int]:
        """By which scikit-learn knows an array."""
        return (len(self),)

    @property
    def inputs(self) -> Array:
        """With a column of ones."""
        inputs = self.tasks.inputs.numpy()[self.tasks.rows_of(self.examples)]
        return np.c_[inputs, np.ones(len(inputs))]

    def affordable(self, cells: int) -> int:
        """How many rows have about so many inputs in all."""
        return max(cells // max(self.tasks.inputs.shape[1], _NARROWEST), _FEWEST_TUNING_ROWS)


class Baseline(NamedTuple):
    """A simple option's results on the test examples."""

    description: str
    losses: Array
    predictions: Array
    """The encoded label's mean; or, for classes, the true one's probability."""


class _Tuned(NamedTuple):
    """A model, and its errors in cross-validation."""

    model: Any
    loss: float
    rmse: float


@dataclass(eq=False, repr=False)
class _BaseRate(BaseEstimator):
    """The same answer for every row. The other baselines change how it is found."""

    likelihood: Likelihood
    classes: int = 0

    def fit(self, rows: Rows) -> Self:
        self.train_ = rows
        return self

    def predict(self, rows: Rows) -> Array:
        if not self.classes:
            return np.full(len(rows), self.likelihood.base_rate(self.train_.labels))
        counts = np.bincount(self.train_.owners, minlength=self.classes) + 1
        return counts[rows.owners] / counts.sum()

    def losses(self, rows: Rows, predictions: Array, rmse: float) -> Array:
        labels = np.ones(len(rows)) if self.classes else rows.labels
        return self.likelihood.baseline_losses(labels, predictions, rmse)

    def _answers(self, model: Any, encode: Any, train: Rows, test: Rows) -> Array:
        """Of a scikit-learn model. A blank row for each pseudo-label lets a sample lack a label."""
        added = np.arange(self.classes) if self.classes else self.likelihood.pseudo_labels
        inputs = encode(train)
        stack = sparse.vstack if sparse.issparse(inputs) else np.vstack
        blank = 0 * inputs[np.zeros(len(added), int)]
        model.fit(stack([inputs, blank]), np.r_[train.labels, added])

        def answer(rows: Rows) -> Array:
            if not is_classifier(model):
                return model.predict(encode(rows))
            wanted = rows.owners if self.classes else 1
            return model.predict_proba(encode(rows))[np.arange(len(rows)), wanted]

        parts = slices(len(test), test.affordable(_TUNING_CELLS))
        return np.concatenate([answer(test[part]) for part in parts])


@dataclass(eq=False, repr=False)
class _Linear(_BaseRate):
    """Its weights have the prior N(0, 1), so the inputs' scale sets their penalty."""

    scale: float = 0.2

    def predict(self, rows: Rows) -> Array:
        model = self.likelihood.linear_baseline(len(self.train_))
        return self._answers(model, lambda some: self.scale * some.inputs, self.train_, rows)


@dataclass(eq=False, repr=False)
class _Trees(_BaseRate):
    leaves: int = 31
    seed: int = 0

    def predict(self, rows: Rows) -> Array:
        model, labels = self.likelihood.tree_baseline(), self.train_.labels
        # Early stopping sets rows aside, and a classifier needs both labels among them.
        rarest = min(labels.sum(), (1 - labels).sum()) if is_classifier(model) else len(labels)
        model.set_params(max_iter=300, max_leaf_nodes=self.leaves, l2_regularization=5.0)
        model.set_params(early_stopping=bool(rarest >= 20), random_state=self.seed % 2**32)
        return self._answers(model, lambda some: some.inputs, self.train_, rows)


@dataclass(eq=False, repr=False)
class _Separate(_BaseRate):
    """A linear model for each task. Many are fitted as one, with a block of columns for each."""

    intercept: float = 1.0
    slope: float = 0.2

    def predict(self, rows: Rows) -> Array:
        answers, train = super().predict(rows), self.train_
        sizes = np.bincount(train.owners, minlength=len(train.tasks))
        groups = (sizes.cumsum() - sizes) // train.affordable(_FITTING_CELLS // 8)
        groups[sizes == 0] = -1
        for group in np.setdiff1d(groups[rows.owners], [-1]):
            own = train[groups[train.owners] == group][: train.affordable(_FITTING_CELLS)]
            asked, model = groups[rows.owners] == group, self.likelihood.linear_baseline(len(own))
            blocks = partial(self._blocks, np.flatnonzero(groups == group))
            answers[asked] = self._answers(model, blocks, own, rows[asked])
        return answers

    def _blocks(self, tasks: Indices, rows: Rows) -> sparse.csr_matrix:
        inputs = rows.inputs
        count, width = inputs.shape
        inputs *= np.repeat([self.slope, self.intercept], [width - 1, 1])
        columns = np.searchsorted(tasks, rows.owners)[:, None] * width + np.arange(width)
        parts = inputs.ravel(), columns.ravel(), width * np.arange(count + 1)
        return sparse.csr_matrix(parts, (count, len(tasks) * width))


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
    some = train[: train.affordable(_TUNING_CELLS // max(count, 1))]
    most = train[: train.affordable(_FITTING_CELLS)]
    if len(most) * width * count > _MOST_CLASS_CELLS:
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
        loss, rmse = found["mean_test_loss"][best], found["mean_test_square"][best] ** 0.5
        return _Tuned(replace(model, **found["params"][best]), loss, rmse)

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
        predictions = best.model.fit(rows).predict(test)
        return Baseline(description, best.model.losses(test, predictions, best.rmse), predictions)

    constant = searched(_BaseRate(likelihood, count), some)
    base = finished("the same answer for every row", constant, train)
    # Fits fail to converge only under penalties too weak to be chosen.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        best = tuned(_Linear(likelihood, count), some, "scale")
        if classes:
            each = finished(f"a linear model for each class{sample}", best, most)
            return {"base_rate": base, "separate": each}
        name = "one linear model for all tasks"
        if width <= _WIDEST_FOR_TREES:
            trees = searched(_Trees(likelihood, seed=seed), some, leaves=[4, 31])
            if trees.loss < best.loss:
                name, best = "one set of boosted trees for all tasks", trees
        pooled = finished(name + sample, best, most)
        if progress:
            progress(1, 2)
        with threadpool_limits(1, "blas"):  # on these sparse fits, its threads only contend
            best = tuned(_Separate(likelihood), _whole_tasks(train, rng), "intercept", "slope")
            each = finished("a linear model for each task", best, train)
    new = ~np.isin(test.owners, train.owners)
    each.losses[new] = base.losses[new]  # with the spread between tasks, not that within one
    return {"base_rate": base, "pooled": pooled, "separate": each}


def _errors(model: _BaseRate, rows: Rows) -> dict[str, float]:
    predictions = model.predict(rows)
    square = np.mean((rows.labels - predictions) ** 2)
    return {"loss": model.losses(rows, predictions, square**0.5).mean(), "square": square}


def _whole_tasks(train: Rows, rng: np.random.Generator) -> Rows:
    """A sample to tune on. The best penalty depends on a task's size, so none is cut short."""
    places = rng.permutation(len(train.tasks))[train.owners]
    last = np.searchsorted(np.bincount(places).cumsum(), train.affordable(_TUNING_CELLS))
    return train[places <= last][: train.affordable(_FITTING_CELLS // 2)]
