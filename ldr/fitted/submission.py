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

    ids: pd.Index
    tasks: Tasks
    digests: Indices
    numbers: Indices
    """In the adapted model, where new tasks go last."""
    status: NDArray[np.str_]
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
        return np.isin(self.status, statuses)


def read_submission(model: ModelState, table: Table, reading: Schema, mode: str) -> Submission:
    """The table's labelled training rows. `reading` names the columns as the table does."""
    examples = reading.layout.examples(table)
    examples = examples.where(examples.for_training)
    if not len(examples):
        raise LDRError(f"{table.source} has no labelled training rows to adapt to.")
    index = model.tasks.index
    examples = examples.spelt_as(index)
    places, names = pd.factorize(examples.tasks)
    ids = pd.Index(names, name="task", dtype=index.dtype)
    warn_of_lookalikes(table.source, ids)
    model.schema.warn_of_lost_weights(reading.layout, table)
    reading = reading.with_levels_of(examples.table)
    reading = reading.including(examples, ids if mode == "replace" else ids.difference(index))
    tasks = reading.tasks(examples, places.astype(np.int64), len(ids))
    numbers, digests = index.get_indexer(ids).astype(np.int64), tasks.digests()
    new = numbers < 0
    numbers[new] = len(index) + np.arange(np.count_nonzero(new))

    before = model.tasks.reindex(ids, fill_value=0)
    seen_rows, seen_digests = before["rows"].to_numpy(), before["digest"].to_numpy()
    deliveries = set(map(tuple, model.submissions[np.isin(model.submissions[:, 0], numbers)]))
    delivered = np.array([pair in deliveries for pair in zip(numbers, digests, strict=True)])
    repeated = ~new & (delivered | (digests == seen_digests)) & (mode != "append")
    # A file that has grown at its end is easily submitted whole.
    begins_alike = (tasks.first(seen_rows).digests() == seen_digests) & (seen_rows >= _TELLING_ROWS)
    grown = begins_alike & ~repeated & (mode == "update")
    if grown.any():  # and so refitted, in the units of all their rows
        reading = reading.including(examples, ids[grown])
        tasks = reading.tasks(examples, places.astype(np.int64), len(ids), warn=False)
        digests = tasks.digests()
    cases = {"new": new, "replaced": grown | (mode == "replace"), "unchanged": repeated}
    status = np.select(list(cases.values()), list(cases), default="updated")
    doubted = tasks.only((status == "updated") & (mode == "update"))
    repeats = grown, repeated, overlap.overlapping(model, doubted, numbers)
    encoding = reading.likelihood, reading.groups
    return Submission(ids, tasks, digests, numbers, status, *repeats, *encoding)
