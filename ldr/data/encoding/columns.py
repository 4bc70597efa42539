"""Which encoding a column gets, if any. Each is fitted on training rows alone."""

import logging
import re

import numpy as np
import pandas as pd

from ldr.data import values
from ldr.data.encoding import times
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.numeric import Array, Numeric
from ldr.data.names import lookalikes
from ldr.data.table import Table

log = logging.getLogger(__name__)

Encoding = Numeric | Category | Rank

FREE_TEXT = "an identifier or free text"
MOST_LEVELS = 1024
_MOST_CODES = 7
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|index|row|rownames?)|level_0)|.*[a-z]I[Dd]")
_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "key", "no", "nr"}
_GROUP_WORDS = {"school", "site", "clinic", "hospital", "ward", "store", "region", "county"}
_NO_IDS = ("aid", "acid", "lipid", "valid", "fluid", "covid", "solid", "bid", "grid", "oid", "kid")


def fit_column(table: Table, column: str, categorical: bool) -> list[Encoding] | str:
    """The column's encodings, or the reason for leaving it out."""
    if categorical or isinstance(table.columns[column].dtype, pd.CategoricalDtype):
        return _fit_category(table, column, insist=categorical)
    form = times.typed_form(table, column)
    if form is None:
        numbers, unparseable = table.numbers(column)
        if not unparseable.any() or _mostly_numbers(numbers, table.columns[column][unparseable]):
            return _fit_numbers(table, column)
        form = times.form_of(table, column)
    if form is None:
        return _fit_category(table, column, insist=False)
    days = times.training_days(table, column, form)
    return _uninformative(days) or [Numeric.fit(column, days, form)]


def _fit_numbers(table: Table, column: str) -> list[Encoding] | str:
    """A few distinct integers may be a count or a category's codes. The model gets both."""
    numbers = table.finite_numbers(
        column,
        "is not a number, unlike the rest of the column. Correct it, leave it empty, "
        "or list the column in data.categorical.",
    )
    if reason := _uninformative(numbers):
        return reason
    present = numbers[~np.isnan(numbers)]
    levels = len(pd.unique(present)) if (present == present.round()).all() else 0
    if levels == len(numbers) and _ID_NAME.fullmatch(column):
        return "an identifier"
    if _MOST_CODES < levels <= len(present) / 2 and _names_codes(column):
        log.warning(
            f"{table.location(column)} is read as a quantity, but its {levels:,} recurring whole "
            "numbers look like codes. If they are, list it in data.categorical or data.ignore; "
            "or in data.groups, if they are ids."
        )
    if not 3 <= levels <= _MOST_CODES:
        return [Numeric.fit(column, numbers)]
    shares = table.classes(column).value_counts(normalize=True).sort_index()
    codes = Category(column, list(shares.index), shares.tolist(), coded=True)
    return [Numeric.fit(column, numbers), codes]


def _names_codes(column: str) -> bool:
    """As schoolid, zip_code, SchoolNo and hospital_number do, and paid and visit_number do not."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", column)] or [""]
    if words[-1] in _CODE_WORDS or " ".join(words).removesuffix(" number") in _GROUP_WORDS:
        return True
    return words[-1].endswith("id") and not words[-1].endswith(_NO_IDS)


def _uninformative(numbers: Array) -> str | None:
    if np.isnan(numbers).all():
        return "empty"
    return "constant" if (numbers == numbers[0]).all() else None


def _mostly_numbers(numbers: Array, words: pd.Series) -> bool:
    """Whether the words are slips or notes, and not levels such as the 3+ in 1, 2, 3+."""
    numbers = numbers[~np.isnan(numbers)]
    many = len(np.unique(numbers)) > 20
    if len(words) >= len(numbers):
        return many and values.spelt(words).nunique() <= 5
    return many or len(words) == 1 or len(words) < 0.01 * len(numbers)


def _fit_category(table: Table, column: str, insist: bool) -> list[Encoding] | str:
    counts, order = table.words(column).value_counts().sort_index(), table.order(column) or []
    filled = counts.drop("", errors="ignore")
    if len(counts) < 2:
        return "constant"
    ranks: list[Encoding] = [Rank.fit(table, column, order)] if len(order) > 2 else []
    if not insist and len(filled) > max(20, 0.9 * filled.sum()):
        return ranks or FREE_TEXT
    # Inputs are dense, so a long table affords fewer levels.
    most = min(MOST_LEVELS, max(32, 2**27 // len(table)))
    if len(counts) > most:
        log.warning(
            f"{table.location(column)}: only the {most:,} commonest of its "
            f"{len(counts):,} levels are told apart. The others get the average level. "
            "In data.groups, each would get an effect of its own."
        )
    counts = counts.nlargest(most).sort_index()
    # They are not merged, because `Aa` and `AA` may be different genotypes.
    if alike := lookalikes(counts.index, values.level_key):
        log.warning(
            f"{table.location(column)}: {alike[0]!r} and {alike[1]!r} are two levels, though they "
            "differ only in how they are written. If they are one, spell them alike."
        )
    return [*ranks, Category(column, list(counts.index), (counts / counts.sum()).tolist())]
