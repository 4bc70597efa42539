"""Scores over all rows and for each task."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, brier_score_loss, roc_auc_score

from ldr.data.roles import Examples, distinct
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted import predictions
from ldr.fitted.contents import Contents
from ldr.progress import Progress

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    overall: dict[str, Any]
    """Ready for JSON. A score that is undefined is `None`."""
    by_task: pd.DataFrame
    rows: pd.DataFrame
    """Each example's `task`, `row`, `label`, `prediction` and `log_loss`."""


def evaluate(
    model: Contents, table: Table, every_row: bool = False, progress: Progress | None = None
) -> Scores:
    """Score the `test` rows; or all labelled rows, if asked or if the table has no split."""
    examples = model.schema.roles.examples(table)
    if not len(examples):
        raise LDRError(f"{table.source} has no labelled rows to score.")
    if every_row or examples.splits[0] == "all":
        in_sample = trained_on(model, examples.where(examples.for_training))
        return score(model, examples, "all", in_sample, progress)
    if (test := examples.splits == "test").any():
        # A run may have been told to ignore the split.
        tested = examples.tasks.isin(distinct(examples.tasks[test]))
        in_sample = any(trained_on(model, examples.where(rows)) for rows in (tested, test))
        return score(model, examples.where(test), "test", in_sample, progress)
    raise LDRError(
        f"{table.source} has no labelled rows whose split is test. "
        "To score every labelled row, set data.split= (to nothing)."
    )


def score(
    model: Contents,
    examples: Examples,
    split: str,
    in_sample: bool,
    progress: Progress | None = None,
) -> Scores:
    classes = model.schema.roles.layout == "classes"
    rows = (_classified if classes else _predicted)(model, examples, progress)
    by_task = rows.groupby("task", sort=False).agg(
        rows=("label", "size"), known_task=("known_task", "first"), log_loss=("log_loss", "mean")
    )
    by_task.insert(1, "training_rows", model.tasks["rows"].reindex(by_task.index, fill_value=0))
    overall: dict[str, Any] = {
        "log_loss": float(rows["log_loss"].mean()),
        "split": split,
        "in_sample": in_sample,
        "rows": len(rows),
        "tasks": len(by_task),
        "unknown_tasks": int((~by_task["known_task"]).sum()),
    }
    if classes:
        by_task["accuracy"] = (rows["prediction"] == rows["label"]).groupby(rows["task"]).mean()
        overall["accuracy"] = float(accuracy_score(rows["label"], rows["prediction"]))
        return Scores(overall, by_task.reset_index(), rows)
    labels, means = rows["label"], rows["prediction"]
    overall |= {"mean_label": float(labels.mean()), "mean_prediction": float(means.mean())}
    if model.schema.label.likelihood == "bernoulli":
        by_task["auc"] = auc = _auc_by_task(rows)
        overall["auc"] = float(roc_auc_score(labels, means)) if labels.nunique() > 1 else None
        overall["mean_task_auc"] = float(auc.mean()) if auc.count() else None
        overall["tasks_with_auc"] = int(auc.count())
        overall["brier"] = float(brier_score_loss(labels, means.clip(0, 1), pos_label=1))
        overall["accuracy"] = float(accuracy_score(labels, means > 0.5))
    else:
        squares = (labels - means) ** 2
        by_task["rmse"] = squares.groupby(rows["task"]).mean() ** 0.5
        overall["rmse"] = float(np.sqrt(squares.mean()))
        overall["coverage_90"] = float(labels.between(rows["lower"], rows["upper"]).mean())
    return Scores(overall, by_task.reset_index(), rows)


def _predicted(model: Contents, examples: Examples, progress: Progress | None) -> pd.DataFrame:
    numbers, label = model.example_numbers(examples), model.schema.label
    tasks = model.schema.tasks(examples, numbers + 1, len(model.tasks) + 1)
    *values, loss = predictions.each_example(
        model,
        tasks,
        np.arange(-1, len(model.tasks)),
        lambda *rows: predictions.summary(*rows) + predictions.log_loss(*rows),
        progress,
    )
    columns = {
        "task": examples.tasks,
        "row": examples.rows,
        "known_task": numbers >= 0,
        "label": label.centre + label.scale * tasks.labels.double().numpy(),
        "log_loss": loss + np.log(label.scale),
    }
    return pd.DataFrame(columns | predictions.in_label_units(model, np.stack(values)))


def _classified(model: Contents, examples: Examples, progress: Progress | None) -> pd.DataFrame:
    """N-way scores among all the model's classes."""
    numbers = model.example_numbers(examples)
    if (numbers < 0).all():
        raise LDRError(
            f"{examples.table.source}: the model has no examples of any of these classes, such as "
            f"{examples.tasks[0]!r}. Add some with adapt."
        )
    if unknown := int((numbers < 0).sum()):
        log.warning(f"{unknown:,} rows are of classes that the model lacks, and are not scored.")
    examples, numbers = examples.where(numbers >= 0), numbers[numbers >= 0]
    inputs, owners = model.schema.inputs(examples.table), np.arange(len(model.tasks))
    best, (chance, loss) = np.zeros_like(numbers), np.zeros((2, len(numbers)))
    for rows, odds in predictions.class_odds(model, inputs, owners, progress):
        best[rows], chance[rows] = odds.argmax(0), odds.max(0) / odds.sum(0)
        loss[rows] = -np.log(np.take_along_axis(odds, numbers[None, rows], 0)[0] / odds.sum(0))
    columns = {"task": examples.tasks, "known_task": True, "label": numbers, "prediction": best}
    return pd.DataFrame(columns | {"row": examples.rows, "chance": chance, "log_loss": loss})


def _auc_by_task(rows: pd.DataFrame) -> pd.Series:
    """Mann and Whitney's statistic for all tasks at once. NaN where a task has one class."""
    groups = rows.groupby("task")
    positive = groups["label"].sum()
    pairs = positive * (groups.size() - positive)
    ranks = (groups["prediction"].rank() * rows["label"]).groupby(rows["task"]).sum()
    return (ranks - positive * (positive + 1) / 2) / pairs.where(pairs > 0)


def trained_on(model: Contents, examples: Examples) -> bool:
    """Whether most rows belong to tasks whose rows here are exactly some that they learned from."""
    if not len(examples):
        return False
    numbers = model.example_numbers(examples)
    tasks = model.schema.tasks(examples, numbers + 1, len(model.tasks) + 1, warn=False)
    digests = tasks.digests()[1:]
    same = digests == model.tasks["digest"].to_numpy()
    task, digest = model.submissions.T
    same[task[digests[task] == digest]] = True
    return bool(2 * tasks.lengths[1:][same].sum() > len(examples))
