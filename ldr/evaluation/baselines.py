"""The simple options, tuned by cross-validation on training rows, on the model's own inputs."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from ldr.data.tasks import Indices, Tasks
from ldr.progress import Progress

Array = NDArray[np.float64]

_FOLDS = 5
_SLOPES, _INTERCEPTS = (0.01, 0.03, 0.1, 0.2, 0.4, 1.0, 3.0), (0.1, 0.3, 1.0, 3.0)
_TREES = ((4, 0.1), (31, 0.1))
_WIDEST_FOR_TREES = 256
# Rows times inputs: in a sample to tune on, and in any one fit.
_TUNING_CELLS, _FITTING_CELLS, _NARROWEST = 1 << 19, 1 << 24, 16
_FEWEST_TUNING_ROWS = 2000
_MOST_CLASS_CELLS = 1 << 28


class Rows(NamedTuple):
    """Examples by their numbers in `tasks`, whose inputs are fetched only when needed."""

    tasks: Tasks
    examples: Indices
    owners: Indices
    labels: Array

    @classmethod
    def of(cls, tasks: Tasks, classes: bool) -> "Rows":
        owners = np.empty(len(tasks.order), np.int64)
        owners[tasks.order] = tasks.owners
        labels = owners if classes else tasks.labels.numpy()
        return cls(tasks, np.arange(len(owners)), owners, labels.astype(float))

    @property
    def inputs(self) -> Array:
        """With a column of ones."""
        inputs = self.tasks.inputs.numpy()[self.tasks.rows_of(self.examples)]
        return np.c_[inputs, np.ones(len(inputs))]

    def take(self, chosen: NDArray[Any] | slice) -> "Rows":
        return Rows(self.tasks, self.examples[chosen], self.owners[chosen], self.labels[chosen])

    def affordable(self, cells: int) -> int:
        return max(cells // max(self.tasks.inputs.shape[1], _NARROWEST), _FEWEST_TUNING_ROWS)


class Baseline(NamedTuple):
    description: str
    losses: Array
    """Each test example's log loss, on coded labels."""
    predictions: Array


Learner = Callable[[Rows, Rows], Array]
"""From training and test rows, each test label's mean; or its probability, for classes."""


@dataclass(frozen=True)
class _Labels:
    """What the kind of label changes."""

    values: int
    """Two, or the number of classes, or zero for numbers."""
    classes: bool

    def answer(self, estimator: Any, inputs: Any, train: Rows, queries: Any, test: Rows) -> Array:
        if not self.values:
            return np.asarray(estimator.fit(inputs, train.labels).predict(queries))
        # A blank row of each label lets a sample lack one, and keeps every rate above zero.
        blank = sparse.csr_matrix((self.values, inputs.shape[1]))
        inputs = (
            sparse.vstack([inputs, blank], "csr")
            if sparse.issparse(inputs)
            else np.r_[inputs, blank.toarray()]
        )
        estimator.fit(inputs, np.r_[train.labels, np.arange(self.values)])
        return np.asarray(estimator.predict_proba(queries)[self._asked(test)])

    def base_rate(self, train: Rows, test: Rows) -> Array:
        if not self.values:
            return np.full(len(test.labels), train.labels.mean())
        counts = np.bincount(train.labels.astype(int), minlength=self.values) + 1
        return np.asarray((counts / counts.sum())[self._asked(test)[1]])

    def losses(self, labels: Array, answers: Array, spread: float) -> Array:
        if not self.values:
            return np.asarray(-stats.norm.logpdf(labels, answers, spread))
        right = answers if self.classes else np.where(labels == 1, answers, 1 - answers)
        return -np.log(right.clip(1e-12))

    def _asked(self, test: Rows) -> tuple[Indices, Indices]:
        wanted = test.labels if self.classes else np.ones_like(test.labels)
        return np.arange(len(wanted)), wanted.astype(np.int64)


def baselines(
    train: Rows, test: Rows, likelihood: str, classes: bool, seed: int, progress: Progress | None
) -> dict[str, Baseline]:
    """`base_rate`, `pooled` and `separate`. Classes cannot be pooled, and may be too many."""
    values = len(train.tasks) if classes else 2 * (likelihood == "bernoulli")
    kind, rng = _Labels(values, classes), np.random.default_rng(seed)
    train = train.take(rng.permutation(len(train.labels)))
    folds = rng.permutation(len(train.tasks.inputs)) % _FOLDS  # by the row, which tasks may share
    some = train.take(slice(train.affordable(_TUNING_CELLS)))
    most = train.take(slice(train.affordable(_FITTING_CELLS)))
    sample = "" if len(most.labels) == len(train.labels) else f", on {len(most.labels):,} rows"

    def finished(description: str, learner: Learner, trial: "_Trial", rows: Rows) -> Baseline:
        answers = learner(rows, test)
        return Baseline(description, kind.losses(test.labels, answers, trial(learner)[1]), answers)

    pooled = _Trial(kind, some, folds)
    found = {"base_rate": finished("the same answer for every row", kind.base_rate, pooled, train)}
    if classes and len(most.labels) * train.tasks.inputs.shape[1] * values > _MOST_CLASS_CELLS:
        return found
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # under priors too wide to be chosen
        best = pooled.best(partial(_linear, kind, scale) for scale in _SLOPES)
        if classes:
            name = f"a linear model for each class{sample}"
            return found | {"separate": finished(name, best, pooled, most)}
        name = "one linear model for all tasks"
        if train.tasks.inputs.shape[1] <= _WIDEST_FOR_TREES:
            trees = pooled.best(partial(_trees, kind, *shape, seed) for shape in _TREES)
            if pooled(trees) < pooled(best):
                name, best = "one set of boosted trees for all tasks", trees
        found["pooled"] = finished(name + sample, best, pooled, most)
        if progress:
            progress(1, 2)

        apart = _Trial(kind, _whole_tasks(train, rng), folds)
        learner = cache(lambda *scales: partial(_each_task, kind, *scales))
        slope = min(_SLOPES, key=lambda slope: apart(learner(slope, 1.0)))
        best = apart.best(learner(slope, intercept) for intercept in _INTERCEPTS)
        return found | {"separate": finished("a linear model for each task", best, apart, train)}


