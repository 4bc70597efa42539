"""Scores over all rows and for each task."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from ldr.data.examples import Examples, distinct
from ldr.data.layouts.base import summary
from ldr.data.layouts.classes import class_odds
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted.format import Model
from ldr.fitted.overlap import overlapping
from ldr.fitted.state import ModelState
from ldr.likelihoods.extras import group_key
from ldr.likelihoods.predictive import Predictive
from ldr.progress import Progress

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    """A model's scores on some examples."""

    overall: dict[str, Any]
    """Ready for JSON. A score that is undefined is `None`."""
    by_task: pd.DataFrame
    rows: pd.DataFrame
    """Each example's `task`, `row`, `label`, `prediction` and `log_loss`, with levels by their
    numbers. For classes, the label is whether the most probable class is right, and the prediction
    is its probability."""


def in_units_of(model: Model, table: Table) -> Model:
    """The model, where tasks that it lacks have any units of their own from the training rows."""
    examples = model.schema.examples(table)
    examples = examples.where(examples.for_training)
    new = examples.where(model.example_numbers(examples) < 0) if len(examples) else examples
    if not len(new):
        return model
    return replace(model, schema=model.schema.including(new, distinct(new.tasks)))


def evaluate(
    model: ModelState, table: Table, every_row: bool = False, progress: Progress | None = None
) -> Scores:
    """Score the `test` rows; or all labelled rows, if asked or if the table has no split."""
    examples = model.examples(table)
    if not len(examples):
        raise LDRError(f"{table.source} has no labelled rows to score.")
    if every_row or examples.splits[0] == "all":
        in_sample = trained_on(model, examples.where(examples.for_training))
        if model.schema.held_rows and not in_sample:  # whose tasks' digests are of only some rows
            in_sample = _includes_training_rows(model, examples)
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
    model: ModelState,
    examples: Examples,
    split: str,
    in_sample: bool,
    progress: Progress | None = None,
) -> Scores:
    """`split` and `in_sample` only describe the examples."""
    return summarised(model.schema, scored_rows(model, examples, progress), split, in_sample)


def scored_rows(
    model: ModelState, examples: Examples, progress: Progress | None = None
) -> pd.DataFrame:
    """The `rows` of `Scores`."""
    classes, examples = model.schema.layout.exclusive, examples.spelt_as(model.ledger.ids)
    rows = (_classified if classes else _predicted)(model, examples, progress)
    places, ids = pd.factorize(rows["task"])
    return rows.assign(training_rows=model.tasks["rows"].reindex(ids, fill_value=0).array[places])


def summarised(schema: Schema, rows: pd.DataFrame, split: str, in_sample: bool) -> Scores:
    """Of `scored_rows`, which may be those of several folds' models."""
    by_task = rows.groupby("task", sort=False).agg(
        rows=("label", "size"),
        training_rows=("training_rows", "mean"),
        known_task=("known_task", "all"),
        log_loss=("log_loss", "mean"),
    )
    by_task["training_rows"] = by_task["training_rows"].round().astype(int)
    overall: dict[str, Any] = {
        "log_loss": float(rows["log_loss"].mean()),
        "split": split,
        "in_sample": in_sample,
        "rows": len(rows),
        "tasks": len(by_task),
        "unknown_tasks": int((~by_task["known_task"]).sum()),
    }
    if groups := schema.groups:
        overall["unknown_levels"] = {
            group.name: int((rows[group_key(i)] < 0).sum()) for i, group in enumerate(groups)
        }
    if schema.layout.exclusive:
        added = {"accuracy": float(rows["label"].mean())}
        by_task["accuracy"] = rows["label"].groupby(rows["task"]).mean()
    else:
        if "weight" in rows:
            weighted = np.average(rows["log_loss"], weights=rows["weight"])
            overall["weighted_log_loss"] = float(weighted)
        added, columns = schema.likelihood.scores(rows)
        by_task = by_task.assign(**columns)
        if misfit := schema.likelihood.misfit(rows):
            log.warning(misfit)
    return Scores(overall | added, by_task.reset_index(), rows)


def _predicted(model: ModelState, examples: Examples, progress: Progress | None) -> pd.DataFrame:
    numbers = model.example_numbers(examples)
    tasks = model.schema.tasks(examples, numbers + 1, len(model.tasks) + 1)
    likelihood, labels = model.schema.likelihood, tasks.labels.double()

    def with_loss(predictive: Predictive, places: Tensor) -> list[Tensor]:
        own = labels[places].to(model.device)
        found = [*summary(predictive, places), -predictive.log_density(own)]
        if likelihood.scores_cdf:
            given = predictive.logits, predictive.weights, own, predictive.extras
            found.append(likelihood.cdf(*given))
        return found

    values = model.predictor.each_example(
        tasks, np.arange(-1, len(model.tasks)), with_loss, progress
    )
    columns = {"task": examples.tasks, "row": examples.rows, "known_task": numbers >= 0}
    names = *likelihood.columns, "log_loss", *["cdf"] * likelihood.scores_cdf
    given = {**tasks.extras, "label": likelihood.observed(labels, tasks.extras)}
    columns |= {name: column.numpy() for name, column in given.items()}
    return pd.DataFrame(columns | dict(zip(names, values, strict=True)))


def _classified(model: ModelState, examples: Examples, progress: Progress | None) -> pd.DataFrame:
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
    right, probability, loss = np.zeros((3, len(numbers)))
    for rows, odds in class_odds(model.predictor, inputs, owners, progress):
        probabilities = odds / odds.sum(0)
        right[rows], probability[rows] = odds.argmax(0) == numbers[rows], probabilities.max(0)
        loss[rows] = -np.log(np.take_along_axis(probabilities, numbers[None, rows], 0)[0])
    columns = {"task": examples.tasks, "row": examples.rows, "known_task": True, "label": right}
    return pd.DataFrame(columns | {"prediction": probability, "log_loss": loss})


def _includes_training_rows(model: ModelState, examples: Examples) -> bool:
    """For a table that is not the one from which the run held rows out. If it may be, it warns."""
    if (found := has_seen(model, examples)) or len(examples) > model.tasks["rows"].sum():
        log.warning(
            f"{examples.table.source} differs from the run's table in its rows or their order, so "
            "the rows that data.holdout_rows held out are not found, and every row is scored. "
            "Any that the model was trained on flatter it."
        )
    return found


def has_seen(model: ModelState, examples: Examples) -> bool:
    """Whether any are clearly among the rows that it learned from. Plain rows recur by chance."""
    examples = examples.where(model.example_numbers(examples) >= 0)
    if not len(examples):
        return False
    tasks = model.schema.tasks(examples, model.example_numbers(examples), len(model.tasks), False)
    numbers = np.arange(len(model.tasks))
    return bool(overlapping(model, tasks, tasks.example_digests(), numbers).any())


def trained_on(model: ModelState, examples: Examples) -> bool:
    """Whether most rows belong to tasks whose rows here are exactly some that they learned from."""
    if not len(examples):
        return False
    numbers = model.example_numbers(examples)
    tasks = model.schema.tasks(examples, numbers + 1, len(model.tasks) + 1, warn=False)
    digests = tasks.digests()[1:]
    same = digests == model.tasks["digest"].to_numpy()
    task, digest = model.ledger.submissions.T
    same[task[digests[task] == digest]] = True
    return bool(2 * tasks.lengths[1:][same].sum() > len(examples))
