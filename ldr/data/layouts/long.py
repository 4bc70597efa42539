"""A row for each example, with a column of task ids and a column of labels."""

import logging
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.layouts.base import Cells, Layout, Query, has_label, shown, summary
from ldr.data.layouts.classes import Classes
from ldr.data.table import Table
from ldr.data.values import places
from ldr.errors import LDRError, counted
from ldr.nn.predictor import Predictor
from ldr.progress import Progress

log = logging.getLogger(__name__)


class Long(Layout):
    """Each row belongs to the task that it names."""

    keys, origin = ("task", "label", "missing_task"), "the ids in data.task"

    def header_to_predict(self, features: list[str]) -> str:
        return self.task

    def resolved(self, table: Table) -> Layout:
        """Images are labelled by their folders."""
        names: dict[str, Any] = asdict(self) | {"classes": "class"}
        return Classes(**names).resolved(table) if table.images else self

    def predict(
        self, predictor: Predictor, query: Query, progress: Progress | None
    ) -> dict[str, Any]:
        if query.tasks is not None:
            raise LDRError("Each row names its own task, so there are no tasks to choose.")
        codes, names = pd.factorize(self.task_ids(query.table))
        found = places(query.known, names)
        numbers, names = found[codes], names.where(found < 0, query.known[found])
        by_task = query.likelihood.task_extras(names)
        extras = {**query.extras, **{name: extra[codes] for name, extra in by_task.items()}}
        values = predictor.each_row(query.inputs, numbers, summary, progress, extras)
        ids = query.table.frame[self.task_column(query.table)]
        return {"task": ids, **shown(query.likelihood, values), "known_task": numbers >= 0}

    def _own_columns(self, table: Table) -> list[str]:
        remedy = "Name the column to predict with data.label."
        return [self.task_column(table), table.require(self.label, remedy)]

    def _cells(self, table: Table) -> Cells:
        task, label = self._own_columns(table)
        ids = table.text(task)
        totals = ids.str.fullmatch("(grand )?total:?", case=False)
        labelled = has_label(table, [label])[0]
        if totals.sum() == 1 and totals.iloc[-1]:
            log.warning(f"{table.source}: the last row looks like a total, and is skipped.")
            labelled = labelled & ~totals.to_numpy(bool)
        if (
            self.missing_task == "skip"
            and (nameless := labelled & (ids == "").to_numpy(bool)).any()
        ):
            log.warning(
                f"{table.source}: skipped {counted(int(nameless.sum()), 'row')} with no task id."
            )
            labelled = labelled & ~nameless
        table = table.where(labelled)
        return Cells(table, np.arange(len(table)), self.task_ids(table), table.frame[[label]])
