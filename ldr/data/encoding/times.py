"""Dates, periods, durations and times of day, as numbers of days. pandas does the parsing."""

import itertools
import logging
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from ldr.data import values
from ldr.data.numbers import NO_NUMBER
from ldr.data.table import Table
from ldr.errors import LDRError

log = logging.getLogger(__name__)

Array = NDArray[np.float64]

ISO, DURATION = "ISO8601", "duration"
"""A column's form is one of these, or a format of `strptime`."""

_TYPED, _TIME_OBJECTS = {"M": ISO, "m": DURATION}, ("time", "timedelta", "period")
_DATE = r"\d{4}-\d\d-\d\d[T ]\d.*|\d\d[A-Za-z]{3}\d{4}"
_DATE += r"|\w{1,9}[ ./-]\w{1,9}(,? |[./-])\d{1,4}( \d\d?:[\d:]+( [AP]M)?)?"
_PERIOD = r"\d{4}(-\d\d|Q[1-4]|-\d\d-\d\d/\d{4}-\d\d-\d\d)"
_DURATION = rf"({values.DURATION}|\d?\d:[0-5]\d|P\d+DT[\d.HMS]+)"
_MOST_SLOTS = 20  # so few times or periods in text are levels, as shifts and seasons are
_DAYS = (
    *("%d.%m.", "%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-"),
    *("%d-%b-", "%d%b", "%d %b ", "%d %B ", "%b %d, ", "%B %d, ", "%b %d ", "%B %d "),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_FORMATS = (ISO, *map("".join, itertools.product(_DAYS, ("%Y", "%y"), _TIMES)))
_MONTH, _MONTHS = (
    r"\w{1,9}[ ./-](19|20)\d\d",
    ("%m.%Y", "%m/%Y", "%m-%Y", "%b %Y", "%b-%Y", "%B %Y"),
)
_UNAMBIGUOUS = "Write them as YYYY-MM-DD, or list the column in data.ignore."
_CORRECTED = "Correct it or leave it empty."
YEAR_2, YEAR_2050, YEAR_2900 = np.array(["0002", "2050", "2900"], "M8[D]").astype(float)


def typed_form(table: Table, column: str) -> str | None:
    """The form that the column's type gives it, if any."""
    return _TYPED.get(table.columns[column].dtype.kind)


def form_of_months(table: Table, column: str) -> str | None:
    """The form of text such as 05.2021 or May 2021, which as a feature is a number or a level."""
    cells = _cells(table, column).drop_duplicates()
    if not cells[cells != ""].str.fullmatch(_MONTH).all():
        return None
    return next((x for x in _MONTHS if not np.isnan(_parsed(cells[cells != ""], x)).any()), None)


def form_of(table: Table, column: str, remedy: str = _UNAMBIGUOUS) -> str | None:
    """The form of its text, if any. A few cells may be something else, which `days` reports."""
    cells = _cells(table, column).drop_duplicates()
    cells = cells[cells != ""]
    many = len(cells) > _MOST_SLOTS or infer_dtype(table.columns[column]) in _TIME_OBJECTS
    for form, pattern in ((DURATION, _DURATION), (ISO, _PERIOD)):
        if many and cells.str.fullmatch(pattern).all() and not np.isnan(_parsed(cells, form)).any():
            return form
    slips = len(cells) // 20
    dates = cells[cells.str.fullmatch(_DATE)]
    if dates.empty or len(cells) - len(dates) > slips:
        return None
    likely = [f for f in _FORMATS if not np.isnan(_parsed(dates.iloc[:3], f)).all()]
    readings = {form: _parsed(dates, form) for form in likely}
    failures = {form: np.isnan(days).sum() for form, days in readings.items()}
    fitting = [form for form in likely if failures[form] <= min(slips, *failures.values())]
    if ISO in fitting:
        return ISO
    if any(not np.array_equal(readings[f], readings[fitting[0]], equal_nan=True) for f in fitting):
        raise LDRError(
            f"{table.location(column)}: dates such as {dates.iloc[0]!r} could have the "
            f"day or the month first. {remedy}"
        )
    return fitting[0] if fitting else None


def training_days(table: Table, column: str, form: str) -> Array:
    """As `days`, with a warning for what may not have been meant."""
    found = _days(table, column, form, _CORRECTED)
    if "%y" in form and np.nanmax(found) > YEAR_2050:
        log.warning(
            f"{table.location(column)}: its two-digit years are read as 1969 to 2068. "
            "If some are earlier, write them in full."
        )
    if (marks := _placeholders(found, form)).any():
        log.warning(table.about(column, marks, "stands for no date, and is read as missing."))
    return np.where(marks, np.nan, found)


def days(table: Table, column: str, form: str, remedy: str = _CORRECTED) -> Array:
    """Since 1970, for dates. They may be in another `form`, if the column shows which."""
    found = _days(table, column, form, remedy)
    return np.where(_placeholders(found, form), np.nan, found)


def _placeholders(found: Array, form: str) -> NDArray[np.bool_]:
    """Databases mark an open end by a date such as 9999-12-31."""
    return ((found < YEAR_2) | (found >= YEAR_2900)) & (form != DURATION)


def _days(table: Table, column: str, form: str, remedy: str) -> Array:
    typed, dated = typed_form(table, column), form != DURATION
    if typed == (ISO if dated else DURATION):
        return _parsed(table.columns[column], typed)
    cells = _cells(table, column)
    filled, found = (cells != "").to_numpy(bool), _parsed(cells, form)
    if dated and (lost := np.isnan(found) & filled).any():
        found[lost] = _parsed(cells[lost], ISO)
    if not (lost := np.isnan(found) & filled).any():
        return found
    other = form_of(table.where(lost), column) if dated else None
    if other in (None, ISO, DURATION):
        _refuse(table, column, lost, form, remedy)
    again = _parsed(cells, other)
    if (unread := lost & np.isnan(again)).any():
        _refuse(table, column, unread, form, remedy)
    if (np.abs(again - found) > 0).any():  # such a date would depend on the rows beside it
        _refuse(table, column, lost, form, remedy)
    return np.where(lost, again, found)


def _refuse(table: Table, column: str, bad: NDArray[np.bool_], form: str, remedy: str) -> NoReturn:
    names = {DURATION: "a duration or a time of day", ISO: "a date of the form YYYY-MM-DD"}
    what = names.get(form, f"a date of the form {form}")
    table.refuse(column, bad, f"is not {what}. {remedy}")


def _cells(table: Table, column: str) -> pd.Series:
    words = table.words(column)
    return words.mask(words.str.lower().isin(NO_NUMBER), "")


def _parsed(cells: pd.Series, form: str) -> Array:
    """NaN where a cell has another form. A period counts as its first day."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    given: Any = distinct if cells.dtype.kind in _TYPED else _for_pandas(distinct, form)
    if form == DURATION:
        return values.in_days(pd.to_timedelta(given, errors="coerce"))[codes]
    moments = pd.to_datetime(given, format=form, errors="coerce", utc=True)
    return values.in_days(pd.DatetimeIndex(moments).tz_localize(None))[codes]


def _for_pandas(text: pd.Index, form: str) -> pd.Index:
    if form == DURATION:  # it would take a bare number for nanoseconds
        text = text.where(text.str.fullmatch(_DURATION), "")
        return text.str.replace(r"^(\d?\d:\d\d)$", r"\1:00", regex=True)
    if form == ISO and text.str.contains("[Q/]").any():
        text = text.str.replace(r"/\d{4}-\d\d-\d\d$", "", regex=True)  # the end of a week
        for quarter, month in enumerate(("01", "04", "07", "10"), 1):
            text = text.str.replace(f"Q{quarter}", f"-{month}")
    return text
