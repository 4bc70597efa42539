"""Cross-validation of the baselines on training rows."""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from ldr.evaluation.baselines.fitters import Fitter
from ldr.evaluation.baselines.options import Option
from ldr.evaluation.baselines.rows import Array, Rows
from ldr.ragged.tasks import Indices

FOLDS = 5
_PROGRESS = 1e-4
_FACTORS = 4, 2  # a coarse search, and then a fine one


class Tried(NamedTuple):
    """An option, and what cross-validation found of it."""

    option: Option
    loss: float
    nuisance: Array


@dataclass(frozen=True)
class Search:
    """Each of the `rows` is held out once, unless its fold is negative."""

    fitter: Fitter
    rows: Rows
    folds: Indices

    @classmethod
    def by_rows(cls, fitter: Fitter, rows: Rows, seed: int) -> Self:
        """The folds go by the row of inputs, which tasks may share."""
        return cls(fitter, rows, _dealt(seed, rows.tasks.rows_of(rows.examples), rows.examples))

    @classmethod
    def by_tasks(cls, fitter: Fitter, rows: Rows, seed: int) -> Self:
        """For new tasks. A single task can only be split by rows."""
        return cls(fitter, rows, _dealt(seed, rows.owners, rows.examples))

    def until(self, enough: int) -> Self:
        """With only the first folds, if those hold `enough` rows."""
        last = np.searchsorted(np.bincount(self.folds).cumsum(), enough)
        return replace(self, folds=np.where(self.folds <= last, self.folds, -1))

    def splits(self) -> list[tuple[Rows, Rows]]:
        """For each fold, the rows to fit and those that are held out."""
        folds = (self.folds == fold for fold in range(self.folds.max() + 1))
        return [(self.rows[~held], self.rows[held]) for held in folds]

    def held_out(self, option: Option) -> tuple[Rows, Array]:
        """The rows that were held out, and the option's answers for them."""
        answers = [option.answers(self.fitter, *split) for split in self.splits()]
        order = np.argsort(self.folds, kind="stable")
        return self.rows[order[self.folds[order] >= 0]], np.concatenate(answers)

    def tried(self, option: Option) -> Tried:
        """Its nuisance is fitted to the held-out answers."""
        rows, answers = self.held_out(option)
        nuisance = self.fitter.nuisance(rows, answers)
        loss = np.average(self.fitter.losses(rows, answers, nuisance), weights=rows.weights)
        return Tried(option, float(loss), nuisance)

    def best(self, *options: Option) -> Tried:
        """The one with the lowest loss."""
        return min(map(self.tried, options), key=lambda tried: tried.loss)

    def climbed(self, option: Option, *scales: str) -> Tried:
        """Each scale in turn goes up or down by a factor, for as long as that helps."""
        best = self.tried(option)
        for factor, name in product(_FACTORS, scales):
            steps = [1 / factor, factor]
            while True:
                scale = getattr(best.option, name)
                moved = self.best(*(replace(best.option, **{name: scale * x}) for x in steps))
                if not moved.loss < best.loss - _PROGRESS:
                    break
                best, steps = moved, [getattr(moved.option, name) / scale]
        return best


def _dealt(seed: int, keys: Indices, finer: Indices) -> Indices:
    """Random folds with equally many distinct keys, or `finer` ones if the keys are all alike."""
    distinct, places = np.unique(keys if np.ptp(keys) else finer, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(distinct))[places] % FOLDS
