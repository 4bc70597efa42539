"""Which rows are held out, once or in folds. A wide table's row goes with all its labels."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.encoding import times
from ldr.data.examples import SPLIT_NAMES, Examples
from ldr.data.layouts import Layout
from ldr.data.table import Table
from ldr.errors import LDRError, counted
from ldr.ragged.tasks import Indices

Mask = NDArray[np.bool_]
Times = NDArray[np.float64]


def times_of(examples: Examples, name: str | None) -> Times | None:
    """Each example's time, if a column is named."""
    return read_times(examples, name) if name else None


def read_times(examples: Examples, name: str) -> Times:
    """Each example's time from the column of that name. Dates become days."""
    table = examples.table
    column = table.require(name, "Check data.time.")
    found = _numbers_or_days(table, column)
    if (missing := ~np.isfinite(found)).any():
        table.refuse(column, missing, "is no time, and data.time needs one in every labelled row.")
    return found[examples.rows]


def _numbers_or_days(table: Table, column: str) -> Times:
    form = times.typed_form(table, column) or times.form_of_months(table, column)
    if not form and table.numbers(column)[1].mean() <= 0.5:
        return table.finite_numbers(column, "is not a number, unlike the other times.")
    remedy = "For data.time, write times as numbers or as YYYY-MM-DD."
    return times.days(
        table, column, form or times.form_of(table, column, remedy) or times.ISO, remedy
    )


@dataclass(frozen=True)
class HeldRows:
    """What `data.holdout_rows` held out of a run's table, so that it can be found there again."""

    size: float
    """A share of the rows, or how many of each task."""
    time: str | None
    """The column by which they are the latest. Otherwise they are chosen at random."""
    seed: int
    fingerprint: int
    """Of the table's tasks and labels, in their order."""

    @classmethod
    def of(cls, examples: Examples, size: float, time: str | None, seed: int) -> "HeldRows":
        """For these labelled rows, which must have no test rows yet."""
        if not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
            raise LDRError(
                "data.holdout_rows must be a share between 0 and 1, or a whole number of rows for "
                f"each task; got {size!r}."
            )
        if (examples.splits == "test").any():
            raise LDRError(
                f"{examples.table.source} has test rows already. Leave data.holdout_rows out, or "
                "set data.split= (to nothing) and list the split column in data.ignore."
            )
        return cls(float(size), time, seed, _fingerprint(examples))

    def suits(self, examples: Examples) -> bool:
        """Whether these are the rows of the run's table."""
        return _fingerprint(examples) == self.fingerprint

    def applied(self, examples: Examples, layout: Layout) -> Examples:
        """The examples, with the held-out ones as their `test` split."""
        free = examples.for_training
        own, held = examples.where(free), np.zeros(len(examples), bool)
        if len(own):
            held[free] = self._chosen(own, layout, times_of(own, self.time))
        if not held.any():
            lacking = "rows at two times" if self.time else "two training rows"
            raise LDRError(
                f"data.holdout_rows={self.size:g} holds out no row of {examples.table.source}. "
                f"It may be too small, or no task may have {lacking}."
            )
        codes = np.where(free, SPLIT_NAMES.index("train"), examples.splits.codes)
        codes[held] = SPLIT_NAMES.index("test")
        return replace(examples, splits=pd.Categorical.from_codes(codes, pd.Index(SPLIT_NAMES)))

    def _chosen(self, examples: Examples, layout: Layout, when: Times | None) -> Mask:
        owners, rng = _strata(examples, layout), np.random.default_rng([self.seed, 3])
        if when is None:
            return _at_random(owners, self.size, rng)[examples.rows]
        if self.size < 1:  # one moment for all tasks, so that none learns from another's future
            return when >= _starts(when, np.array([1 - self.size]))[0]
        by_task = pd.Series(when).groupby(pd.factorize(examples.tasks)[0])
        latest = by_task.rank(method="min", ascending=False) <= self.size
        return (latest & (when > by_task.transform("min"))).to_numpy()


def _fingerprint(examples: Examples) -> int:
    """Of places and rounded numbers, and not of text, so that it is the same in any file format."""
    labels, (column,) = examples.labels, examples.labels.names
    numbers = np.nan_to_num(labels.numbers(column)[0]).clip(-1e38, 1e38) + 0.0
    parts = pd.factorize(examples.tasks)[0], labels.factorised(column)[0], numbers
    return zlib.crc32(np.stack(parts).astype("<f4").tobytes())


def _strata(examples: Examples, layout: Layout) -> Indices:
    """For each row of the table, the group of rows that is to be divided evenly."""
    if layout.shares_rows:
        return np.zeros(len(examples.table), np.int64)
    return pd.factorize(examples.tasks)[0].astype(np.int64)


def _shuffled_places(owners: Indices, rng: np.random.Generator) -> Indices:
    """Each row's place, once the tasks and each task's rows are in a random order."""
    shuffled = rng.permutation(owners.max() + 1)[owners]
    return np.lexsort((rng.random(len(owners)), shuffled)).argsort()


def _at_random(owners: Indices, size: float, rng: np.random.Generator) -> Mask:
    """Every task keeps a row. Shares are rounded at random, so that small tasks give theirs too."""
    sizes = np.bincount(owners)
    wanted = np.floor(size * sizes + rng.random(len(sizes))) if size < 1 else size
    within = pd.Series(rng.random(len(owners))).groupby(owners).rank(method="first").to_numpy()
    return within <= np.minimum(wanted, sizes - 1)[owners]


def _starts(when: Times, shares: NDArray[np.float64]) -> Times:
    """Ascending times, before each of which lies about that share of the rows. None is the first.

    A time that is lacking is infinite.
    """
    moments, counts = np.unique(when, return_counts=True)
    before = (counts.cumsum() - counts) / len(when)
    starts, first = [], 1
    for number, share in enumerate(shares):
        candidates = before[first : len(moments) - (len(shares) - 1 - number)]
        if not len(candidates):
            return np.full(len(shares), np.inf)
        place = first + int(np.abs(candidates - share).argmin())
        starts.append(moments[place])
        first = place + 1
    return np.array(starts)


class Fold(NamedTuple):
    """Marks the examples to learn from, and those to score."""

    train: Mask
    test: Mask


def folds_of(
    examples: Examples, layout: Layout, count: int, by: str, when: Times | None, seed: int
) -> Iterator[Fold]:
    """Each example is scored in one fold; or, forward in time, in none if it is of the earliest."""
    rng, source = np.random.default_rng([seed, 4]), examples.table.source
    if by == "time":
        assert when is not None
        _require(count + 1, len(np.unique(when)), "distinct time", source, count)
        numbers = np.searchsorted(
            _starts(when, np.arange(1, count + 1) / (count + 1)), when, "right"
        )
        return (Fold(numbers < fold, numbers == fold) for fold in range(1, count + 1))
    if by == "tasks":
        owners, ids = pd.factorize(examples.tasks)
        _require(count, len(ids), "task", source, count)
        numbers = rng.permutation(len(ids))[owners] % count
    else:
        _require(count, len(examples.table), "labelled row", source, count)
        numbers = _shuffled_places(_strata(examples, layout), rng)[examples.rows] % count
    return (Fold(numbers != fold, numbers == fold) for fold in range(count))


def _require(needed: int, found: int, noun: str, source: str, count: int) -> None:
    if found < needed:
        raise LDRError(
            f"folds={count} needs at least {counted(needed, noun)}, and {source} has {found:,}. "
            "Lower folds."
        )
