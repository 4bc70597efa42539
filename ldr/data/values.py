"""One spelling for each value, and which known name a spelling stands for.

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
from numpy.typing import NDArray

TEXT = pd.StringDtype("pyarrow")
TRUTHS = {"false": "0", "true": "1"}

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


def id_keys(ids: pd.Index) -> pd.Index:
    """The same for every way in which one value is printed, such as 101 and 101.0."""
    printed = np.asarray(ids.str.fullmatch("(?:" + "|".join(_PRINTED) + ")"), bool)
    keys = pd.Series(ids)
    keys[printed] = [_unprinted(text) for text in ids[printed]]
    return pd.Index(keys)


def level_keys(levels: pd.Index) -> pd.Index:
    """Looser than `id_keys`: case, a last full stop and how a number is written do not count."""
    words = (word.removesuffix(".") or word for word in map(name_key, id_keys(levels)))
    return pd.Index([_plain(Decimal(x)) if _NUMBER.fullmatch(x) else x for x in words], dtype=TEXT)


def places(
    known: Iterable[str] | pd.Index,
    given: Iterable[str] | pd.Index | pd.Series,
    keys: Callable[[pd.Index], pd.Index] = id_keys,
) -> NDArray[np.int64]:
    """The place of each name among the `known`, or -1.

    A name that is not there finds the one that has the same key, if only one has.
    """
    known = _as_index(known)
    codes, names = pd.factorize(_as_index(given))
    found = known.get_indexer(names).astype(np.int64)
    if len(known) and (lost := found < 0).any():
        theirs = keys(known)
        alone = ~theirs.duplicated(keep=False)
        found[lost] = np.r_[np.flatnonzero(alone), -1][theirs[alone].get_indexer(keys(names[lost]))]
    return found[codes]


def respelt(known: Iterable[str] | pd.Index, ids: pd.Index) -> pd.Index:
    """The ids, with those that are `known` under another spelling in that one."""
    if not len(known := _as_index(known)):
        return ids
    codes, names = pd.factorize(_as_index(ids))
    found = places(known, names)
    if not (found >= 0).any() or (spellings := names.where(found < 0, known[found])).equals(names):
        return ids
    return spellings[codes]


def lookalikes(names: pd.Index, keys: Callable[[pd.Index], pd.Index]) -> list[str]:
    """The first few names that share a key, if any do."""
    theirs = keys(names)
    twice = theirs[theirs.duplicated()]
    return list(names[theirs == twice[0]]) if len(twice) else []


def _plain(number: Decimal) -> str:
    """With no exponent, and no zeros that it does not need."""
    return str(int(number)) if number == int(number) else format(number, "f").rstrip("0")


def _as_index(names: Any) -> pd.Index:
    return pd.Index(names if isinstance(names, pd.Index | pd.Series) else [*names], dtype=TEXT)


def _unprinted(text: str) -> str:
    for form, read in _PRINTED.items():
        if re.fullmatch(form, text):
            with suppress(ValueError, OverflowError):
                return spell(read(text))
    return text
