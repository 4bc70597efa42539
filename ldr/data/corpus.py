"""A table made ready for training: its coding, its training tasks and its held-out rows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ldr.data.labels import fit_label
from ldr.data.schema import Roles, Schema, fit_features
from ldr.data.table import Table
from ldr.data.tasks import Tasks
from ldr.errors import LDRError

log = logging.getLogger(__name__)

_COPY_CORRELATION = 0.9999


@dataclass(frozen=True)
class Corpus:
    schema: Schema
    task_ids: list[str]
    train: Tasks
    splits: dict[str, Table]
    """Labelled rows by split, the training rows first."""
    held_out: dict[str, Tasks]
    """The `val` and `test` rows of the tasks that have training rows."""
    left_out: dict[str, str]
    """Why a column is not a feature."""
    unlabelled: int

    @property
    def base_logit(self) -> float:
        """The logit that fits the training labels best. Numeric labels are centred already."""
        if self.schema.label.likelihood != "bernoulli":
            return 0.0
        positives = int(self.train.labels.count_nonzero())
        return math.log((positives + 1) / (len(self.train.labels) - positives + 1))


def prepare(
    table: Table,
    roles: Roles,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    likelihood: str = "auto",
    positive: str | None = None,
) -> Corpus:
    """Fit the coding on the training rows, then apply it to all, so that bad rows fail now."""
    splits = roles.labelled_splits(table)
    rows = splits.get("train") or splits.get("all")
    if rows is None:
        kind = "labelled rows whose split is train" if splits else "labelled rows"
        raise LDRError(f"{table.source} has no {kind}, so there is nothing to learn from.")
    label = fit_label(rows, roles.label_column(table), likelihood, positive)
    codings, left_out = fit_features(rows, roles, features, ignore, categorical)
    schema = Schema(roles, codings, label, table.decimal)
    ids = pd.Index(roles.task_ids(rows).unique())

    def tasks(part: Table) -> Tasks:
        numbers = ids.get_indexer(pd.Index(roles.task_ids(part)))
        inputs, labels, known = schema.inputs(part, warn=False), schema.labels(part), numbers >= 0
        if not known.all():
            inputs, labels, numbers = inputs[known], labels[known], numbers[known]
        return Tasks.group(inputs, labels, numbers.astype(np.int64), len(ids))

    train = tasks(rows)
    _warn_of_leaks(schema, train)
    held_out = {name: tasks(part) for name, part in splits.items() if part is not rows}
    unlabelled = len(table) - sum(map(len, splits.values()))
    return Corpus(schema, list(ids), train, splits, held_out, left_out, unlabelled)


def _warn_of_leaks(schema: Schema, train: Tasks) -> None:
    labels = train.labels.numpy()[train.order]
    starts = train.offsets[:-1]
    varies = np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)
    if not varies.any() and len(labels) > len(train):
        log.warning(
            "The label is constant within every task, so the task id alone predicts it. "
            "Check that data.task and data.label name the right columns."
        )
    if len(labels) < 10 or np.ptp(labels) == 0 or not schema.features:
        return
    centred = train.labels - train.labels.mean()
    covariance = centred @ train.inputs / (len(centred) - 1)
    spread = centred.std() * train.inputs.std(0).clamp(min=1e-3)
    copies = covariance.abs() > _COPY_CORRELATION * spread
    for i in sorted({schema.columns[i] for i in copies.nonzero().flatten().tolist()}):
        log.warning(
            f"The feature {schema.features[i].name!r} is a copy of the label. "
            "If it will not be known when predicting, list it in data.ignore."
        )
