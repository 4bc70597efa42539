"""Scores over all rows and for each task."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, brier_score_loss, roc_auc_score

from ldr.data.table import Table
from ldr.data.tasks import Tasks
from ldr.errors import LDRError
from ldr.fitted.model import FittedModel, Progress


class Scores(NamedTuple):
    overall: dict[str, Any]
    """Ready for JSON. A score that is undefined is `None`."""
    by_task: pd.DataFrame


def evaluate(
    model: FittedModel, table: Table, every_row: bool = False, progress: Progress | None = None
) -> Scores:
    """Score the `test` rows; or all labelled rows, if asked or if the table has no split."""
    splits = model.schema.roles.labelled_splits(table)
    if not splits:
        raise LDRError(f"{table.source} has no labelled rows to score.")
    if every_row or "all" in splits:
        numbers = np.concatenate([part.frame.index for part in splits.values()])
        in_sample = any(_trained_on(model, splits[k]) for k in ("train", "all") if k in splits)
        return score(
            model, table.where(table.frame.index.isin(numbers)), "all", in_sample, progress
        )
    if "test" in splits:
        return score(model, splits["test"], "test", in_sample=False, progress=progress)
    raise LDRError(
        f"{table.source} has no labelled rows whose split is test. "
        "To score every labelled row, set data.split= (to nothing)."
    )


def score(
    model: FittedModel, table: Table, split: str, in_sample: bool, progress: Progress | None = None
) -> Scores:
    """Score every row of a table, all of which have labels."""
    rows = model.predict_table(table, scored=True, progress=progress)
    rows["task"] = model.schema.roles.task_ids(table)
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
        "mean_label": float(rows["label"].mean()),
        "mean_prediction": float(rows["prediction"].mean()),
    }
    labels, predictions = rows["label"], rows["prediction"]
    if model.schema.label.likelihood == "bernoulli":
        by_task["auc"] = auc = _auc_by_task(rows)
        overall["auc"] = float(roc_auc_score(labels, predictions)) if labels.nunique() > 1 else None
        overall["mean_task_auc"] = float(auc.mean()) if auc.count() else None
        overall["tasks_with_auc"] = int(auc.count())
        overall["brier"] = float(brier_score_loss(labels, predictions.clip(0, 1), pos_label=1))
        overall["accuracy"] = float(accuracy_score(labels, predictions > 0.5))
    else:
        squares = (labels - predictions) ** 2
        by_task["rmse"] = squares.groupby(rows["task"]).mean() ** 0.5
        overall["rmse"] = float(np.sqrt(squares.mean()))
        overall["coverage_90"] = float(labels.between(rows["lower"], rows["upper"]).mean())
    return Scores(overall, by_task.reset_index())


def _auc_by_task(rows: pd.DataFrame) -> pd.Series:
    """Mann and Whitney's statistic for all tasks at once. NaN where a task has one class."""
    groups = rows.groupby("task")
    positive = groups["label"].sum()
    pairs = positive * (groups.size() - positive)
    ranks = (groups["prediction"].rank() * rows["label"]).groupby(rows["task"]).sum()
    return (ranks - positive * (positive + 1) / 2) / pairs.where(pairs > 0)


def _trained_on(model: FittedModel, table: Table) -> bool:
    """Whether most rows belong to tasks whose rows here are exactly those of their training."""
    numbers = model.task_numbers(table)
    known = table.where(numbers >= 0)
    inputs, labels = model.schema.inputs(known, warn=False), model.schema.labels(known)
    tasks = Tasks.group(inputs, labels, numbers[numbers >= 0], len(model.tasks))
    same = tasks.digests() == model.tasks["digest"].to_numpy()
    return bool(2 * tasks.lengths[same].sum() > len(table))
