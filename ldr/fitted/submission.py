"""The rows that `adapt` is given, and what is to be done with each task's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.examples import warn_of_lookalikes
from ldr.data.groups import Grouping
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.values import factorised
from ldr.errors import LDRError
from ldr.fitted import overlap
from ldr.fitted.state import ModelState
from ldr.likelihoods.base import Likelihood
from ldr.ragged.tasks import Indices, Tasks

Mask = NDArray[np.bool_]

_TELLING_ROWS = 8  # fewer can recur by chance


@dataclass(frozen=True)
class Submission:
    """Each array has an entry for each of the table's tasks."""

    ids: list[str]
    tasks: Tasks
    digests: Indices
    marks: overlap.Marks
    numbers: Indices
    """In the adapted model, where new tasks go last."""
    status: NDArray[np.object_]
    """`new` or `replaced` if its head is solved from the prior; `updated` if from its earlier head;
    and otherwise `unchanged`."""
    grown: Mask
    """Whether it is replaced, and not updated, as its rows begin with all that it had seen."""
    repeated: Mask
    """Whether exactly these rows were submitted before."""
    overlapping: Mask
    """Whether it is updated with rows of which some, it seems, were submitted before."""
    likelihood: Likelihood
    """The model's, with any units that the tasks have brought."""
    groups: Sequence[Grouping]
    """The model's, with any levels that the rows have brought."""

    def having(self, *statuses: str) -> Mask:
        """Marks the tasks with any of these statuses."""
        return np.array([status in statuses for status in self.status])


def read_submission(model: ModelState, table: Table, reading: Schema, mode: str) -> Submission:
    """The table's labelled training rows. `reading` names the columns as the table does."""
    examples = reading.layout.examples(table)
    examples = examples.where(examples.for_training)
    if not len(examples):
        raise LDRError(f"{table.source} has no labelled training rows to adapt to.")
    known = model.ledger.ids
    examples = examples.spelt_as(known)
    places, ids = factorised(examples.tasks)
    numbers = known.places(ids)
    new = numbers < 0
    numbers[new] = len(known) + np.arange(np.count_nonzero(new))
    warn_of_lookalikes(table.source, ids)
    model.schema.warn_of_lost_weights(reading.layout, table)
    reading = reading.with_levels_of(examples.table)
    if (anew := new | (mode == "replace")).any():
        reading = reading.including(examples, pd.Index(ids)[anew])
    tasks = reading.tasks(examples, places, len(ids))
    by_row, before = tasks.example_digests(), model.ledger.totals_of(numbers)
    digests = tasks.sums(by_row)

    repeated = grown = overlapping = np.zeros(len(ids), bool)
    if mode != "append":
        repeated = model.ledger.was_delivered(numbers, digests)
    # A file that has grown at its end is easily submitted whole.
    if mode == "update" and (before["rows"] <= tasks.lengths).any():
        begins_alike = tasks.first(before["rows"]).digests() == before["digest"]
        grown = begins_alike & (before["rows"] >= _TELLING_ROWS) & ~repeated
    if grown.any():  # and so refitted, in the units of all their rows
        reading = reading.including(examples, pd.Index(ids)[grown])
        tasks = reading.tasks(examples, places, len(ids), warn=False)
        digests = tasks.sums(by_row := tasks.example_digests())
    status = np.full(len(ids), "updated", object)
    status[repeated] = "unchanged"
    status[grown | anew] = "replaced"
    status[new] = "new"
    if mode == "update":
        updated = status == "updated"
        doubted = tasks.only(updated), by_row[updated[tasks.owners]]
        overlapping = overlap.overlapping(model, *doubted, numbers)
    marks, repeats = overlap.marks_of(tasks, by_row), (grown, repeated, overlapping)
    encoding = reading.likelihood, reading.groups
    return Submission(ids, tasks, digests, marks, numbers, status, *repeats, *encoding)
