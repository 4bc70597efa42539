"""One spelling for each value, and keys that the spellings of one value share.

Both depend on the value alone: never on the type of its column, or on the cells beside it.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

TEXT = pd.StringDtype("pyarrow")
TRUTHS = {"false": "0", "true": "1"}
FEW = 64
"""Up to so many cells, plain Python is done before pandas has begun."""

# How programs print typed values. 007 and 1.10 are not among these, so each is only itself.
_WHOLE = r"-?(?:0|[1-9]\d*)\.0+"
_SCIENTIFIC = r"-?\d(?:\.\d+)?e[+-]\d{1,3}"
_CLOCK = r"\d?\d:\d\d:\d\d(?:\.\d+)?"
_MOMENT = rf"\d{{4}}-\d\d-\d\d[T ](?:{_CLOCK}|\d\d:\d\d)(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?"
DURATION = rf"-?\d+ days?(?:,? \+?{_CLOCK})?|{_CLOCK}"
_PRINTED: dict[str, Callable[[str], Any]] = {
    "(?i:true|false)": lambda text: TRUTHS[text.lower()],
    _WHOLE: lambda text: _plain(Decimal(text)),
    _SCIENTIFIC: float,
    _MOMENT: pd.Timestamp,
    DURATION: pd.Timedelta,
}
_ANY_PRINTED = re.compile("|".join(_PRINTED), re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)


def spell(value: Any) -> str:
    """Text and a Decimal stay as typed. A whole float has no point, and a moment is in UTC."""
    match value:
        case float() | np.floating() if math.isfinite(value):
            return str(int(value)) if value == int(value) else _plain(Decimal(str(value)))
        case datetime.datetime() | np.datetime64():
            moment = pd.Timestamp(value)
            moment = moment.tz_convert(None) if moment.tz else moment
            return str(moment).removesuffix(" 00:00:00")
        case datetime.timedelta() | np.timedelta64():
            with suppress(OverflowError, ValueError):
                return str(pd.Timedelta(value))
        case bytes():
            return value.decode("utf-8", "replace").strip()
    return str(value).strip()


def spelt(cells: pd.Series) -> pd.Series:
    """`spell` for a column, where an empty cell is empty text."""
    if cells.dtype.kind in "iu":  # Arrow spells these alike, and makes no Python strings
        cells = cells.convert_dtypes(dtype_backend="pyarrow").astype(pd.ArrowDtype(pa.string()))
    if pd.api.types.is_string_dtype(cells) and not isinstance(cells.dtype, pd.CategoricalDtype):
        return cells.astype(TEXT).fillna("").str.strip()
    if cells.dtype == object:  # which may not be hashable
        return cells.map(spell).mask(cells.isna(), "").astype(TEXT)
    codes, distinct = pd.factorize(cells)
    # A float32 is spelt in its own few digits, as in a file, which iterating an index would lose.
    given = np.asarray(distinct)
    names = map(spell, given if given.dtype.kind == "f" else distinct)
    return pd.Series(pd.array([*names, ""], TEXT).take(codes), cells.index)


def blank(text: pd.Series) -> NDArray[np.bool_]:
    """Marks the cells that `spelt` has left empty."""
    return np.asarray(pc.binary_length(pa.array(text.array))) == 0


def may_contain(text: pd.Series, part: str) -> bool:
    """False only if no cell does. It searches Arrow's bytes, far faster than `Series.str`."""
    cells = pa.array(text.array)
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    return any(part.encode() in bytes(chunk.buffers()[2] or b"") for chunk in chunks)


def in_days(times: pd.Series | pd.Index) -> NDArray[np.float64]:
    """Durations, or moments since 1970. NumPy divides in their own unit, which cannot overflow."""
    given = np.asarray(times)
    given = given - np.datetime64(0, "D") if given.dtype.kind == "M" else given
    return given / np.timedelta64(1, "D")


def name_key(name: object) -> str:
    """Names match whatever their case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def id_key(name: str) -> str:
    """The same for every way in which one value is printed, such as 101 and 101.0."""
    if _ANY_PRINTED.fullmatch(name):
        read = next(read for form, read in _PRINTED.items() if re.fullmatch(form, name))
        with suppress(ValueError, OverflowError):
            return spell(read(name))
    return unicodedata.normalize("NFC", name)  # an accent may be a character of its own


def level_key(level: str) -> str:
    """Looser than `id_key`: case, a last full stop and how a number is written do not count."""
    word = name_key(id_key(level))
    word = word.removesuffix(".") or word
    return _plain(Decimal(word)) if _NUMBER.fullmatch(word) else word


def factorised(texts: Iterable[str]) -> tuple[NDArray[np.intp], list[str]]:
    """Each one's place among the distinct ones, and those in the order of their first use."""
    if isinstance(texts, pd.Series | pd.Index):
        if len(texts) > FEW:
            codes, distinct = texts.array.factorize(use_na_sentinel=False)
            return codes, np.asarray(distinct, object).tolist()
        texts = texts.tolist()
    places: dict[str, int] = {}
    return np.array([places.setdefault(text, len(places)) for text in texts], np.intp), [*places]


def _plain(number: Decimal) -> str:
    """With no exponent, and no zeros that it does not need."""
    return str(int(number)) if number == int(number) else format(number, "f").rstrip("0")
