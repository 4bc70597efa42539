"""Adding and updating tasks. The shared weights stay as they are, and so does every other head."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd
import torch

from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.values import FEW
from ldr.errors import check_choice
from ldr.fitted import levels, overlap
from ldr.fitted.format import Model
from ldr.fitted.ledger import as_totals
from ldr.fitted.negatives import SyntheticNegatives
from ldr.fitted.review import Review
from ldr.fitted.state import ModelState
from ldr.fitted.submission import Submission, read_submission
from ldr.fitted.update import Update
from ldr.progress import Progress

MODES = ("update", "replace", "append")


def adapt(
    model: Model, table: Table, reading: Schema, mode: str, progress: Progress | None = None
) -> tuple[Model, Callable[[], pd.DataFrame]]:
    """The adapted model, and what makes its report. `reading` names the table's columns."""
    check_choice("mode", mode, MODES)
    model.network.sharing.require_shared("Adapting")
    given = read_submission(model, table, reading, mode)
    model = levels.with_new_levels(model, given)
    update = Update(model, given, reading.layout.samples(given.tasks), progress)
    review = Review(update, reading.layout.named_tasks(table))
    review.warn()
    # A report that is put off keeps the rows in memory, and with many it would save little time.
    reporter = review.report if len(table) <= FEW else review.report().copy
    return _adapted(model, given, update), reporter


def _adapted(model: Model, given: Submission, update: Update) -> Model:
    updated, changed = given.having("updated"), ~given.having("unchanged")
    evidence, schema = update.solved.evidence.mean(1), model.schema
    totals = as_totals({"rows": given.tasks.lengths, "evidence": evidence, "digest": given.digests})
    new = [task for task, status in zip(given.ids, given.status, strict=True) if status == "new"]
    layout = schema.layout.with_tasks([*(schema.layout.labels or ()), *new])
    if layout is not schema.layout or given.likelihood is not schema.likelihood:
        schema = replace(schema, layout=layout, likelihood=given.likelihood)
    numbers = given.numbers[changed]
    marks = overlap.marks_after(model, numbers, given.marks[changed], updated[changed])
    return replace(
        model,
        schema=schema,
        ledger=model.ledger.recording(new, numbers, totals[changed], updated[changed]),
        heads=model.heads.updated(numbers, update.solved.packed.numpy()[changed]),
        negatives=_negatives(model, given),
        marks=lambda: marks,
    )


def _negatives(model: ModelState, given: Submission) -> SyntheticNegatives | None:
    """A class that is solved from the prior is imitated afresh."""
    if model.negatives is None or not (refitted := given.having("new", "replaced")).any():
        return model.negatives
    shared = model.predictor.network, model.predictor.weights
    newer = SyntheticNegatives.imitating(*shared, given.tasks.only(refitted))
    newer = newer._replace(classes=torch.from_numpy(given.numbers)[newer.classes])
    return model.negatives.without(given.numbers[refitted]).joined(newer)
