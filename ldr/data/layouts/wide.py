"""A label column for each task."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ldr.data.layouts.base import Cells, Layout, Query, has_label, shown
from ldr.data.table import Table
from ldr.data.values import name_key
from ldr.errors import LDRError, listing
from ldr.nn.predictor import Predictor
from ldr.progress import Progress
from ldr.settings import DataSettings


@dataclass(frozen=True)
class Wide(Layout):
    """Each filled cell of the `labels` columns is an example of that column's task."""

    labels: list[str] = field(default_factory=list)

    keys, shares_rows = ("labels",), True
    origin = "the columns in data.labels"

    @property
    def header(self) -> str:
        return self.labels[0]

    def resolved(self, table: Table) -> Layout:
        """The settings may hold patterns, or the name of a matrix."""
        return replace(super().resolved(table), labels=_matching(table, self.labels))

    def renamed(self, table: Table, **names: Any) -> Self:
        if (given := names.get("labels")) is not None:
            spelling = {name: task for task, name in self._columns(table).items()}
            found = _matching(table, [given] if isinstance(given, str) else given)
            names["labels"] = [spelling.get(name, name) for name in found]
        return super().renamed(table, **names)

    def with_tasks(self, ids: Any) -> Self:
        return replace(self, labels=list(dict.fromkeys(ids)) or self.labels)

    def named_tasks(self, table: Table) -> list[str]:
        return [*self._columns(table.unpacked(self.labels))]

    def has_labels(self, table: Table) -> bool:
        return bool(self.named_tasks(table))

    def check(self, settings: DataSettings, holdout: pd.Index) -> None:
        if self.event:
            raise LDRError(
                "Each label column would need its own data.event. Put the times in one column and "
                "the events in another, and name a column of tasks with data.task."
            )

    def describe(self, likelihood: str) -> str:
        return f"each of {listing(self.labels, 3)} is {likelihood}"

    @property
    def outcome(self) -> str:
        return f"each of {listing(self.labels, 3)}"

    @property
    def tasks_are(self) -> str:
        return "the label columns"

    def predict(
        self, predictor: Predictor, query: Query, progress: Progress | None
    ) -> dict[str, Any]:
        ids, numbers = self.chosen(query.known, query.tasks)
        values = query.each_pair(predictor, ids, query.summary, progress)
        columns: dict[str, Any] = {}
        for place, task in enumerate(ids):
            own = shown(query.likelihood, values[:, place])
            columns |= {f"{name}_{task}": column for name, column in own.items()}
            columns[f"known_task_{task}"] = numbers[place] >= 0
        return columns

    def _own_columns(self, table: Table) -> list[str]:
        return self.labels

    def _cells(self, table: Table) -> Cells:
        """A later table may have only some of the columns."""
        table = table.unpacked(self.labels)
        columns = self._columns(table)
        if not columns:
            raise LDRError(
                f"{table.source} has none of the label columns {listing(self.labels)}. "
                "Name its own with data.labels."
            )
        filled = has_label(table, list(columns.values()))
        table, filled = table.where(filled.any(0)), filled[:, filled.any(0)]
        cells = {k: table.text(k)[mask] for k, mask in zip(columns.values(), filled, strict=True)}
        number, rows = np.nonzero(filled)
        tasks = pd.Series(list(columns), dtype="string[pyarrow]").take(number)
        labels, orders = pd.concat(cells), [table.order(name) for name in columns.values()]
        if orders[0] and all(order == orders[0] for order in orders):
            labels = labels.astype(pd.CategoricalDtype(orders[0], ordered=True))
        stacked = replace(table, frame=labels.to_frame("data.labels"), arrays={})
        return Cells(table, rows, tasks, stacked)

    def _columns(self, table: Table) -> dict[str, str]:
        """By task, those that the table has."""
        tasks = set(self.labels)
        return {task: name for task in self.labels if (name := table.find(task, tasks))}

    def _spelt(self, task: str) -> str:
        """A task is named as a column is, in any case and spacing."""
        return self._spellings.get(name_key(task), task)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name_key(task): task for task in self.labels}


def _matching(table: Table, patterns: list[str]) -> list[str]:
    if not len(patterns):
        raise LDRError("data.labels names no columns.")
    return table.unpacked(patterns).matching(patterns, "Check data.labels.")
