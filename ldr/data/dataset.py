"""A table made ready for training: its encoding, its training tasks and its held-out rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ldr.data.examples import Examples, distinct, warn_of_lookalikes
from ldr.data.folds import HeldRows, times_of
from ldr.data.groups import fit_groups
from ldr.data.holdout import held_out
from ldr.data.layouts import Layout, layout_of
from ldr.data.schema import Schema, labels_of
from ldr.data.screening.screen import Screen
from ldr.data.selection import fit_features, fit_slopes
from ldr.data.streaming import tasks_of
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.likelihoods.choice import choose
from ldr.ragged.streamed import StreamedTasks
from ldr.ragged.tasks import Tasks
from ldr.settings import DataSettings, values

log = logging.getLogger(__name__)

_COPY_CORRELATION = 0.9999
_HEAVY_WEIGHT = 10


@dataclass(frozen=True)
class TaskDataset:
    """All that training takes from a table."""

    schema: Schema
    task_ids: list[str]
    train: Tasks
    splits: dict[str, Examples]
    """Labelled rows by split, the training rows first."""
    held_out: dict[str, Tasks]
    """The `val` and `test` rows of the tasks that have training rows."""
    holdout: Examples
    """All the rows of the tasks that are kept out of training."""
    left_out: dict[str, str]
    """Why a column is not a feature."""
    unlabelled: int
    chosen_as: str | None = None
    """Why `auto` chose the likelihood, if it did."""

    @cached_property
    def screen(self) -> Screen:
        """What the training rows suggest for the model."""
        return Screen(self.schema, self.train)


def prepare(
    table: Table, settings: DataSettings, schema: Schema | None = None, seen: Sequence[str] = ()
) -> TaskDataset:
    """Fit the encoding on the training rows, then apply it to all, so that bad rows fail now.

    An earlier run's `schema` is used as it is, and the tasks that it has `seen` are not held out.
    """
    layout = schema.layout if schema else layout_of(**values(settings, Layout)).resolved(table)
    examples, held_rows = _split(table, layout, settings)
    examples = examples.spelt_as(seen)
    if not examples.for_training.all():
        examples = examples.spelt_as(distinct(examples.tasks[examples.for_training]))
    apart = held_out(examples, settings.holdout_tasks, settings.seed, seen)
    layout.check(settings, examples.tasks[apart])
    splits = examples.where(~apart).by_split()
    rows = splits.get("train") or splits.get("all")
    if rows is None:
        kind = "labelled rows whose split is train" if splits else "labelled rows"
        raise LDRError(f"{table.source} has no {kind}, so there is nothing to learn from.")
    ids, left_out = distinct(rows.tasks), dict[str, str]()
    warn_of_lookalikes(table.source, ids)
    splits = layout.scorable(splits, ids)
    if schema is None:
        groups = fit_groups(rows, settings.groups, layout.reserved(table))
        labels = replace(
            labels_of(rows, layout), positive=settings.positive, levels=settings.levels
        )
        likelihood, reason = choose(settings.likelihood, labels)
        features, left_out = fit_features(rows.table, layout, settings)
        slopes = fit_slopes(table, features, settings.slopes)
        schema = Schema(layout, features, likelihood, table.decimal, groups=groups, slopes=slopes)
    else:
        schema, reason = schema.including(rows, ids).with_levels_of(rows.table), None
    schema = replace(schema, time=settings.time or None, held_rows=held_rows)

    def encoded(part: Examples) -> Tasks:
        places, named = pd.factorize(part.tasks)  # a lookup would make a Python string of each
        numbers = ids.get_indexer(named).astype(np.int64)[places]
        # Unknown tasks are encoded too, so that their bad rows fail now, and then dropped.
        numbers[numbers < 0] = len(ids)
        tasks = tasks_of(schema, part, numbers, len(ids) + 1)
        return replace(tasks, order=tasks.order[: tasks.offsets[-2]], offsets=tasks.offsets[:-1])

    # Taking no rows still costs time by the column.
    bare = replace(examples, table=replace(examples.table, frame=examples.table.frame.iloc[:, :0]))
    train, holdout = encoded(rows), (examples if apart.any() else bare).where(apart)
    if len(holdout):
        encoded(holdout)
    if "weight" in train.extras and (usual := train.extras["weight"].mean()) > _HEAVY_WEIGHT:
        log.warning(
            f"The weights average {usual:,.0f}, and each row counts as that many equal rows. If "
            "they are only relative, divide them by their mean, or the model will overfit."
        )
    if not (layout.exclusive or layout.shares_rows):
        _warn_of_leaks(schema, train)
    scored = {name: encoded(part) for name, part in splits.items() if part is not rows}
    unlabelled = len(table) - len(examples.table)
    return TaskDataset(
        schema, list(ids), train, splits, scored, holdout, left_out, unlabelled, reason
    )


def _split(
    table: Table, layout: Layout, settings: DataSettings
) -> tuple[Examples, HeldRows | None]:
    """The labelled cells, with any rows that the settings hold out as their `test` split."""
    examples = layout.examples(table)
    if settings.holdout_rows is not None and len(examples):
        held_rows = HeldRows.of(examples, settings.holdout_rows, settings.time, settings.seed)
        return held_rows.applied(examples, layout), held_rows
    if settings.time and len(examples):
        if not (examples.splits == "test").any():
            raise LDRError(
                "data.time says which rows are the latest, and none is held out. Add "
                "data.holdout_rows=0.2, or use `ldr validate by=time`."
            )
        times_of(examples, settings.time)  # so that a bad one fails now, and not in the report
    return examples, None


def _warn_of_leaks(schema: Schema, train: Tasks) -> None:
    labels = train.labels.numpy()[train.order]
    starts = train.offsets[:-1]
    varies = np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)
    if not varies.any() and len(labels) > len(train):
        log.warning(
            "The label is constant within every task, so the task id alone predicts it. "
            "Check that data.task and data.label name the right columns."
        )
    readable = len(schema.owners) == train.inputs.shape[1] and not isinstance(train, StreamedTasks)
    if len(labels) < 10 or np.ptp(labels) == 0 or not (schema.features and readable):
        return
    centred = train.labels - train.labels.mean()
    covariance = centred @ train.inputs / (len(centred) - 1)
    spread = centred.std() * train.inputs.std(0).clamp(min=1e-3)
    copies = covariance.abs() > _COPY_CORRELATION * spread
    for i in sorted({schema.owners[i] for i in copies.nonzero().flatten().tolist()}):
        log.warning(
            f"The feature {schema.features[i].name!r} is a copy of the label. "
            "If it will not be known when predicting, list it in data.ignore."
        )
