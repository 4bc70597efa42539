"""A table's labels, as a likelihood is given them to fit or to encode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ldr.errors import LDRError
from ldr.likelihoods.extras import Extras

if TYPE_CHECKING:
    import pandas as pd

    from ldr.data.table import Table


@dataclass(frozen=True)
class Labels:
    """One column with a label for each example, and what the user has said about them."""

    table: Table
    tasks: pd.Index
    """Each example's."""
    extras: Extras = field(default_factory=dict)
    wide: bool = False
    """Whether each task is a column of its own, and so may measure something else."""
    positive: str | None = None
    levels: Sequence[str] | None = None

    @property
    def column(self) -> str:
        """Its name in the `table`."""
        return str(self.table.names[0])

    @property
    def location(self) -> str:
        """The start of a message about them."""
        return self.table.location(self.column)

    @property
    def order(self) -> Sequence[str] | None:
        """The levels from lowest to highest, if the user or an ordered Categorical gives them."""
        return self.table.order(self.column) if self.levels is None else self.levels

    @property
    def are_categories(self) -> bool:
        """Whether their type says that they are, even if they are numbers."""
        return self.table.frame[self.column].dtype.name == "category"

    @property
    def words(self) -> np.ndarray:
        """Marks those that are no numbers."""
        return np.isnan(self.table.numbers(self.column)[0])

    def require_variety(self) -> None:
        """Refuse labels that are all the same."""
        if len(values := self.table.distinct(self.column)) == 1:
            raise LDRError(
                f"{self.location}: every training label is {values[0]!r}; "
                "there is nothing to learn."
            )

    def places(self, known: Sequence[str], problem: str) -> np.ndarray:
        """Each label's place among the `known` spellings. Any other is refused by its row."""
        found = self.table.places(self.column, known)
        if (found < 0).any():
            self.table.refuse(self.column, found < 0, problem)
        return found.astype(np.float64)
