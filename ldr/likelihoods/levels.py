"""What ordered levels and unordered classes have in common: their names, numbers and shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from ldr.errors import LDRError, listing
from ldr.likelihoods import calibration
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras, is_count
from ldr.likelihoods.mixture import NormalMixture

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

_FEWEST = 3


@dataclass(frozen=True)
class Levels(Likelihood):
    """A label is encoded as the number of its level, from zero."""

    levels: tuple[str, ...] = ("0", "1", "2")
    """Their names, as the training table first spelt them."""
    shares: tuple[float, ...] = ()
    """How common each was in training, on which the prior is centred. By default they are equal."""

    discrete, metric = True, "accuracy"

    def __post_init__(self) -> None:
        if len(self.levels) < _FEWEST:
            raise LDRError(
                f"likelihood={self.name} needs at least {_FEWEST} levels, but there are only "
                f"{listing(self.levels)}. For two, use likelihood=bernoulli."
            )
        equal = [1 / len(self.levels)] * len(self.levels)
        object.__setattr__(self, "levels", tuple(self.levels))
        object.__setattr__(self, "shares", tuple(self.shares or equal))

    @classmethod
    def numbered(cls, count: int) -> Self:
        """For the labels 0, 1, ..., count - 1."""
        if not isinstance(count, Integral):
            raise LDRError(f"levels must be an integer; got {count!r}.")
        return cls(tuple(map(str, range(count))))

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        labels.require_variety()
        levels = tuple(labels.order or cls._found(labels))
        spellings = [labels.table.spelling(level) for level in levels]
        if "" in spellings:
            empty = listing([levels[spellings.index("")]])
            raise LDRError(f"The level {empty} means a missing label. Rename it in the table.")
        if len(set(spellings)) < len(levels):
            raise LDRError(f"data.levels names a level twice: {listing(levels, 20)}.")
        numbers, weight = cls(levels).numbers(labels), labels.extras.get("weight")
        counts = np.bincount(numbers.astype(int), weight, len(levels)) + 0.5
        return cls(levels, tuple((counts / counts.sum()).tolist()))

    @classmethod
    def _found(cls, labels: Labels) -> Sequence[str]:
        """The levels that occur: numbers by their size, and words by the alphabet."""
        table, column = labels.table, labels.column
        if not labels.words.any():
            return sorted(table.distinct(column), key=float)
        spelt = table.text(column).groupby(table.classes(column).to_numpy()).first()
        return spelt.tolist()

    def numbers(self, labels: Labels) -> np.ndarray:
        problem = (
            f"is not one of the levels {listing(self.levels, 20)}. To allow it, train with "
            f"likelihood={self.name} and list them all in data.levels."
        )
        return labels.places([labels.table.spelling(level) for level in self.levels], problem)

    @property
    def support(self) -> str:
        return f"a whole number from 0 to {len(self.levels) - 1}"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        return is_count(labels) & (labels < len(self.levels))

    @property
    def columns(self) -> tuple[str, ...]:
        return *super().columns, *self._probability_columns

    @property
    def _probability_columns(self) -> tuple[str, ...]:
        return tuple(f"probability_{level}" for level in self.levels)

    def named(self, column: str, values: np.ndarray) -> np.ndarray:
        return self._names[values.astype(int)] if column == "prediction" else values

    @property
    def _names(self) -> np.ndarray:
        """Numbers, if every level is a plain one, and otherwise text."""
        for kind in (int, float):
            try:
                numbers = [kind(level) for level in self.levels]
            except ValueError:
                continue
            spellings = (str(number).removesuffix(".0") for number in numbers)
            if tuple(spellings) == self.levels and all(map(math.isfinite, numbers)):
                return np.array(numbers)
        return np.array(self.levels, object)

    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        labels = []
        for draw, logits in enumerate(z.split(1)):
            own = {name: weights[name][draw, None] for name in self.parameters}
            chances = self.probabilities(NormalMixture(logits, torch.zeros_like(logits)), own)
            labels.append(torch.multinomial(chances.T, 1, generator=generator).squeeze(1))
        return torch.stack(labels).to(z.dtype)

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        return calibration.of_levels(rows, self._probability_columns)
