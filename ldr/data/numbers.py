"""Numbers as people and spreadsheets write them."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
# These may be real categories, so they are missing only among numbers and dates.
NO_NUMBER = ("none", "nil", "missing", "-", "--", "\u2013", "\u2014", ".")

_ABSENT = pa.array({*MISSING, *NO_NUMBER, "NA", "N/A", "NULL", "None"}, pa.large_string())
_NULL = pa.scalar(None, pa.large_string())
_SAMPLE_ROWS = 2000


def plain(text: pd.Series) -> NDArray[np.float64] | None:
    """The values, if every cell is a number or a gap as a program would write it."""
    cells = pa.array(text.array)
    with suppress(pa.ArrowInvalid):  # most columns have no gaps
        return np.asarray(cells.cast(pa.float64()))
    with suppress(pa.ArrowInvalid):
        return np.asarray(pc.if_else(pc.is_in(cells, _ABSENT), _NULL, cells).cast(pa.float64()))
    return None


def parse(text: pd.Series, usual_decimal: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The values of trimmed cells, NaN where there is none; and which held something else."""
    text = text.str.lower()
    missing = text.isin(MISSING + NO_NUMBER)
    text = _rewritten(text, decimal_mark(text) or usual_decimal)
    valid = text.str.fullmatch(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
    values = plain(text.where(valid))
    assert values is not None
    return values, ~(valid | missing).to_numpy(bool)


def decimal_mark(text: pd.Series) -> str | None:
    """The mark shown by the cells that can be read only one way, if there are any."""
    cells = text.iloc[:: len(text) // _SAMPLE_ROWS + 1].dropna().str.strip(" +-()$€£¥%\u00a0\u2212")

    def votes(mark: str, other: str) -> int:
        decimals = rf"[\d{other}' ]*[{mark}]\d+([eE][+-]?\d+)?"
        millions = rf"[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}"
        doubtful = cells.str.fullmatch(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}")
        return int((cells.str.fullmatch(f"({decimals}|{millions})") & ~doubtful).sum())

    point, comma = votes(".", ","), votes(",", ".")
    return "," if comma > point else "." if point else None


def _rewritten(text: pd.Series, decimal: str) -> pd.Series:
    """Rewrite 1.234,5 or (1,234.5) or $12 or 12% as Python would spell the number."""
    marks = f"[{',' if decimal == '.' else '.'}' \u2019]"
    if not pc.all(pc.string_is_ascii(pa.array(text.array))).as_py():  # this runs in Python
        text = text.str.normalize("NFKC").str.replace("\u2212", "-")
    text = text.str.replace("^\\((.+)\\)$", "-\\1", regex=True)
    text = text.str.replace("^(.+)-$", "-\\1", regex=True)
    text = text.str.replace("^([+-]?)[$€£¥] ?| ?[$€£¥%]$", "\\1", regex=True)
    grouped = text.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+({re.escape(decimal)}\d*)?")
    text = text.mask(grouped, text.str.replace(marks, "", regex=True))
    return text.str.replace(decimal, ".")
