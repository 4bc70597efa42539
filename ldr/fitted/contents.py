"""What a trained model consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.roles import Examples
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.tasks import Indices
from ldr.fitted.rivals import Rivals
from ldr.fitted.store import HeadStore
from ldr.inference.heads import HeadInference
from ldr.inference.memory import Memory
from ldr.model.architecture import Weights


@dataclass(frozen=True, repr=False, eq=False)
class Contents:
    schema: Schema
    inference: HeadInference
    weights: Weights
    """One entry on the leading axis for each draw."""
    tasks: pd.DataFrame
    """By task id: the `rows` it has seen, their `digest`, and their log `evidence`."""
    heads: HeadStore
    submissions: Indices
    """Pairs of a task's number and the digest of one delivery of rows, for updated tasks."""
    reach: float
    """The length of an input vector that hardly any training row exceeded."""
    rivals: Rivals | None
    """For classes only."""
    settings: dict[str, Any]
    """The `LDRModule` arguments that it was trained with, apart from its sizes and seed."""
    memory: Callable[[], Memory]
    """Read only by a run that goes on from this one."""

    def task_numbers(self, table: Table) -> Indices:
        """Each row's position in `tasks`, or -1."""
        places, ids = pd.factorize(self.schema.roles.task_ids(table))
        numbers = self.tasks.index.get_indexer(ids)
        if table.frame[self.schema.roles.task_column(table)].dtype.kind == "f":
            # A float cannot say whether it was typed as 7 or as 7.0.
            numbers = np.where(numbers < 0, self.tasks.index.get_indexer(ids + ".0"), numbers)
        return numbers.astype(np.int64)[places]

    def example_numbers(self, examples: Examples) -> Indices:
        if self.schema.roles.layout == "wide":
            places, ids = pd.factorize(examples.tasks)
            return self.tasks.index.get_indexer(ids).astype(np.int64)[places]
        return self.task_numbers(examples.table)
