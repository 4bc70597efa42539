"""The simple options, tuned by cross-validation on training rows, on the model's own inputs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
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
_STEP, _MOST_STEPS, _PROGRESS = 2.0, 14, 1e-5
_LEAVES = (4, 31)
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

    def answer(self, estimator: Any, code: Callable[[Rows], Any], train: Rows, test: Rows) -> Array:
        inputs, labels = code(train), train.labels
        if self.values:  # a blank row of each label lets a sample lack one
            blank = sparse.csr_matrix((self.values, inputs.shape[1]))
            dense = isinstance(inputs, np.ndarray)
            inputs = np.r_[inputs, blank.toarray()] if dense else sparse.vstack([inputs, blank])
            labels = np.r_[labels, np.arange(self.values)]
        estimator.fit(inputs, labels)
        step = test.affordable(_TUNING_CELLS)
        parts = (test.take(slice(i, i + step)) for i in range(0, len(test.labels), step))
        if not self.values:
            return np.concatenate([estimator.predict(code(part)) for part in parts])
        return np.concatenate([estimator.predict_proba(code(p))[self._asked(p)] for p in parts])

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
    """`base_rate`, `pooled` and `separate`. Classes cannot be pooled, and too many get none."""
    values = len(train.tasks) if classes else 2 * (likelihood == "bernoulli")
    kind, rng = _Labels(values, classes), np.random.default_rng(seed)
    train, width = train.take(rng.permutation(len(train.labels))), train.tasks.inputs.shape[1]
    folds = rng.permutation(len(train.tasks.inputs)) % _FOLDS  # by the row, which tasks may share
    some = train.take(slice(train.affordable(_TUNING_CELLS // (values if classes else 1))))
    most = train.take(slice(train.affordable(_FITTING_CELLS)))
    if classes and len(most.labels) * width * values > _MOST_CLASS_CELLS:
        return {}
    sample = "" if len(most.labels) == len(train.labels) else f", on {len(most.labels):,} rows"

    def finished(description: str, learner: Learner, trial: "_Trial", rows: Rows) -> Baseline:
        answers = learner(rows, test)
        return Baseline(description, kind.losses(test.labels, answers, trial(learner)[1]), answers)

    pooled = _Trial(kind, some, folds)
    base = finished("the same answer for every row", kind.base_rate, pooled, train)
    # Fits fail to converge only under penalties too weak to be chosen.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        best = pooled.tuned(partial(_linear, kind), [0.2])
        if classes:
            each = finished(f"a linear model for each class{sample}", best, pooled, most)
            return {"base_rate": base, "separate": each}
        name = "one linear model for all tasks"
        if width <= _WIDEST_FOR_TREES:
            trees = min((partial(_trees, kind, leaves, seed) for leaves in _LEAVES), key=pooled)
            if pooled(trees) < pooled(best):
                name, best = "one set of boosted trees for all tasks", trees
        together = finished(name + sample, best, pooled, most)
        if progress:
            progress(1, 2)
        apart = _Trial(kind, _whole_tasks(train, rng), folds)
        best = apart.tuned(partial(_each_task, kind), [0.2, 1.0])
        each = finished("a linear model for each task", best, apart, train)
    new = ~np.isin(test.owners, train.owners)
    each.losses[new] = base.losses[new]  # with the spread between tasks, not that within one
    return {"base_rate": base, "pooled": together, "separate": each}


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

    def tuned(self, family: Callable[..., Array], scales: list[float]) -> Learner:
        """Doubles or halves each scale in turn, for as long as that helps."""
        learner = cache(lambda scales: partial(family, *scales))
        best = tuple(scales)
        for place, factor in product([*range(len(scales))][::-1] * 2, (_STEP, 1 / _STEP)):
            for _ in range(_MOST_STEPS):
                moved = (*best[:place], best[place] * factor, *best[place + 1 :])
                if not self(learner(moved))[0] < self(learner(best))[0] - _PROGRESS:
                    break
                best = moved
        return learner(best)


def _whole_tasks(train: Rows, rng: np.random.Generator) -> Rows:
    """A sample to tune on. The best penalty depends on a task's size, so none is cut short."""
    places = rng.permutation(len(train.tasks))[train.owners]
    last = np.searchsorted(np.bincount(places).cumsum(), train.affordable(_TUNING_CELLS))
    return train.take(np.flatnonzero(places <= last)[: train.affordable(_FITTING_CELLS // 2)])


def _penalised(kind: _Labels) -> Any:
    """Its weights have the prior N(0, 1), so a column's scale sets its penalty."""
    return LogisticRegression(solver="newton-cg", tol=1e-5) if kind.values else Ridge(tol=1e-6)


def _linear(kind: _Labels, scale: float, train: Rows, test: Rows) -> Array:
    return kind.answer(_penalised(kind), lambda rows: scale * rows.inputs, train, test)


def _trees(kind: _Labels, leaves: int, seed: int, train: Rows, test: Rows) -> Array:
    build = HistGradientBoostingClassifier if kind.values else HistGradientBoostingRegressor
    # Early stopping sets rows aside, and needs both labels among them.
    enough = min(train.labels.sum(), (1 - train.labels).sum()) if kind.values else len(train.labels)
    estimator = build(
        max_iter=300,
        max_leaf_nodes=leaves,
        l2_regularization=5.0,
        early_stopping=bool(enough >= 20),
        random_state=seed % 2**32,
    )
    return kind.answer(estimator, lambda rows: rows.inputs, train, test)


def _each_task(kind: _Labels, slope: float, intercept: float, train: Rows, test: Rows) -> Array:
    """Many tasks at a time, as one model with a block of columns for each."""
    answers, most = kind.base_rate(train, test), train.affordable(_FITTING_CELLS // 8)
    sizes = np.bincount(train.owners, minlength=len(train.tasks))
    groups = np.where(sizes > 0, (sizes.cumsum() - sizes) // most, -1)
    for group in np.setdiff1d(groups[test.owners], [-1]):
        members, asked = np.flatnonzero(groups == group), groups[test.owners] == group
        own = np.flatnonzero(groups[train.owners] == group)[: train.affordable(_FITTING_CELLS)]
        code = partial(_blocks, members, (slope, intercept))
        answers[asked] = kind.answer(_penalised(kind), code, train.take(own), test.take(asked))
    return answers


def _blocks(tasks: Indices, scales: Sequence[float], rows: Rows) -> sparse.csr_matrix:
    inputs = rows.inputs
    count, width = inputs.shape
    inputs *= np.repeat(scales, [width - 1, 1])
    columns = np.searchsorted(tasks, rows.owners)[:, None] * width + np.arange(width)
    parts = inputs.ravel(), columns.ravel(), width * np.arange(count + 1)
    return sparse.csr_matrix(parts, (count, len(tasks) * width))