class _Trial:
    """Cross-validates learners on one set of folds, each learner once."""

    def __init__(self, kind: _Labels, rows: Rows, folds: Indices) -> None:
        self._kind, self._rows = kind, rows
        self._folds = folds[rows.tasks.rows_of(rows.examples)]
        self._results: dict[Learner, tuple[float, float]] = {}

    def __call__(self, learner: Learner) -> tuple[float, float]:
        """Its log loss, and the root mean square of its errors."""
        if learner not in self._results:
            rows, answers = self._rows, np.empty(len(self._folds))
            for held in (self._folds == fold for fold in np.unique(self._folds)):
                answers[held] = learner(rows.take(~held), rows.take(held))
            spread = max(float(np.mean((rows.labels - answers) ** 2) ** 0.5), 1e-4)
            self._results[learner] = self._kind.losses(rows.labels, answers, spread).mean(), spread
        return self._results[learner]

    def best(self, learners: Iterable[Learner]) -> Learner:
        return min(learners, key=self)


def _whole_tasks(train: Rows, rng: np.random.Generator) -> Rows:
    """A sample to tune on. The best penalty depends on a task's size, so none is cut short."""
    places = rng.permutation(len(train.tasks))[train.owners]
    last = np.searchsorted(np.bincount(places).cumsum(), train.affordable(_TUNING_CELLS))
    return train.take(np.flatnonzero(places <= last)[: train.affordable(_FITTING_CELLS // 2)])


def _penalised(kind: _Labels) -> Any:
    """Its weights have the prior N(0, 1), so a column's scale sets its penalty."""
    return LogisticRegression(solver="newton-cg", tol=1e-5) if kind.values else Ridge(tol=1e-6)


def _linear(kind: _Labels, scale: float, train: Rows, test: Rows) -> Array:
    return kind.answer(_penalised(kind), scale * train.inputs, train, scale * test.inputs, test)


def _trees(kind: _Labels, leaves: int, rate: float, seed: int, train: Rows, test: Rows) -> Array:
    build = HistGradientBoostingClassifier if kind.values else HistGradientBoostingRegressor
    # Early stopping sets rows aside, and needs both labels among them.
    enough = min(train.labels.sum(), (1 - train.labels).sum()) if kind.values else len(train.labels)
    estimator = build(
        learning_rate=rate,
        max_iter=300,
        max_leaf_nodes=leaves,
        l2_regularization=5.0,
        early_stopping=bool(enough >= 20),
        random_state=seed % 2**32,
    )
    return kind.answer(estimator, train.inputs, train, test.inputs, test)


def _each_task(kind: _Labels, slope: float, intercept: float, train: Rows, test: Rows) -> Array:
    """Many tasks at a time, as one model with a block of columns for each."""
    answers, most = kind.base_rate(train, test), train.affordable(_FITTING_CELLS // 8)
    sizes = np.bincount(train.owners, minlength=len(train.tasks))
    groups = np.where(sizes > 0, (sizes.cumsum() - sizes) // most, -1)
    for group in np.setdiff1d(groups[test.owners], [-1]):
        members, asked = np.flatnonzero(groups == group), groups[test.owners] == group
        own = np.flatnonzero(groups[train.owners] == group)[: train.affordable(_FITTING_CELLS)]
        rows, queries = train.take(own), test.take(asked)
        inputs, wanted = (_blocks(part, members, (slope, intercept)) for part in (rows, queries))
        answers[asked] = kind.answer(_penalised(kind), inputs, rows, wanted, queries)
    return answers


def _blocks(rows: Rows, tasks: Indices, scales: Sequence[float]) -> sparse.csr_matrix:
    inputs = rows.inputs
    count, width = inputs.shape
    inputs *= np.repeat(scales, [width - 1, 1])
    columns = np.searchsorted(tasks, rows.owners)[:, None] * width + np.arange(width)
    parts = inputs.ravel(), columns.ravel(), width * np.arange(count + 1)
    return sparse.csr_matrix(parts, (count, len(tasks) * width))
