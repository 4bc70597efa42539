"""Whether sharing helped: the model beside the baselines, over all rows and task by task."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ldr.data.examples import Examples, distinct
from ldr.data.table import Table
from ldr.errors import listing
from ldr.evaluation import intervals
from ldr.evaluation.baselines import baselines
from ldr.evaluation.intervals import Interval
from ldr.evaluation.rows import Rows
from ldr.evaluation.scores import Scores, trained_on
from ldr.fitted.state import ModelState
from ldr.progress import Progress

_FEWEST_TRAINING_ROWS = 10
_FALSE_DISCOVERIES, _FEWEST_TESTED_ROWS = 0.1, 5
_OUTCOMES = {
    True: ("Sharing helped", "Sharing did not help"),
    False: ("The model, which shares nothing, won", "The model, which shares nothing, lost"),
}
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
        """One sentence on the model against the best baseline."""
        others = [(m.excess, m.description) for m in self.methods.values() if m.excess]
        if not others:
            return "The model was not compared with baselines."
        (value, lower, upper), name = min(others)
        best, size = f"the best simple option, {name}", f"{abs(value):.2g} nats a row"
        won, lost = _OUTCOMES[self.shared]
        if lower > 0:
            return f"{won}: log loss is {size} lower than with {best}."
        if upper < 0:
            return f"{lost}: log loss is {size} higher than with {best}."
        return f"Too close to call: chance could explain the gap of {size} to {best}."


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
    rows, likelihood = scores.rows, model.schema.likelihood
    classes, test = model.schema.layout.exclusive, splits["test"]
    if classes:
        test = test.where(model.example_numbers(test) >= 0)
    ids = distinct(train.tasks).union(distinct(test.tasks))

    def encoded(part: Examples) -> Rows:
        numbers = ids.get_indexer(part.tasks).astype(np.int64)
        return Rows.of(model.schema.tasks(part, numbers, len(ids), warn=False), classes)

    found = baselines(encoded(train), encoded(test), likelihood, classes, seed, progress)
    if not found:
        return alone(model, scores, "There are too many classes and inputs to tune a baseline.")
    methods, by_task, _, shared = alone(model, scores, "")
    by_task, losses = by_task.set_index("task"), {}
    for name, (description, own_losses, answers) in found.items():
        losses[name] = pd.Series(own_losses)
        methods[name] = _method(model, description, rows, losses[name], pd.Series(answers))
        by_task[f"{name}_log_loss"] = losses[name].groupby(rows["task"]).mean()
    if (fitted := rows["task"].isin(distinct(train.tasks))).any():
        gains = _gains((losses["separate"] - rows["log_loss"])[fitted], rows["task"][fitted])
        by_task = by_task.join(gains).assign(worse=lambda joined: joined["worse"].eq(True))
    return Comparison(methods, by_task.reset_index(), _unfairness(model, train), shared)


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
    learned, found = max(model.tasks["rows"].sum(), int(model.laplace_prior().get("rows", 0))), []
    if groups := [group.name for group in model.schema.groups]:
        found.append(f"Only the model sees {listing(groups)}, so the comparison favours it.")
    if not (learned == len(train) and trained_on(model, train)):
        found.append(
            f"The baselines learned from this file's {len(train):,} training rows, and the model "
            f"from {learned:,} that are not all the same, so the comparison may be unfair. "
            + _UNSEEN_OVERLAP
        )
    return " ".join(found) or None


def _method(
    model: ModelState, description: str, rows: pd.DataFrame, losses: pd.Series, answers: pd.Series
) -> Method:
    groups, metrics = rows["row"], dict.fromkeys(intervals.METRICS)
    if not model.schema.layout.exclusive:
        name = model.schema.likelihood.metric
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
