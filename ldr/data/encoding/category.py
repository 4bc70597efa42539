"""A column of levels as inputs of unit scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ldr.data.encoding.unusual import Unusual
from ldr.data.names import Names
from ldr.data.table import Table
from ldr.data.values import level_key


@dataclass(frozen=True)
class Category:
    """Centred indicators. A level that was not kept is all zeros: the average of the others."""

    name: str
    levels: list[str]
    shares: list[float]
    coded: bool = False
    """Whether the levels are a few integers, which a `Numeric` of the same column also covers."""

    @property
    def width(self) -> int:
        """How many inputs it makes."""
        return 1 if self._binary else len(self.levels)

    @property
    def _binary(self) -> bool:
        return len(self.levels) == 2

    @cached_property
    def _known(self) -> Names:
        return Names.of(self.levels, level_key)

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> Unusual | None:
        """Fill `out`. It returns any values that are unlike those of training."""
        cells, names = table.factorised(column) if self.coded else table.factorised_words(column)
        codes = self._known.places(names)[cells]
        gain = 2 if self._binary else np.sqrt(2)
        out[:] = -gain * np.array(self.shares[: self.width])
        out[codes < 0] = 0
        rows = np.flatnonzero((codes >= 0) & (codes < self.width))
        out[rows, codes[rows]] += gain
        if self.coded or not (unknown := np.count_nonzero(codes < 0)):
            return None
        problem = "have a level that the model does not know. They get the average level."
        return Unusual(int(unknown), problem)


@dataclass(frozen=True)
class Rank:
    """The standardised place of a level in its order. A `Category` covers the same column."""

    name: str
    levels: list[str]
    centre: float
    scale: float

    width = 1

    @classmethod
    def fit(cls, table: Table, column: str, levels: list[str]) -> "Rank":
        """From the training rows, and all the levels from lowest to highest."""
        ranks = Names.of(levels).places(table.text(column))
        ranks = ranks[ranks >= 0]
        return cls(column, levels, float(ranks.mean()), max(float(ranks.std()), 0.5))

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> None:
        """Fill `out`. Any other level gets the average rank."""
        cells, names = table.factorised_text(column)
        ranks = Names.of(self.levels, level_key).places(names)[cells]
        out[:, 0] = np.where(ranks < 0, 0, (ranks - self.centre) / self.scale)
