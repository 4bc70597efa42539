"""A table made ready for training: its coding, its training tasks and its held-out rows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ldr.data.holdout import Holdout, held_out
from ldr.data.labels import fit_label
from ldr.data.roles import Examples, Roles, distinct
from ldr.data.schema import Schema, fit_features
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
    splits: dict[str, Examples]
    """Labelled rows by split, the training rows first."""
    held_out: dict[str, Tasks]
    """The `val` and `test` rows of the tasks that have training rows."""
    holdout: Examples
    """All the rows of the tasks that are kept out of training."""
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
    scale_arrays: bool = True,
    image_size: int | None = None,
    holdout_tasks: Holdout = None,
    seed: int = 0,
    schema: Schema | None = None,
    seen: Sequence[str] = (),
) -> Corpus:
    """Fit the coding on the training rows, then apply it to all, so that bad rows fail now.

    An earlier run's `schema` is used as it is, and the tasks that it has `seen` are not held out.
    """
    roles = schema.roles if schema else _resolved(roles, table)
    examples = roles.examples(table)
    apart = held_out(examples, holdout_tasks, seed, seen)
    if roles.layout == "classes" and examples.tasks[apart].nunique() == 1:
        raise LDRError("data.holdout_tasks holds out one class, and it takes two to tell apart.")
    splits = examples.where(~apart).by_split()
    rows = splits.get("train") or splits.get("all")
    if rows is None:
        kind = "labelled rows whose split is train" if splits else "labelled rows"
        raise LDRError(f"{table.source} has no {kind}, so there is nothing to learn from.")
    ids, left_out = distinct(rows.tasks), dict[str, str]()
    if roles.layout == "classes":
        splits = _known_classes(splits, ids, likelihood != "gaussian" and positive is None)
    if schema is None:
        label = fit_label(rows.labels, rows.label_column, likelihood, positive)
        codings, left_out = fit_features(
            rows.table, roles, features, ignore, categorical, scale_arrays, image_size
        )
        schema = Schema(roles, codings, label, table.decimal)

    def tasks(part: Examples, known: pd.Index) -> Tasks:
        places, named = pd.factorize(part.tasks)  # a lookup would make a Python string of each
        numbers = known.get_indexer(named).astype(np.int64)[places]
        # Unknown tasks are coded too, so that their bad rows fail now, and then dropped.
        numbers[numbers < 0] = len(known)
        coded = schema.tasks(part, numbers, len(known) + 1, warn=False)
        return replace(coded, order=coded.order[: coded.offsets[-2]], offsets=coded.offsets[:-1])

    train, holdout = tasks(rows, ids), examples.where(apart)
    if len(holdout):
        tasks(holdout, ids)
    if roles.layout == "long":
        _warn_of_leaks(schema, train)
    scored = {name: tasks(part, ids) for name, part in splits.items() if part is not rows}
    unlabelled = len(table) - len(examples.table)
    return Corpus(schema, list(ids), train, splits, scored, holdout, left_out, unlabelled)


def _resolved(roles: Roles, table: Table) -> Roles:
    if table.images and roles.layout == "long":
        return replace(roles, classes="class")
    if not roles.labels:
        return roles
    given = [roles.labels] if isinstance(roles.labels, str) else list(map(str, roles.labels))
    return replace(roles, labels=table.unpacked(given).matching(given, "Check data.labels."))


def _known_classes(splits: dict[str, Examples], ids: pd.Index, binary: bool) -> dict[str, Examples]:
    """A class with no training rows has no head that could be chosen."""
    if not binary:
        raise LDRError("Each class is a binary task: leave out likelihood and data.positive.")
    if len(ids) < 2:
        raise LDRError(f"Every training row is of the class {ids[0]!r}; there is nothing to learn.")
    known = {name: part.tasks.isin(ids) for name, part in splits.items()}
    if skipped := sum(int((~mask).sum()) for mask in known.values()):
        log.warning(
            f"{skipped:,} held-out rows are of classes with no training rows, and are not scored. "
            "data.holdout_tasks=unseen measures how quickly such classes are learned."
        )
    return {name: splits[name].where(mask) for name, mask in known.items() if mask.any()}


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
    for i in sorted({schema.owners[i] for i in copies.nonzero().flatten().tolist()}):
        log.warning(
            f"The feature {schema.features[i].name!r} is a copy of the label. "
            "If it will not be known when predicting, list it in data.ignore."
        )
