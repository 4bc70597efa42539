"""The simple options that the model is compared with, on its own inputs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from ldr.evaluation.baselines.formulas import Normal
from ldr.evaluation.baselines.last_value import History
from ldr.evaluation.baselines.mixed import mixed_model
from ldr.evaluation.baselines.options import Linear, Trees
from ldr.evaluation.baselines.rows import FITTING_CELLS, Array, Rows
from ldr.evaluation.baselines.search import Search
from ldr.evaluation.baselines.task_noise import losses_by_task
from ldr.evaluation.baselines.tuning import FEWEST_PAIRS, Setting, Training
from ldr.likelihoods.base import Likelihood
from ldr.progress import Progress


class Baseline(NamedTuple):
    """A simple option's results on the test examples."""

    description: str
    losses: Array
    predictions: Array
    """As the model's `prediction`; or, for classes, the true one's probability."""


@dataclass(frozen=True)
class Baselines:
    """The settings of the simple options, which suit any encoding of similar rows."""

    classes: bool
    seed: int
    settings: dict[str, Setting]
    correlated: bool = False
    """Whether a task's random effects are, in `mixed`."""
    spread: float = 1.0
    """How far from the base rate `last_value` lets a label put its logit."""
    for_new_tasks: dict[str, Setting] = field(default_factory=dict)
    """Tuned when `results` first meets a task without training rows, as most tables have none."""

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
        training, settings = Training(train, likelihood, classes, seed), {}
        if not training.affordable:
            return cls(classes, seed, {})
        searches = training.base_rate, training.pooled, training.separate, training.trees
        with _fitting():
            for done, search in enumerate(searches, 1):
                if setting := search():
                    settings[search.__name__] = setting
                if progress:
                    progress(done, len(searches) + 1)
            return cls(classes, seed, settings, training.correlated(), training.spread())

    def results(self, train: Rows, test: Rows, likelihood: Likelihood) -> dict[str, Baseline]:
        """Each baseline, fitted to `train` and scored on `test`. Too many classes get none."""
        training = Training(train, likelihood, self.classes, self.seed)
        if not (self.settings and training.affordable):
            return {}
        with _fitting():
            if self.classes:
                found = {name: _scores(training, x, test) for name, x in self.settings.items()}
            else:
                found = self._of_tasks(training, test)
        return {name: Baseline(self._described(name, training), *x) for name, x in found.items()}

    def _of_tasks(self, training: Training, test: Rows) -> dict[str, Array]:
        train, settings = training.rows, self.settings
        known = np.isin(test.owners, train.owners)
        if not (known.all() or self.for_new_tasks):
            self.for_new_tasks.update(training.for_new_tasks(settings))

        def scores(name: str) -> Array:
            found = np.empty((2, len(test)))
            for chosen, own in (known, settings), (~known, self.for_new_tasks):
                if chosen.any():
                    found[:, chosen] = _scores(training, own[name], test[chosen])
            return found

        base = scores("base_rate")
        found = {"base_rate": base, "pooled": scores("pooled"), "separate": base.copy()}
        if known.any():
            found["separate"][:, known] = _separate(training, settings["separate"], test[known])
        found["mixed"] = mixed_model(training.fitter.formulas, train, test, self.correlated)
        if "trees" in settings:
            found["trees"] = scores("trees")
        if train.times is not None and test.times is not None:
            found["last_value"] = _last_value(training, self.spread, test, base)
        return found

    def _described(self, name: str, training: Training) -> str:
        rows, option = training.rows, self.settings[name].option if name in self.settings else None
        pooled = "set of boosted trees" if isinstance(option, Trees) else "linear model"
        description = {
            "base_rate": "the same answer for every row",
            "pooled": f"one {pooled} for all tasks",
            "separate": f"a linear model for each {'class' if self.classes else 'task'}",
            "mixed": "a linear mixed model",
            "trees": "boosted trees that see the task" + " and the groups" * bool(rows.groups),
            "last_value": "a forecast from each task's last value",
        }[name]
        fitted = len(training.rows_for(option) if option else rows)
        return description + f", on {fitted:,} rows" * (fitted < len(rows))


def _scores(training: Training, setting: Setting, test: Rows) -> Array:
    """The losses and the predictions [2, rows], as from each of the functions below."""
    answers = setting.option.answers(training.fitter, training.rows_for(setting.option), test)
    return training.fitter.scores(test, answers, training.nuisance(setting))


def _separate(training: Training, setting: Setting, test: Rows) -> Array:
    """Measurements get a noise level for each task, from that task's held-out errors."""
    fitter, train = training.fitter, training.rows
    if not isinstance(normal := fitter.formulas, Normal):
        return _scores(training, setting, test)
    search = Search.by_rows(fitter, train, training.seed)
    held, answers = search.until(train.affordable(FITTING_CELLS // 16)).held_out(setting.option)
    means = setting.option.answers(fitter, train, test)
    losses = losses_by_task(held, held.labels - answers, test, test.labels - means)
    predictions = fitter.predictions(test, means, training.nuisance(setting))
    return np.stack([losses + np.log(normal.scales(test)), predictions])


def _last_value(training: Training, spread: float, test: Rows, base: Array) -> Array:
    """A regression on the last value. Rows that have none keep the `base` rate's scores."""
    fitter, found = training.fitter, base.copy()
    history = History(fitter.formulas, training.rows, spread)
    pairs, (follows, asked) = history.before(training.rows)[1], history.before(test)
    pairs = pairs[: pairs.affordable(FITTING_CELLS // 8 // training.outputs)]
    if len(asked) and np.count_nonzero(pairs.weights) >= FEWEST_PAIRS:
        own, answers = (Linear(spread).answers(fitter, pairs, rows) for rows in (pairs, asked))
        found[:, follows] = fitter.scores(asked, answers, fitter.nuisance(pairs, own))
    return found


@contextmanager
def _fitting() -> Iterator[None]:
    # Fits fail to converge only under penalties too weak to be chosen.
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        threadpool_limits(1, "blas"),  # on the many small or sparse fits, its threads only contend
    ):
        yield
