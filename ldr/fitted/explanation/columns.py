"""A table's feature columns, each with a few of its rows that stand for all its values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.encoding import times
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Rank
from ldr.data.encoding.numeric import Numeric
from ldr.data.encoding.packed import PackedInput
from ldr.data.encoding.text import Text
from ldr.data.schema import Feature, Schema
from ldr.data.table import Table
from ldr.fitted.explanation.estimates import Array
from ldr.ragged.tasks import Indices
from ldr.wording import short

_BINS, _MOST_LEVELS, _SHORT_SCALE = 12, 24, 10
MISSING = "(missing)"


@dataclass(frozen=True)
class Column:
    """One whose values have no order and no names, as texts and images have none."""

    name: str
    inputs: Indices | slice
    """The places of the inputs that it makes."""
    rows: Indices
    """Those that stand for its values."""
    shares: Array
    """Of all rows, how many each of them stands for."""
    values: list[Any]
    """Of those rows, as a table shows them; or none."""

    def contrast(self, curve: Array) -> tuple[str, Array]:
        """Words for its effect, and the sum of its `rows` that is that effect.

        The `curve` is the typical task's logits [rows, classes] at its values.
        """
        return "", np.full(len(self.rows), np.nan)


@dataclass(frozen=True)
class Levels(Column):
    """A category. Unless it is `ordered`, its commonest level comes first."""

    ordered: bool

    def contrast(self, curve: Array) -> tuple[str, Array]:
        """The highest level against the lowest; or the commonest against the one most unlike it."""
        if len(self.rows) < 2:
            return super().contrast(curve)
        unlike = self.shares * np.square(curve - curve[0]).sum(1)
        other = len(self.rows) - 1 if self.ordered else 1 + int(unlike[1:].argmax())
        weights = np.zeros(len(self.rows))
        weights[[other, 0]] = 1, -1
        return f"{self.values[other]!r} against {self.values[0]!r}", weights


@dataclass(frozen=True)
class Quantity(Column):
    """Numbers, dates or durations."""

    numbers: Array
    """Of its `rows`, ascending, with any missing one last. Times are in days."""
    unit: str

    def contrast(self, curve: Array) -> tuple[str, Array]:
        """The slope of a line through the curve, times a round step near one standard deviation."""
        present = ~np.isnan(self.numbers)
        numbers, shares = self.numbers[present], self.shares[present]
        if len(numbers) < 2:
            return super().contrast(curve)
        centred = numbers - np.average(numbers, weights=shares)
        if len(numbers) == 2:
            step = float(np.ptp(numbers))
            words = f"{shown(self.values[1])} against {shown(self.values[0])}"
        else:
            step = _round(math.sqrt(np.average(centred**2, weights=shares)))
            if (numbers % 1 == 0).all():  # which move by one at least, and on a short scale by one
                step = max(step, 1) if np.ptp(numbers) > _SHORT_SCALE else 1
            words = f"per {short(step)}{self.unit}"
        weights = np.zeros(len(self.rows))
        weights[present] = step * shares * centred / (shares @ centred**2)
        return words, weights


def shown(value: Any) -> str:
    """One of a column's `values`, as text. Years and codes get no separators."""
    if not isinstance(value, float):
        return str(value).removesuffix(" 00:00:00")
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e4 else short(value, 4)


def _round(size: float) -> float:
    """The nearest of 1, 2 and 5 times a power of ten."""
    steps = 10.0 ** math.floor(math.log10(size)) * np.array([1, 2, 5, 10])
    return float(steps[np.abs(np.log(steps / size)).argmin()])


def encodings(schema: Schema) -> dict[str, list[tuple[Feature, int]]]:
    """By column, its encodings, each with the place of its first input."""
    found: dict[str, list[tuple[Feature, int]]] = {}
    start = 0
    for feature in schema.features:
        found.setdefault(feature.name, []).append((feature, start))
        start += feature.width
    return found


def is_vector(feature: Feature) -> bool:
    """Whether it is an array whose elements count as columns."""
    plain = isinstance(feature, ArrayInput) and not isinstance(feature, PackedInput)
    return plain and len(feature.shape) == 1 and not feature.integer  # type: ignore[union-attr]


def columns_of(schema: Schema, table: Table) -> Iterator[Column]:
    """Those that the model reads. Their `rows` are places in this table."""
    for name, parts in encodings(schema).items():
        (first, start), features = parts[0], [feature for feature, _ in parts]
        column = schema.locate(first, table)
        inputs = np.concatenate([place + np.arange(feature.width) for feature, place in parts])
        if numeric := next((x for x in features if isinstance(x, Numeric)), None):
            yield _quantity(name, inputs, numeric.values(table, column), numeric.date_format)
        elif is_vector(first):
            elements = np.asarray(table.arrays[column][table.frame.index.to_numpy() - 1], float).T
            for i, numbers in enumerate(elements):
                yield _quantity(f"{name}[{i}]", np.array([start + i]), numbers, None)
        elif isinstance(first, ArrayInput | Text):
            count = min(len(table), 2 * _BINS)
            rows = np.linspace(0, len(table) - 1, count).astype(np.int64)
            places = slice(None) if schema.array else inputs  # a packed row's width may vary
            yield Column(name, places, rows, np.full(count, 1 / count), [])
        else:
            order = next((x.levels for x in features if isinstance(x, Rank)), None)
            yield _levels(name, inputs, table.words(column), order)


def _quantity(name: str, inputs: Indices, numbers: Array, form: str | None) -> Quantity:
    missing = np.isnan(numbers)
    order = np.argsort(numbers)[: (~missing).sum()]
    _, firsts, counts = np.unique(numbers[order], return_index=True, return_counts=True)
    rows = order[firsts]
    if len(rows) > _BINS:  # bins of equal size, each by the value that is nearest to its mean
        bins = np.array_split(numbers[order], _BINS)
        nearest = [each[np.abs(each - each.mean()).argmin()] for each in bins]
        chosen, places = np.unique(np.searchsorted(numbers[rows], nearest), return_inverse=True)
        rows, counts = rows[chosen], np.bincount(places, [len(each) for each in bins])
    if missing.any():
        rows, counts = np.r_[rows, missing.argmax()], np.r_[counts, missing.sum()]
    values = [MISSING if np.isnan(x) else _in_form(float(x), form) for x in numbers[rows]]
    unit = " days" if form else ""
    return Quantity(name, inputs, rows, counts / counts.sum(), values, numbers[rows], unit)


def _in_form(number: float, form: str | None) -> Any:
    if form in (None, times.DURATION):
        return number
    return pd.Timestamp(np.datetime64(round(number * 86_400), "s"))


def _levels(name: str, inputs: Indices, cells: pd.Series, order: list[str] | None) -> Levels:
    levels, rows, counts = np.unique(cells.to_numpy(object), return_index=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
    if order:
        ranks = pd.Index(order).get_indexer(pd.Index(levels[kept]))
        kept = kept[ranks >= 0][ranks[ranks >= 0].argsort()] if (ranks >= 0).any() else kept
    values = [level or MISSING for level in levels[kept]]
    return Levels(name, inputs, rows[kept], counts[kept] / counts[kept].sum(), values, bool(order))
