"""The model beside the baselines, over all rows and task by task."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ldr.data.examples import Examples, distinct
from ldr.data.folds import times_of
from ldr.data.table import Table
from ldr.evaluation import intervals
from ldr.evaluation.baselines import Baseline, Baselines, Rows
from ldr.evaluation.intervals import Interval
from ldr.evaluation.scores import Scores, trained_on
from ldr.fitted.state import ModelState
from ldr.progress import Progress
from ldr.wording import number

_FEWEST_TRAINING_ROWS = 10
_FALSE_DISCOVERIES, _FEWEST_TESTED_ROWS = 0.1, 5
_WITHOUT_SHARING = ("base_rate", "pooled", "separate")
_OF_THE_TASK = ("separate", "last_value")
_OF_ORDER = ("auc", "concordance")
NO_BASELINES = "baselines=false left the baselines out."
_UNSEEN_OVERLAP = "If the model was trained on some of the scored rows, that cannot be seen here."


class Method(NamedTuple):
    """The scores of the model or of a baseline."""

    description: str
    log_loss: Interval
    auc: Interval | None
    rmse: Interval | None
    accuracy: Interval | None
    concordance: Interval | None
    excess: Interval | None
    """A baseline's log loss less the model's, on the same rows."""


class Comparison(NamedTuple):
    """The model beside whatever baselines could be fitted."""

    methods: dict[str, Method]
    """The model is `ldr`."""
    by_task: pd.DataFrame
    """The scores' table, with each baseline's log loss, the `gain` on `separate`, and `worse`."""
    caveat: str | None
    """Why there are no baselines, or why they may be unfair."""
    shared: bool
    """Whether any task learned from another."""

    @property
    def verdict(self) -> str:
        """The model against the best baseline."""
        if not (best := self._best(self.methods)):
            return "The model was not compared with other methods."
        (value, lower, upper), name = best
        rival, gap = f"the best of the other methods, {name}", number(abs(value), 2)
        if lower > 0:
            return f"The model predicts better than {rival}: its log loss is lower by {gap}."
        if upper < 0:
            return f"The model predicts worse than {rival}: its log loss is higher by {gap}."
        return (
            f"Too close to call: the model is {'ahead of' if value > 0 else 'behind'} {rival}, by "
            f"{gap} in log loss, but chance could explain that."
        )

    @property
    def on_sharing(self) -> str | None:
        """The model against the best baseline that takes tasks as all alike, or as unrelated."""
        if not (self.shared and (best := self._best(_WITHOUT_SHARING))):
            return None
        (value, lower, upper), name = best
        gap = f"{number(abs(value), 2)} {'lower' if value > 0 else 'higher'} than with {name}"
        if lower > 0 or upper < 0:
            return f"Sharing {'helped' if lower > 0 else 'did not help'}: log loss is {gap}."
        return f"It is unclear whether sharing helped: log loss is {gap}, which could be chance."

    def to_json(self) -> dict[str, Any]:
        """Its entries in metrics.json."""

        def plain(value: Any) -> Any:
            if not isinstance(value, Interval):
                return value
            return {end: x if math.isfinite(x) else None for end, x in value._asdict().items()}

        methods = {
            name: {key: plain(value) for key, value in method._asdict().items()}
            for name, method in self.methods.items()
        }
        words = {"verdict": self.verdict, "on_sharing": self.on_sharing, "caveat": self.caveat}
        return words | {"methods": methods}

    def _best(self, names: Collection[str]) -> tuple[Interval, str] | None:
        chosen = (method for name, method in self.methods.items() if name in names)
        return min(((m.excess, m.description) for m in chosen if m.excess), default=None)


def alone(model: ModelState, scores: Scores, caveat: str) -> Comparison:
    """With no baselines, for the reason in the `caveat`."""
    rows = scores.rows
    own = _method(model, "this model", rows, rows["log_loss"], rows["prediction"])
    shared = model.network.sharing.shares and len(model.tasks) > 1
    return Comparison({"ldr": own._replace(excess=None)}, scores.by_task, caveat, shared)


def compare(
    model: ModelState, table: Table, scores: Scores, seed: int = 0, progress: Progress | None = None
) -> Comparison:
    """The `scores` are those that `evaluate` gave for this table."""
    splits = model.examples(table).by_split()
    if (train := splits.get("train")) is not None:  # not the tasks that the model was denied
        train = train.where(model.example_numbers(train) >= 0)
    if reason := _obstacle(model, scores, train):
        return alone(model, scores, reason)
    assert train is not None
    train_rows, test_rows = encoded(model, train, splits["test"])
    likelihood, classes = model.schema.likelihood, model.schema.layout.exclusive
    tuned = Baselines.tune(train_rows, likelihood, classes, seed, progress)
    found = tuned.results(train_rows, test_rows, likelihood)
    fitted = scores.rows["task"].isin(distinct(train.tasks))
    return beside(model, scores, found, fitted, _unfairness(model, train))


def encoded(model: ModelState, train: Examples, test: Examples) -> tuple[Rows, Rows]:
    """Both as the baselines take them, with the test rows that the model scores."""
    schema = model.schema
    if classes := schema.layout.exclusive:
        test = test.where(model.example_numbers(test) >= 0)
    ids = distinct(train.tasks).union(distinct(test.tasks))

    def rows(part: Examples) -> Rows:
        tasks = schema.tasks(part, ids.get_indexer(part.tasks).astype(np.int64), len(ids), False)
        return Rows.of(tasks, classes, times_of(part, schema.time))

    return rows(train), rows(test)


def beside(
    model: ModelState,
    scores: Scores,
    found: dict[str, Baseline],
    fitted: pd.Series,
    caveat: str | None = None,
) -> Comparison:
    """With what baselines found on the same rows. `fitted` marks those of tasks that they saw."""
    if not found:
        return alone(model, scores, "There are too many classes and inputs to tune a baseline.")
    if not fitted.any():  # a task with no rows has no model of its own
        found = {name: baseline for name, baseline in found.items() if name not in _OF_THE_TASK}
    methods, by_task, _, shared = alone(model, scores, "")
    rows, by_task, losses = scores.rows, by_task.set_index("task"), {}
    for name, (description, own_losses, answers) in found.items():
        losses[name] = pd.Series(own_losses)
        methods[name] = _method(model, description, rows, losses[name], pd.Series(answers))
        by_task[f"{name}_log_loss"] = losses[name].groupby(rows["task"]).mean()
    if fitted.any():
        gains = _gains((losses["separate"] - rows["log_loss"])[fitted], rows["task"][fitted])
        by_task = by_task.join(gains).assign(worse=lambda joined: joined["worse"].eq(True))
    return Comparison(methods, by_task.reset_index(), caveat, shared)


def _obstacle(model: ModelState, scores: Scores, train: Examples | None) -> str | None:
    if scores.overall["in_sample"]:
        return "Baselines need rows that the model was not trained on."
    if train is None:
        return (
            "The file has no training rows for baselines: those need a split column of train and "
            f"test. {_UNSEEN_OVERLAP}"
        )
    if scores.overall["split"] != "test":
        return "Every row is scored, so none is left to fit baselines to."
    if len(train) < _FEWEST_TRAINING_ROWS:
        return f"The file's {len(train)} training rows of known tasks are too few for baselines."
    if model.schema.layout.exclusive and len(distinct(train.tasks)) < len(model.tasks):
        return "Baselines need training rows of all the classes that the model chooses among."
    return None


def _unfairness(model: ModelState, train: Examples) -> str | None:
    learned = max(model.tasks["rows"].sum(), int(model.laplace_prior().get("rows", 0)))
    if learned == len(train) and trained_on(model, train):
        return None
    return (
        f"The baselines learned from this file's {len(train):,} training rows, and the model from "
        f"{learned:,} that are not all the same, so the comparison may be unfair. {_UNSEEN_OVERLAP}"
    )


def _method(
    model: ModelState, description: str, rows: pd.DataFrame, losses: pd.Series, answers: pd.Series
) -> Method:
    groups, metrics = rows["row"], dict.fromkeys(intervals.METRICS)
    if not model.schema.layout.exclusive:
        name = model.schema.likelihood.metric
        folds = rows.get("fold", np.zeros(len(rows)))
        if name in _OF_ORDER and (answers.groupby(folds).nunique() == 1).all():
            answers = 0 * answers  # a fold's base rate is lowest where its own rows are highest
        metrics[name] = intervals.METRICS[name](rows.assign(prediction=answers))
    excess = intervals.mean(losses - rows["log_loss"], groups)
    return Method(description, intervals.mean(losses, groups), excess=excess, **metrics)


def _gains(gains: pd.Series, tasks: pd.Series) -> pd.DataFrame:
    """Among many tasks some lose by chance, so the share of false alarms is controlled.

    A few rows can agree by luck, so no task is taken to vary less than the usual one. Log losses
    have long tails, so the mean of very few is too far from normal to be tested at all.
    """
    groups = gains.groupby(tasks)
    mean, sizes = groups.mean(), groups.size()
    spare = len(gains) - len(sizes)
    usual = (groups.var() * (sizes - 1)).sum() / spare if spare else gains.var()
    error = np.sqrt(groups.var().fillna(0).clip(lower=usual) / sizes)
    chances = np.nan_to_num(stats.t.cdf(mean / error, spare or len(gains) - 1), nan=1.0)
    chances[sizes < _FEWEST_TESTED_ROWS] = 1.0
    worse = stats.false_discovery_control(chances) <= _FALSE_DISCOVERIES
    return pd.DataFrame({"gain": mean, "gain_stderr": error, "worse": worse})
