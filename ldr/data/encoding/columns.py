"""How a column becomes inputs of unit scale. Each encoding is fitted on training rows alone."""

import itertools
import logging
import re
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.table import NO_NUMBER, Table, name_key
from ldr.errors import LDRError

log = logging.getLogger(__name__)

Array = NDArray[np.float64]

MOST_LEVELS = 1024
_MOST_CODES = 7
_LINEAR_RANGE = 5.0
_KNOTS = 21
_YEAR_2050 = 29_220
_DATE = r"\d{4}-\d\d-\d\d[T ]\d.*|\w{1,9}[ ./-]\w{1,9}(,? |[./-])\d{1,4}( \d\d?:[\d:]+( [AP]M)?)?"
_DATE += r"|\d\d[A-Za-z]{3}\d{4}"
_DAY_FORMATS = (
    *("%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-"),
    *("%d-%b-", "%d%b", "%d %b ", "%d %B ", "%b %d, ", "%B %d, "),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = (
    "ISO8601",
    *map("".join, itertools.product(_DAY_FORMATS, ("%Y", "%y"), _TIME_FORMATS)),
)
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|index|row|rownames?)|level_0)|.*[a-z]I[Dd]")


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
    """A date's value is its days since 1970."""

    @property
    def width(self) -> int:
        """How many inputs it makes."""
        return 1 + bool(self.knots) + bool(self.missing)

    @classmethod
    def fit(cls, name: str, values: Array, date_format: str | None = None) -> "Numeric":
        """From the training values, where NaN is a missing one."""
        present = values[~np.isnan(values)]
        low, high = np.quantile(present, [0.1, 0.9], method="nearest")
        margin = 5 * (high - low) or np.inf
        tamed = present.clip(low - margin, high + margin)  # an outlier must not set the scale
        centre, scale = tamed.mean(), tamed.std() or 1.0
        distinct = _distinct(present)
        if len(distinct) <= 2:  # a rare flag would otherwise become a large input
            scale = np.ptp(distinct) / 2 or 1.0
        standard = (tamed - centre) / scale
        square = standard * standard
        skew, kurtosis = square @ standard / len(square), square @ square / len(square)
        skewed = len(distinct) > 5 and (abs(skew) > 1 or kurtosis > 6)
        knots = _normal_scores(present) if skewed else []
        missing = 1 - len(present) / len(values)
        return cls(name, float(centre), float(scale), knots, missing, date_format)

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> int:
        """Fill `out`. It returns the rows with an unknown level, which are none."""
        if self.date_format:
            values = _days(table, column, self.date_format)
        else:
            values = table.finite_numbers(column, "is not a number, as it was in training.")
        inputs = [compress((values - self.centre) / self.scale)]
        if self.knots:
            inputs.append(np.interp(values, self.knots[0], self.knots[1]))
        if self.missing:
            # Small, since that a value is missing usually says less than the value would.
            inputs.append(0.5 * (np.isnan(values) - self.missing))
        for number, each in enumerate(inputs):
            out[:, number] = np.where(np.isnan(each), 0, each)
        return 0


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

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> int:
        """Fill `out`, and count the rows whose level is unknown."""
        cells = table.classes(column) if self.coded else table.words(column)
        codes = pd.Index(self.levels).get_indexer(pd.Index(cells))
        gain = 2 if self._binary else np.sqrt(2)
        out[:] = -gain * np.array(self.shares[: self.width])
        out[codes < 0] = 0
        rows = np.flatnonzero((codes >= 0) & (codes < self.width))
        out[rows, codes[rows]] += gain
        return 0 if self.coded else int((codes < 0).sum())


def compress(standard: Array) -> Array:
    """Logarithmic past a few standard deviations, so that an outlier stays a modest input."""
    far = np.abs(standard) > _LINEAR_RANGE
    excess = np.abs(standard[far]) - _LINEAR_RANGE
    standard[far] = np.copysign(_LINEAR_RANGE + np.log1p(excess), standard[far])
    return standard


def fit_feature(table: Table, column: str, categorical: bool) -> Numeric | Category | str:
    """The column's encoding, or the reason for leaving it out."""
    if categorical:
        return _fit_category(table, column, insist=True)
    values, unparseable = table.numbers(column)
    present = values[~np.isnan(values)]
    if unparseable.any() and not _mostly_numbers(present, table.frame[column][unparseable]):
        date_format = _date_format(table, column)
        if date_format is None:
            return _fit_category(table, column, insist=False)
        values = _days(table, column, date_format)
        if "%y" in date_format and np.nanmax(values) > _YEAR_2050:
            log.warning(
                f"{table.location(column)}: its two-digit years are read as 1969 to 2068. "
                "If some are earlier, write them in full."
            )
    else:
        date_format = None
        values = table.finite_numbers(
            column,
            "is not a number, unlike the rest of the column. Correct it, leave it empty, "
            "or list the column in data.categorical.",
        )
    if len(_distinct(values)) < 2:
        return "empty" if np.isnan(values).all() else "constant"
    if _ID_NAME.fullmatch(column) and (values % 1 == 0).all() and pd.Index(values).is_unique:
        return "an identifier"
    return Numeric.fit(column, values, date_format)


