"""The X that an estimator was fitted to, so that its model can read another like it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.table import Table
from ldr.errors import LDRError

TASK = "(task)"
"""The name that the column of tasks takes. No feature is likely to have it."""


@dataclass(frozen=True)
class Matrix:
    """Its `columns` are x0, x1 and so on if they had no names."""

    columns: list[str]
    task: int | None
    """The position of the column of tasks. Without one, all rows are of one task."""

    @property
    def header(self) -> str:
        """A name by which to find a file's header."""
        return self.columns[self.task or 0]

    def named(self, source: Any) -> Any:
        """Columns that have no names go by their positions."""
        frame = isinstance(source, pd.DataFrame)
        if frame and any(isinstance(name, str) for name in source.columns):
            return source
        if not (frame or (isinstance(source, np.ndarray | list) and np.ndim(source) == 2)):
            return source
        rows = pd.DataFrame(source).infer_objects()
        if rows.shape[1] != len(self.columns):
            raise LDRError(
                f"X has {rows.shape[1]} columns, and in training had {len(self.columns)}."
            )
        return rows.set_axis(self.columns, axis=1)

    def with_tasks(self, table: Table) -> Table:
        """With its tasks in the column `TASK`."""
        if TASK in table.frame:
            return table
        if self.task is None:
            return replace(table, frame=table.frame.assign(**{TASK: "0"}))
        name = table.require(self.header.strip(), "The model takes its tasks from it.")
        return replace(table, frame=table.frame.rename(columns={name: TASK}))
