"""A table as it was given, with errors that say where in it they are."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ldr.errors import LDRError, listing

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

_SAMPLE_ROWS = 2000
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
# These may be real categories, so they are missing only among numbers and dates.
NO_NUMBER = ("none", "nil", "missing", "-", "--", "\u2013", "\u2014", ".")


def name_key(name: object) -> str:
    """Column names match whatever their case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


@dataclass(frozen=True)
class Table:
    """Columns and arrays, with the ways in which their cells can be read."""

    frame: pd.DataFrame
    """Indexed by row number, from one below the header."""
    source: str
    decimal: str = "."
    """The decimal mark of columns whose cells can be read either way."""
    arrays: Mapping[str, NDArray] = field(default_factory=dict)
    """Inputs with several numbers a row. They stay whole: row number i is `array[i - 1]`."""
    images: bool = False
    """Whether it came from image files, so that its columns only describe them."""

    def __len__(self) -> int:
        return len(self.frame)

    def where(self, rows: ArrayLike) -> "Table":
        """The rows that a mask marks."""
        rows = np.asarray(rows)
        return self if rows.all() else replace(self, frame=self.frame.loc[rows])

    @property
    def names(self) -> list[str]:
        """Of the columns, and then of the arrays."""
        return [*self.frame.columns, *self.arrays]

    def unpacked(self, wanted: Iterable[str]) -> "Table":
        """With the columns y[0], y[1], ... in place of a matrix y, if any of them is wanted."""
        stems = {name.partition("[")[0] for name in wanted}
        chosen = {k: array for k, array in self.arrays.items() if k in stems and array.ndim == 2}
        if not chosen:
            return self
        rows = self.frame.index
        columns = [
            pd.DataFrame(array[rows - 1].astype(float), rows).rename(columns=f"{k}[{{}}]".format)
            for k, array in chosen.items()
        ]
        others = {k: array for k, array in self.arrays.items() if k not in chosen}
        return replace(self, frame=pd.concat([self.frame, *columns], axis=1), arrays=others)

    def matching(self, patterns: Iterable[str], remedy: str) -> list[str]:
        """The columns and arrays with these names. In a name that none has, * is a wildcard."""
        found = []
        for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
            if pattern in self.arrays or self.find(pattern):
                found.append(self.find(pattern) or pattern)
                continue
            glob = name_key(pattern).replace("[", "[[]").replace("?", "[?]")
            matches = [name for name in self.names if fnmatchcase(name_key(name), glob)]
            matches = matches or [name for name in self.names if name.startswith(f"{pattern}[")]
            found += matches or [self.require(pattern, remedy)]
        return list(dict.fromkeys(found))

    def find(self, name: str) -> str | None:
        """The column with this name, spelt as the table spells it."""
        if name in self.frame.columns:
            return name
        found = self._spellings.get(name_key(name), [])
        if len(found) > 1:
            raise LDRError(f"{self.source}: {name!r} could be any of {listing(found)}.")
        return found[0] if found else None

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for column in self.frame.columns:
            found.setdefault(name_key(column), []).append(column)
        return found

    def require(self, name: str, remedy: str) -> str:
        """As `find`, but a missing column is an error that ends in the `remedy`."""
        if (found := self.find(name)) is not None:
            return found
        if name in self.arrays:
            shape = list(self.arrays[name].shape)
            raise LDRError(
                f"{self.source}: {name!r} has the shape {shape}, and is no column. {remedy}"
            )
        columns = self.names
        close = get_close_matches(name, columns, n=1, cutoff=0.8)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise LDRError(
            f"{self.source} has no column {name!r}.{guess}\n"
            f"Its columns are {listing(columns, 20)}. {remedy}"
        )

    def location(self, column: str) -> str:
        """The start of a message about a column."""
        return f"{self.source}, column {column!r}"

    def refuse(self, column: str, bad: ArrayLike, problem: str) -> NoReturn:
        """Raise an error about the first of the rows marked `bad`."""
        raise LDRError(self.about(column, bad, problem))

    def about(self, column: str, bad: ArrayLike, problem: str) -> str:
        """A message that names the first of the rows marked `bad`, and shows its cell."""
        cells = self.frame[column][np.asarray(bad)]
        others = f" (and {len(cells) - 1:,} more)" if len(cells) > 1 else ""
        # Stacked label columns are indexed by the column that each cell came from, too.
        name, row = cells.index[0] if cells.index.nlevels == 2 else (column, cells.index[0])
        cell = listing(cells.iloc[:1])
        return f"{self.location(name)}, row {row}{others}: {cell} {problem}"

    def text(self, column: str) -> pd.Series:
        """Cells as trimmed text, the same from a CSV file as from a typed column."""
        cells = self.frame[column]
        if cells.dtype.kind in "iu":  # pandas would make a Python string of each
            cells = cells.convert_dtypes(dtype_backend="pyarrow").astype(pd.ArrowDtype(pa.string()))
        try:
            text = cells.astype("string[pyarrow]")
        except (TypeError, ValueError) as error:
            raise LDRError(f"{self.source}: column {column!r} is not text or numbers.") from error
        if pd.api.types.is_float_dtype(cells):  # integers become floats beside an empty cell
            text = text.str.removesuffix(".0")
        return text.fillna("").str.strip()

    def words(self, column: str) -> pd.Series:
        """Text, with one spelling for a missing value (empty) and for true and false."""
        text = self.text(column)
        lower = text.str.lower()
        return text.mask(lower.isin(("true", "false")), lower).mask(lower.isin(_MISSING), "")

    def numbers(self, column: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The values, NaN where there is none; and which cells held something else."""
        cells = self.frame[column]
        if cells.dtype.kind in "fiu":
            return cells.to_numpy(np.float64, na_value=np.nan), np.zeros(len(cells), bool)
        if self.decimal == "." and isinstance(cells.dtype, pd.StringDtype):
            plain = _as_floats(cells.mask(cells == ""))
            if plain is not None:  # the usual case, at a tenth of the cost
                return plain, np.zeros(len(cells), bool)
        text = self.text(column).str.lower()
        missing = text.isin(_MISSING + NO_NUMBER)
        decimal = decimal_mark(text) or self.decimal
        if decimal == "." and (plain := _as_floats(text.mask(missing))) is not None:
            return plain, np.zeros(len(cells), bool)
        text = _plain_numbers(text, decimal)
        valid = text.str.fullmatch(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
        values = _as_floats(text.where(valid))
        assert values is not None
        return values, ~(valid | missing).to_numpy(bool)

    def classes(self, column: str) -> pd.Series:
        """One spelling for each value, so that 1.0 is 1 and Yes is yes."""
        codes, names = self.factorised(column)
        return names.take(codes).set_axis(self.frame.index)

    def distinct(self, column: str) -> list[str]:
        """The column's `classes`, once each and in order."""
        return sorted(self.factorised(column)[1].unique())

    def spelling(self, value: str) -> str:
        """A value that the user typed, as `classes` would spell it."""
        return Table(pd.DataFrame({"": [value]}), self.source).classes("").iloc[0]

    def factorised(self, column: str) -> tuple[NDArray[np.intp], pd.Series]:
        """`classes` as each row's place among the distinct cells, and the spelling of those."""
        cells = self.frame[column]
        cells = cells if cells.dtype.kind in "fiu" else self.text(column)
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        few = Table(pd.DataFrame({column: distinct}), self.source, self.decimal)
        values, _ = few.numbers(column)
        numbers = Table(pd.DataFrame({column: values + 0.0}), "").text(column)
        return codes, numbers.where(~np.isnan(values), few.words(column).str.lower())

    def finite_numbers(self, column: str, problem: str) -> NDArray[np.float64]:
        """Numbers or NaN. Anything else is refused, a word with `problem` as the reason."""
        values, unparseable = self.numbers(column)
        if unparseable.any():
            self.refuse(column, unparseable, problem)
        if (huge := np.abs(values) > 1e150).any():
            self.refuse(column, huge, "is infinite or too large. Correct it or leave it empty.")
        return values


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


def _as_floats(text: pd.Series) -> NDArray[np.float64] | None:
    try:
        return np.asarray(text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan))
    except ValueError:
        return None


def _plain_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Rewrite 1.234,5 or (1,234.5) or $12 or 12% as Python would spell the number."""
    marks = f"[{',' if decimal == '.' else '.'}' \u2019]"
    text = text.str.normalize("NFKC").str.replace("\u2212", "-")
    text = text.str.replace("^\\((.+)\\)$", "-\\1", regex=True)
    text = text.str.replace("^(.+)-$", "-\\1", regex=True)
    text = text.str.replace("^([+-]?)[$€£¥] ?| ?[$€£¥%]$", "\\1", regex=True)
    grouped = text.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+({re.escape(decimal)}\d*)?")
    text = text.mask(grouped, text.str.replace(marks, "", regex=True))
    return text.str.replace(decimal, ".")