def fit_codes(table: Table, column: str) -> list[Category]:
    """A few distinct integers may be a count or a category's codes. The model gets both."""
    values, _ = table.numbers(column)
    distinct = _distinct(values[~np.isnan(values)])
    if not 3 <= len(distinct) <= _MOST_CODES or (distinct % 1).any():
        return []
    shares = table.classes(column).value_counts(normalize=True).sort_index()
    return [Category(column, list(shares.index), shares.tolist(), coded=True)]


def _distinct(values: Array) -> Array:
    """All of them; or, if there are more than could be codes, enough to show that."""
    some = pd.unique(values[:: len(values) // 100 + 1])
    return some if len(some) > _MOST_CODES else pd.unique(values)


def _mostly_numbers(numbers: Array, words: pd.Series) -> bool:
    """Whether the words are slips or notes, and not levels such as the 3+ in 1, 2, 3+."""
    many = len(np.unique(numbers)) > 20
    if len(words) >= len(numbers):
        return many and words.astype(str).nunique() <= 5
    return many or len(words) == 1 or len(words) < 0.01 * len(numbers)


def _fit_category(table: Table, column: str, insist: bool) -> Category | str:
    counts = table.words(column).value_counts().sort_index()
    filled = counts.drop("", errors="ignore")
    if len(counts) < 2:
        return "constant"
    if not insist and len(filled) > max(20, 0.9 * filled.sum()):
        return "an identifier or free text"
    # Inputs are dense, so a long table affords fewer levels.
    most = min(MOST_LEVELS, max(32, 2**27 // len(table)))
    if len(counts) > most:
        log.warning(
            f"{table.location(column)}: only the {most:,} commonest of its "
            f"{len(counts):,} levels are told apart. The others get the average level."
        )
    counts = counts.nlargest(most).sort_index()
    _warn_of_lookalikes(table, column, list(counts.index))
    return Category(column, list(counts.index), (counts / counts.sum()).tolist())


def _warn_of_lookalikes(table: Table, column: str, levels: list[str]) -> None:
    """They are not merged, because `Aa` and `AA` may be different genotypes."""
    spellings: dict[str, str] = {}
    for level in levels:
        first = spellings.setdefault(name_key(level), level)
        if first != level:
            log.warning(
                f"{table.location(column)}: {first!r} and {level!r} are two levels, though they "
                "differ only in case, spacing or Unicode form. If they are one, spell them alike."
            )
            return


def _normal_scores(values: Array) -> list[list[float]]:
    levels = (np.arange(_KNOTS) + 0.5) / _KNOTS
    scores = pd.Series([NormalDist().inv_cdf(level) for level in levels])
    tied = scores.groupby(np.quantile(values, levels)).mean()
    return [tied.index.tolist(), tied.tolist()] if len(tied) > 1 else []


def _date_format(table: Table, column: str) -> str | None:
    """Among many dates a few cells may be something else, which `_days` then reports."""
    cells = _date_cells(table, column).drop_duplicates()
    cells = cells[cells != ""]
    dates, slips = cells[cells.str.fullmatch(_DATE)], len(cells) // 20
    if dates.empty or len(cells) - len(dates) > slips:
        return None
    likely = [f for f in _DATE_FORMATS if not np.isnan(_parse_dates(dates.iloc[:3], f)).all()]
    readings = {form: _parse_dates(dates, form) for form in likely}
    failures = {form: np.isnan(days).sum() for form, days in readings.items()}
    fitting = [form for form in likely if failures[form] <= min(slips, *failures.values())]
    if "ISO8601" in fitting:
        return "ISO8601"
    if any(not np.array_equal(readings[f], readings[fitting[0]], equal_nan=True) for f in fitting):
        raise LDRError(
            f"{table.location(column)}: dates such as {dates.iloc[0]!r} could have the "
            "day or the month first. Write them as YYYY-MM-DD, or list the column in data.ignore."
        )
    return fitting[0] if fitting else None


def _date_cells(table: Table, column: str) -> pd.Series:
    words = table.words(column)
    return words.mask(words.str.lower().isin(NO_NUMBER), "")


def _days(table: Table, column: str, date_format: str) -> Array:
    words = _date_cells(table, column)
    days = _parse_dates(words, date_format)
    days = np.where(np.isnan(days), _parse_dates(words, "ISO8601"), days)
    if (bad := np.isnan(days) & (words != "").to_numpy(bool)).any():
        table.refuse(
            column, bad, f"is not a date of the form {date_format}. Correct it or leave it empty."
        )
    return days


def _parse_dates(words: pd.Series, date_format: str) -> Array:
    dates = pd.to_datetime(words, format=date_format, errors="coerce", utc=True)
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1), np.float64)
