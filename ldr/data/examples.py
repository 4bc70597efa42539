"""Labelled cells of a table, in one form whatever its layout."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ldr.data import values
from ldr.data.names import Names, lookalikes
from ldr.data.table import Table

log = logging.getLogger(__name__)

SPLIT_NAMES = ("all", "train", "val", "test")
SPLIT_TYPE = pd.CategoricalDtype([*SPLIT_NAMES])


def distinct(ids: pd.Index) -> pd.Index:
    """`Index.unique` would make a Python string of every entry, and keep them."""
    return pd.Index(ids.array.unique())


def warn_of_lookalikes(source: str, ids: Iterable[str], plural: str = "tasks") -> None:
    """They are not merged, because 250 and 250.0 may be different codes."""
    if alike := lookalikes(ids, values.id_key):
        log.warning(
            f"{source}: {alike[0]!r} and {alike[1]!r} are two {plural}, though they may be one "
            "value that was written in two ways. If they are one, spell them alike."
        )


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
    def for_training(self) -> NDArray[np.bool_]:
        """Marks the examples that may be learned from."""
        return self.splits.codes <= SPLIT_NAMES.index("train")

    def where(self, chosen: ArrayLike) -> "Examples":
        """The examples that a mask marks."""
        if (chosen := np.asarray(chosen)).all():
            return self
        used = np.bincount(self.rows[chosen], minlength=len(self.table)) > 0
        rows = (used.cumsum() - 1)[self.rows[chosen]]
        labels, splits = self.labels.where(chosen), self.splits[chosen]
        return Examples(self.table.where(used), rows, self.tasks[chosen], labels, splits)

    def spelt_as(self, known: Iterable[str] | Names) -> "Examples":
        """A task that is among the `known` takes that spelling of its id."""
        return replace(self, tasks=Names.of(known).respelt(self.tasks))

    def by_split(self) -> dict[str, "Examples"]:
        """The splits that have any, the one for training first."""
        masks = {name: self.splits == name for name in SPLIT_NAMES}
        return {name: self.where(mask) for name, mask in masks.items() if mask.any()}
