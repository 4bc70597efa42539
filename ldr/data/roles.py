"""Which cells of a table are labels, and whose: the three layouts as one list of examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ldr.data.labels import has_label
from ldr.data.table import SPLITS, Table
from ldr.errors import LDRError, listing

log = logging.getLogger(__name__)

_SPLITS = ("all", "train", "val", "test")
_OTHER_LAYOUTS = "For a label column for each task use data.labels, and for classes data.classes."


def distinct(ids: pd.Index) -> pd.Index:
    """`Index.unique` would make a Python string of every entry, and keep them."""
    return pd.Index(ids.array.unique())


@dataclass(frozen=True)
class Examples:
    """Labelled cells. In a wide table several of them share a row."""

    table: Table
    """The rows that have any."""
    rows: NDArray[np.int64]
    """Each example's position in `table`."""
    tasks: pd.Index
    labels: Table
    """One column."""
    splits: "pd.Categorical[str]"
    """`train`, `val` or `test`; or `all` where the table has no split."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def label_column(self) -> str:
        return str(self.labels.frame.columns[0])

    @property
    def for_training(self) -> NDArray[np.bool_]:
        return self.splits.isin(("train", "all"))

    def where(self, chosen: ArrayLike) -> "Examples":
        if (chosen := np.asarray(chosen)).all():
            return self
        used = np.bincount(self.rows[chosen], minlength=len(self.table)) > 0
        rows = (used.cumsum() - 1)[self.rows[chosen]]
        labels, splits = self.labels.where(chosen), self.splits[chosen]
        return Examples(self.table.where(used), rows, self.tasks[chosen], labels, splits)

    def by_split(self) -> dict[str, "Examples"]:
        """The splits that have any, the one for training first."""
        masks = {name: self.splits == name for name in _SPLITS}
        return {name: self.where(mask) for name, mask in masks.items() if mask.any()}


@dataclass(frozen=True)
class Roles:
    """The names of the columns that are not features."""

    task: str = "task"
    label: str = "label"
    split: str | None = None
    """`None` means the column `split` if there is one, and an empty name means no split."""
    labels: Sequence[str] | None = None
    """A wide table's label columns, each of which is a task."""
    classes: str | None = None
    """A column of classes, each of which is a task: is a row of this class, or of another?"""

    def __post_init__(self) -> None:
        if self.labels is not None and self.classes is not None:
            raise LDRError("Give data.labels or data.classes, not both.")
        if self.labels is not None and not len(self.labels):
            raise LDRError("data.labels names no columns.")

    @property
    def layout(self) -> str:
        return "wide" if self.labels else "classes" if self.classes is not None else "long"

    @property
    def header(self) -> str:
        """A name by which to find a labelled file's header."""
        labels = [self.labels] if isinstance(self.labels, str) else self.labels
        return str(labels[0] if labels else self.classes or self.task)

    def task_column(self, table: Table) -> str:
        if self.classes is not None:
            name = "class" if table.images else self.classes
            return table.require(name, "Name the column of classes with data.classes.")
        remedy = f"Name the column of task ids with data.task. {_OTHER_LAYOUTS}"
        return table.require(self.task, remedy)

    def label_column(self, table: Table) -> str:
        return table.require(self.label, "Name the column to predict with data.label.")

    def split_column(self, table: Table) -> str | None:
        if self.split is None:
            return table.find("split")
        if not self.split:
            return None
        return table.require(self.split, "Name the train/val/test column with data.split.")

    def reserved(self, table: Table) -> list[str]:
        if self.labels:
            names = list(self.labels)
        elif self.classes is not None:
            names = [self.task_column(table)]
        else:
            names = [self.task_column(table), self.label_column(table)]
        names += filter(None, [self.split_column(table)])
        if len(set(names)) < len(names):
            raise LDRError("The columns of tasks, labels and splits must be different columns.")
        return names

    def task_ids(self, table: Table) -> pd.Series:
        """Ids are text as typed: 007 is not 7, and NA can be a site."""
        column = self.task_column(table)
        ids = table.text(column)
        if (empty := ids == "").any():
            table.refuse(column, empty, "is no task id. Every row needs one.")
        return ids

    def named_tasks(self, table: Table) -> pd.Index:
        """The tasks that a table mentions, with labels or without."""
        if self.labels:
            return pd.Index(filter(table.unpacked(self.labels).find, self.labels), dtype=str)
        ids = table.text(self.task_column(table))
        return pd.Index(ids[ids != ""].unique(), dtype=str)

    def examples(self, table: Table) -> Examples:
        read = {"long": self._long, "wide": self._wide, "classes": self._classes}[self.layout]
        table, rows, tasks, labels = read(table.unpacked(self.labels or ()))
        column = self.split_column(table)
        codes: NDArray[np.integer] = np.zeros(len(table), np.int8)
        if column is not None:
            places, words = pd.factorize(table.text(column))
            codes = pd.Index(_SPLITS).get_indexer(words.str.lower().map(SPLITS))[places]
            if (unknown := codes < 0).any():
                table.refuse(column, unknown, "is not a split. Use train, val or test.")
        cells = replace(table, frame=labels, arrays={})
        splits = pd.Categorical.from_codes(codes[rows], pd.Index(_SPLITS))
        return Examples(table, rows, pd.Index(tasks), cells, splits)

    def _long(self, table: Table) -> tuple[Table, NDArray, pd.Series, pd.DataFrame]:
        totals = table.text(self.task_column(table)).str.fullmatch("(grand )?total:?", case=False)
        labelled = has_label(table, [self.label_column(table)])[0]
        if totals.sum() == 1 and totals.iloc[-1]:
            log.warning(f"{table.source}: the last row looks like a total, and is skipped.")
            labelled = labelled & ~totals.to_numpy(bool)
        table = table.where(labelled)
        labels = table.frame[[self.label_column(table)]]
        return table, np.arange(len(table)), self.task_ids(table), labels

    def _classes(self, table: Table) -> tuple[Table, NDArray, pd.Series, pd.DataFrame]:
        """Only the positive examples are listed. The others follow from them."""
        table = table.where(table.text(self.task_column(table)) != "")
        labels = pd.DataFrame({"label": 1}, table.frame.index)
        return table, np.arange(len(table)), self.task_ids(table), labels

    def _wide(self, table: Table) -> tuple[Table, NDArray, pd.Series, pd.DataFrame]:
        """A later table may have only some of the columns."""
        columns = {task: name for task in self.labels or () if (name := table.find(task))}
        if not columns:
            raise LDRError(
                f"{table.source} has none of the label columns {listing(self.labels or ())}. "
                "Name its own with data.labels."
            )
        filled = has_label(table, list(columns.values()))
        table, filled = table.where(filled.any(0)), filled[:, filled.any(0)]
        cells = {
            name: table.text(name)[f] for name, f in zip(columns.values(), filled, strict=True)
        }
        number, rows = np.nonzero(filled)
        tasks = pd.Series(list(columns), dtype="string[pyarrow]").take(number)
        return table, rows, tasks, pd.concat(cells).to_frame("data.labels")
