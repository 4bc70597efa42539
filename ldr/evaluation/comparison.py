"""Whether sharing helped: the model beside the baselines, over all rows and task by task."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ldr.data.roles import Examples, distinct
from ldr.data.table import Table
from ldr.evaluation import intervals
from ldr.evaluation.baselines import Rows, baselines
from ldr.evaluation.intervals import Interval
from ldr.evaluation.scores import Scores, trained_on
from ldr.fitted.contents import Contents
from ldr.progress import Progress

_FEWEST_TRAINING_ROWS = 10
_FALSE_DISCOVERIES = 0.1


class Method(NamedTuple):
    description: str
    log_loss: Interval
    auc: Interval | None
    rmse: Interval | None
    excess: Interval | None
    """A baseline's log loss less the model's, on the same rows."""


class Comparison(NamedTuple):
    methods: dict[str, Method]
    """The model is `ldr`."""
    by_task: pd.DataFrame
    """The scores' table, with each baseline's log loss, the `gain` on `separate`, and `worse`."""
    caveat: str | None
    """Why there are no baselines, or why they may be unfair."""

    @property
    def verdict(self) -> str:
        rivals = [(m.excess, m.description) for m in self.methods.values() if m.excess]
        if not rivals:
            return "The model was not compared with baselines."
        (value, lower, upper), name = min(rivals)
        best, size = f"the best simple option, {name}", f"{abs(value):.2g} nats a row"
        if lower > 0:
            return f"Sharing helped: log loss is {size} lower than with {best}."
        if upper < 0:
            return f"Sharing did not help: log loss is {size} higher than with {best}."
        return f"Too close to call: chance could explain the gap of {size} to {best}."


def alone(model: Contents, scores: Scores, caveat: str) -> Comparison:
    rows = scores.rows
    own = _method(model, "this model", rows, rows["log_loss"], rows["prediction"])
    return Comparison({"ldr": own._replace(excess=None)}, scores.by_task, caveat)


def compare(
    model: Contents, table: Table, scores: Scores, seed: int = 0, progress: Progress | None = None
) -> Comparison:
    """The `scores` are those that `evaluate` gave for this table."""
    splits = model.schema.roles.examples(table).by_split()
    if scores.overall["in_sample"]:
        return alone(model, scores, "Baselines need rows that the model was not trained on.")
    if scores.overall["split"] != "test" and "train" in splits:
        return alone(model, scores, "Every row is scored, so none is left to fit baselines to.")
    if len(train := splits.get("train", ())) < _FEWEST_TRAINING_ROWS:
        count = f"only {len(train)}" if len(train) else "no"
        remedy = "Give one with a split column of train and test."
        return alone(model, scores, f"The file has {count} training rows for baselines. {remedy}")
    assert isinstance(train, Examples)
    rows, label = scores.rows, model.schema.label
    classes, test = model.schema.roles.layout == "classes", splits["test"]
    if classes:  # the same choice that the model had
        train, test = (part.where(model.example_numbers(part) >= 0) for part in (train, test))
    ids = distinct(train.tasks).union(distinct(test.tasks))

    def coded(part: Examples) -> Rows:
        numbers = ids.get_indexer(part.tasks).astype(np.int64)
        return Rows.of(model.schema.tasks(part, numbers, len(ids), warn=False), classes)

    methods, by_task, _ = alone(model, scores, "")
    by_task, losses = by_task.set_index("task"), {}
    found = baselines(coded(train), coded(test), label.likelihood, classes, seed, progress)
    for name, (description, coded_losses, answers) in found.items():
        losses[name] = pd.Series(coded_losses + np.log(label.scale))
        predictions = pd.Series(label.centre + label.scale * answers)
        methods[name] = _method(model, description, rows, losses[name], predictions)
        by_task[f"{name}_log_loss"] = losses[name].groupby(rows["task"]).mean()
    caveat = None
    if not trained_on(model, train):
        caveat = "The baselines learned from this file's training rows, and the model from others."
    if "separate" in losses:
        by_task = by_task.join(_gains(losses["separate"] - rows["log_loss"], rows["task"]))
    else:
        caveat = "There are too many classes and inputs to tune a linear model for each."
    return Comparison(methods, by_task.reset_index(), caveat)


def _method(
    model: Contents, description: str, rows: pd.DataFrame, losses: pd.Series, answers: pd.Series
) -> Method:
    labels, shared, auc, rmse = rows["label"], rows["row"], None, None
    if model.schema.label.likelihood == "gaussian":
        rmse = intervals.rmse(labels - answers, shared)
    elif model.schema.roles.layout != "classes" and labels.nunique() > 1:
        auc = intervals.auc(labels, answers, shared)
    excess = intervals.mean(losses - rows["log_loss"], shared)
    return Method(description, intervals.mean(losses, shared), auc, rmse, excess)


def _gains(gains: pd.Series, tasks: pd.Series) -> pd.DataFrame:
    """Among many tasks some lose by chance, so the share of false alarms is controlled.

    A few rows can agree by luck, so no task is taken to vary less than the usual one.
    """
    groups = gains.groupby(tasks)
    mean, sizes = groups.mean(), groups.size()
    spare = len(gains) - len(sizes)
    usual = (groups.var() * (sizes - 1)).sum() / spare if spare else gains.var()
    error = np.sqrt(groups.var().fillna(0).clip(lower=usual) / sizes)
    chances = np.nan_to_num(stats.t.cdf(mean / error, spare or len(gains) - 1), nan=1.0)
    worse = stats.false_discovery_control(chances) <= _FALSE_DISCOVERIES
    return pd.DataFrame({"gain": mean, "gain_stderr": error, "worse": worse})
