"""A row for each example, with a column of task ids and a column of labels."""

import logging
import re
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.layouts.base import Asked, Cells, Layout, Query, has_label, shown
from ldr.data.layouts.classes import Classes
from ldr.data.table import Table
from ldr.data.values import blank
from ldr.errors import LDRError, counted
from ldr.likelihoods.extras import Extras
from ldr.nn.predictor import Predictor
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks

log = logging.getLogger(__name__)

_TOTAL = "(grand )?total:?"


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
        column = self.task_column(query.table)
        codes, owners, extras = self._owners(query, column)
        numbers = owners[codes]
        values = predictor.each_row(query.inputs, numbers, query.summary, progress, extras)
        ids = query.table.as_given(column)
        return {"task": ids, **shown(query.likelihood, values), "known_task": numbers >= 0}

    def asked(self, query: Query) -> Asked:
        codes, owners, extras = self._owners(query, self.task_column(query.table))
        # Two spellings of a known id are one task, and each unknown id is a task of its own.
        keys = np.where(owners < 0, -1 - np.arange(len(owners)), owners)
        keys, places = np.unique(keys, return_inverse=True)
        tasks = Tasks.unlabelled(query.inputs, places[codes], len(keys), extras=extras)
        return Asked(tasks, keys.clip(-1))

    def _owners(self, query: Query, column: str) -> tuple[Indices, Indices, Extras]:
        """Each row's place among the table's ids, the numbers of those or -1, and all extras."""
        if query.tasks is not None:
            raise LDRError("Each row names its own task, so there are no tasks to choose.")
        (codes, ids), extras = query.table.factorised_text(column), query.extras
        if "" in ids:
            self._refuse_nameless(query.table, codes == ids.index(""))
        if query.likelihood.has_task_units:
            by_task = query.likelihood.task_extras(query.known.respelt(pd.Index(ids)))
            extras = {**extras, **{name: extra[codes] for name, extra in by_task.items()}}
        return codes, np.array([*map(query.known.place, ids)], np.int64), extras

    def _own_columns(self, table: Table) -> list[str]:
        remedy = "Name the column to predict with data.label."
        return [self.task_column(table), table.require(self.label, remedy)]

    def _cells(self, table: Table) -> Cells:
        task, label = self._own_columns(table)
        ids, labelled = table.text(task), has_label(table, [label])[0]
        if _ends_in_a_total(ids):
            log.warning(f"{table.source}: the last row looks like a total, and is skipped.")
            labelled[-1] = False
        if self.missing_task == "skip" and (nameless := labelled & blank(ids)).any():
            log.warning(
                f"{table.source}: skipped {counted(int(nameless.sum()), 'row')} with no task id."
            )
            labelled = labelled & ~nameless
        table, ids = table.where(labelled), ids if labelled.all() else ids[labelled]
        self._refuse_nameless(table, blank(ids))
        return Cells(table, np.arange(len(table)), ids, table.only(label))


def _ends_in_a_total(ids: pd.Series) -> bool:
    if not (len(ids) > 1 and re.fullmatch(_TOTAL, ids.array[-1], re.IGNORECASE)):
        return False
    return ids.str.fullmatch(_TOTAL, case=False).sum() == 1
