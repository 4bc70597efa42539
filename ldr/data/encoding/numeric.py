"""A column of numbers or times as inputs of unit scale."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.encoding import times
from ldr.data.encoding.unusual import Unusual
from ldr.data.table import Table

Array = NDArray[np.float64]

LINEAR_RANGE = 5.0
_KNOTS = 21
_STRAY_MARGIN = 5.0  # lengths of the range of the others
_USUAL_EXTENT, _SKEWED_EXTENT = 4.0, 16.0  # standard deviations
_FAR = (
    "lie far outside the range of the training rows, so their predictions and intervals may be "
    "wrong. Check the units."
)


@dataclass(frozen=True)
class Numeric:
    """The standardised value; its normal score if it is skewed; a flag if it can be missing."""

    name: str
    centre: float
    scale: float
    knots: list[list[float]]
    """Quantiles and their normal scores, as two lists; or nothing."""
    missing: float
    """The share of training rows without a value."""
    date_format: str | None = None
    """The form of a column of times, whose values are days."""
    extent: list[float] | None = field(default=None, repr=False)  # no part of a fingerprint
    """The range of the training values, without stray ones, which format 1 lacks."""

    @property
    def width(self) -> int:
        """How many inputs it makes."""
        return 1 + bool(self.knots) + bool(self.missing)

    @classmethod
    def fit(cls, name: str, values: Array, date_format: str | None = None) -> "Numeric":
        """From the training values, where NaN is a missing one."""
        present = values[~np.isnan(values)]
        ordered = np.sort(present)
        low, high = (ordered[round(share * (len(ordered) - 1))] for share in (0.1, 0.9))
        margin = 5 * (high - low) or np.inf
        tamed = present.clip(low - margin, high + margin)  # an outlier must not set the scale
        centre, scale = tamed.mean(), tamed.std() or 1.0
        distinct = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
        if distinct <= 2:  # a rare flag would otherwise become a large input
            scale = (ordered[-1] - ordered[0]) / 2 or 1.0
        standard = (tamed - centre) / scale
        square = standard * standard
        skew, kurtosis = square @ standard / len(square), square @ square / len(square)
        skewed = distinct > 5 and (abs(skew) > 1 or kurtosis > 6)
        knots = _normal_scores(present) if skewed else []
        missing = 1 - len(present) / len(values)
        return cls(name, float(centre), float(scale), knots, missing, date_format, _extent(ordered))

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> Unusual | None:
        """Fill `out`. It returns any values that are unlike those of training."""
        far = NumericColumns([self], [0]).encode(self.values(table, column)[None], out)
        return out_of_range(far[0])

    @property
    def usual_range(self) -> Sequence[float]:
        """The `extent`, or a guess at it."""
        reach = self.scale * (_SKEWED_EXTENT if self.knots else _USUAL_EXTENT)
        return self.extent or (self.centre - reach, self.centre + reach)

    def values(self, table: Table, column: str) -> Array:
        """In the column's own units, or in days. NaN is a missing one."""
        if self.date_format:
            return times.days(table, column, self.date_format)
        problem = "is not a number, as it was in training."
        if times.typed_form(table, column) and (filled := table.columns[column].notna()).any():
            table.refuse(column, filled, problem)
        return table.finite_numbers(column, problem, truths=True)


class NumericColumns:
    """Encodes several columns at once, whose inputs begin at these `starts`."""

    def __init__(self, features: Sequence[Numeric], starts: Sequence[int]) -> None:
        self.features, self.names = features, [feature.name for feature in features]
        self._starts = np.array(starts, np.intp)
        numbers = np.reshape([(f.centre, f.scale, *f.usual_range) for f in features], (-1, 4))
        self._centre, self._scale, self._low, self._high = numbers.T[:, :, None]
        self._wider = [i for i, feature in enumerate(features) if feature.width > 1]

    def encode(self, values: Array, out: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Fill `out` from values [columns, rows], and mark those far outside the usual range."""
        missing = np.isnan(values)
        standard = compress((values - self._centre) / self._scale)
        standard[missing] = 0
        out[:, self._starts] = standard.T
        for i in self._wider:
            feature, start = self.features[i], self._starts[i]
            if feature.knots:
                scores = np.interp(values[i], feature.knots[0], feature.knots[1])
                out[:, start + 1] = np.where(missing[i], 0, scores)
            if feature.missing:
                # Small, since that a value is missing usually says less than the value would.
                out[:, start + feature.width - 1] = 0.5 * (missing[i] - feature.missing)
        return far_outside(values, self._low, self._high)


def _extent(ordered: Array) -> list[float]:
    """A few codes such as 999 must not hide every later change of units."""
    strays = 1 + len(ordered) // 200
    bulk = ordered[strays:-strays] if len(ordered) > 20 else ordered
    margin = _STRAY_MARGIN * (bulk[-1] - bulk[0]) or np.inf
    return ordered[(ordered >= bulk[0] - margin) & (ordered <= bulk[-1] + margin)][[0, -1]].tolist()


def far_outside(values: Array, low: float | Array, high: float | Array) -> NDArray[np.bool_]:
    """Marks those that lie outside this range by more than half its length."""
    margin = (high - low) / 2
    return (values < low - margin) | (values > high + margin)


def out_of_range(far: NDArray[np.bool_]) -> Unusual | None:
    """These rows, if there are any."""
    return Unusual(int(far.sum()), _FAR) if far.any() else None


def compress(standard: Array) -> Array:
    """Logarithmic past a few standard deviations, so that an outlier stays a modest input."""
    if np.count_nonzero(far := np.abs(standard) > LINEAR_RANGE):
        excess = np.abs(standard[far]) - LINEAR_RANGE
        standard[far] = np.copysign(LINEAR_RANGE + np.log1p(excess), standard[far])
    return standard


def _normal_scores(values: Array) -> list[list[float]]:
    levels = (np.arange(_KNOTS) + 0.5) / _KNOTS
    scores = pd.Series([NormalDist().inv_cdf(level) for level in levels])
    tied = scores.groupby(np.quantile(values, levels)).mean()
    return [tied.index.tolist(), tied.tolist()] if len(tied) > 1 else []
