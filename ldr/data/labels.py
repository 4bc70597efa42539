"""How the label column becomes zeros and ones, or a standardised number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.table import Table
from ldr.errors import LDRError, check_choice, listing

_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive"))


@dataclass(frozen=True)
class BinaryLabel:
    likelihood: ClassVar[str] = "bernoulli"
    centre: ClassVar[float] = 0.0
    scale: ClassVar[float] = 1.0
    negative: str
    positive: str

    def encode(self, table: Table, column: str) -> NDArray[np.float64]:
        codes, classes = table.coded_classes(column)
        known = [self.negative, self.positive]
        if (unknown := ~classes.isin(known).to_numpy()).any():
            table.refuse(
                column, unknown[codes], f"is not one of the two training labels, {listing(known)}."
            )
        return np.asarray(classes == self.positive, np.float64)[codes]


@dataclass(frozen=True)
class NumericLabel:
    likelihood: ClassVar[str] = "gaussian"
    centre: float
    scale: float

    def encode(self, table: Table, column: str) -> NDArray[np.float64]:
        return (table.finite_numbers(column, "is not a number.") - self.centre) / self.scale


Label = BinaryLabel | NumericLabel


def has_label(table: Table, columns: Sequence[str]) -> NDArray[np.bool_]:
    """[columns, rows]. Words such as "none" and "-" mean no label only among numbers."""
    read = map(table.numbers, columns)
    numbers, strays = zip(
        *((~np.isnan(values), stray.any()) for values, stray in read), strict=True
    )
    if any(strays) or not np.any(numbers):
        return np.stack([(table.words(column) != "").to_numpy(bool) for column in columns])
    return np.stack(numbers)


def fit_label(table: Table, column: str, likelihood: str, positive: str | None) -> Label:
    """Two values mean Bernoulli and other numbers Gaussian, unless `likelihood` says otherwise."""
    check_choice("likelihood", likelihood, ("auto", "bernoulli", "gaussian"))
    seen = sorted(table.coded_classes(column)[1].unique())
    _, stray = table.numbers(column)
    where = f"{table.source}, column {column!r}"
    if likelihood != "gaussian" and len(seen) <= 2:
        return _fit_binary(seen, not stray.any(), positive, where)
    if likelihood == "bernoulli" or positive is not None:
        raise LDRError(
            f"{where}: likelihood=bernoulli and data.positive need two label values, "
            f"but there are {len(seen):,}: {listing(seen)}."
        )
    if stray.mean() > 0.5 and len(seen) > 2:
        raise LDRError(
            f"{where}: a label must be numeric or two-valued, but this one has {len(seen):,} "
            f"values: {listing(seen)}. Recode it, or name another column with data.label."
        )
    values = table.finite_numbers(
        column, "is not a number, and a label must be numeric or two-valued."
    )
    if len(seen) == 1:
        raise LDRError(f"{where}: every training label is {seen[0]!r}; there is nothing to learn.")
    return NumericLabel(float(values.mean()), float(values.std()))


def _fit_binary(seen: list[str], numeric: bool, positive: str | None, where: str) -> BinaryLabel:
    pair = next((list(pair) for pair in _PAIRS if set(seen) <= set(pair)), None)
    pair = pair or (sorted(seen, key=float) if numeric else seen)
    if len(pair) < 2:
        raise LDRError(f"{where}: every training label is {seen[0]!r}; there is nothing to learn.")
    if positive is None:
        return BinaryLabel(*pair)
    chosen = Table(pd.DataFrame({"": [positive]}), where).classes("").iloc[0]
    if chosen not in pair:
        raise LDRError(
            f"{where}: data.positive is {positive!r}, but the labels are {listing(pair)}."
        )
    return BinaryLabel(pair[1 - pair.index(chosen)], chosen)
