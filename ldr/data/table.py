"""A table as it was given, with errors that say where in it they are."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ldr.data import numbers, values
from ldr.data.names import Names
from ldr.data.values import name_key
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

_NUMBER_OBJECTS = ("floating", "integer", "mixed-integer-float", "decimal")
_SAME_WORDS = {word: word for word in values.TRUTHS} | dict.fromkeys(numbers.MISSING, "")
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _.-]+(?=[^\W_])|(?<=\d)[ _.-]+(?=[^\W\d_])")


def column_key(name: object) -> str:
    """Looser than `name_key`: visit_date, Visit Date and visitDate are one name."""
    return _SEPARATOR.sub("", name_key(name))


def spellings_of(columns: Iterable[str]) -> dict[str, list[str]]:
    """The names of columns, by their `column_key`."""
    found: dict[str, list[str]] = {}
    for column in columns:
        found.setdefault(column_key(column), []).append(column)
    return found


def headless(names: Iterable[str]) -> str:
    """A sentence to end an error with, if these names of columns look like a row of data."""
    given, words = numbers.parse(pd.Series([*names], dtype=values.TEXT), ".")
    if not (2 * words.sum() < len(words) or (given % 1 > 0).any()):
        return ""
    return " These look like data, so the header may be missing. Add a first row of column names."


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
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """By column, the error that using it raises."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """The first release pickled no `unreadable`."""
        vars(self).update({"unreadable": {}} | fields)

    def __len__(self) -> int:
        return len(self.frame)

    def where(self, rows: ArrayLike) -> "Table":
        """The rows that a mask marks."""
        rows = np.asarray(rows)
        return self if rows.all() else replace(self, frame=self.frame.loc[rows])

    def only(self, column: str) -> "Table":
        """That column alone."""
        return replace(self, frame=self.frame[[column]], arrays={})

    @property
    def index(self) -> pd.Index:
        """For answers about its rows."""
        return self.frame.index

    def as_given(self, column: str) -> Any:
        """The cells with their own type, to stand among such answers."""
        return self.frame[column]

    def plain_numbers(self, columns: list[str], truths: bool = False) -> NDArray[np.float64] | None:
        """[columns, rows], if it has the `numbers` of these very columns at hand."""
        return None

    @cached_property
    def columns(self) -> dict[str, pd.Series]:
        """By name. A frame takes longer to hand out a short column than Arrow takes to parse it."""
        return {str(name): cells for name, cells in self.frame.items()}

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

    def find(self, name: str, others: Collection[str] = ()) -> str | None:
        """The column with this name, spelt as the table spells it.

        A column that has exactly one of the `others` as its name stands for no other.
        """
        return name if name in self.frame.columns else self._find_loosely(name, others)

    def _find_loosely(self, name: str, others: Collection[str]) -> str | None:
        found = [x for x in self._spellings.get(column_key(name), []) if x not in others]
        found = [x for x in found if name_key(x) == name_key(name)] or found
        if len(found) > 1:
            raise LDRError(f"{self.source}: {name!r} could be any of {listing(found)}.")
        return found[0] if found else None

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        return spellings_of(self.frame.columns)

    def require(self, name: str, remedy: str, others: Collection[str] = ()) -> str:
        """As `find`, but a missing column is an error that ends in the `remedy`."""
        if (found := self.find(name, others)) is not None:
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
            f"Its columns are {listing(columns, 20)}.{headless(columns)} {remedy}"
        )

    def location(self, column: str) -> str:
        """The start of a message about a column."""
        return f"{self.source}, column {column!r}"

    def refuse(self, column: str, bad: ArrayLike, problem: str) -> NoReturn:
        """Raise an error about the first of the rows marked `bad`."""
        raise LDRError(self.about(column, bad, problem))

    def about(self, column: str, bad: ArrayLike, problem: str) -> str:
        """A message that names the first of the rows marked `bad`, and shows its cell."""
        cells = self.columns[column][np.asarray(bad)]
        others = f" (and {len(cells) - 1:,} more)" if len(cells) > 1 else ""
        # Stacked label columns are indexed by the column that each cell came from, too.
        name, row = cells.index[0] if cells.index.nlevels == 2 else (column, cells.index[0])
        cell = listing(cells.iloc[:1])
        if row == 1 and len(cells) <= 2 < len(self) and cells.index.get_level_values(-1).max() <= 2:
            problem += " If the first rows belong to the header, data.skip_rows leaves them out."
        return f"{self.location(name)}, row {row}{others}: {cell} {problem}"

    def _cells(self, column: str) -> pd.Series:
        if column in self.unreadable:
            raise LDRError(self.unreadable[column])
        return self.columns[column]

    def text(self, column: str) -> pd.Series:
        """Cells as trimmed text, the same from a CSV file as from a typed column."""
        return values.spelt(self._cells(column))

    def factorised_text(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """`text` as each row's place among the distinct cells, and those."""
        return values.factorised(self.text(column))

    def words(self, column: str) -> pd.Series:
        """Text, with one spelling for a missing value (empty) and for true and false."""
        return self._expanded(*self.factorised_words(column))

    def factorised_words(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """`words` as each row's place among the distinct cells, and the spelling of those."""
        codes, texts = self.factorised_text(column)
        return codes, [_SAME_WORDS.get(text.lower(), text) for text in texts]

    def _expanded(self, codes: NDArray[np.intp], names: list[str]) -> pd.Series:
        return pd.Series(pd.array(names, values.TEXT).take(codes), self.frame.index)

    def order(self, column: str) -> list[str] | None:
        """The levels from lowest to highest, if the column's type has an order."""
        kind = self.columns[column].dtype
        if isinstance(kind, pd.CategoricalDtype) and kind.ordered:
            return list(values.spelt(pd.Series(kind.categories)))
        return None

    def numbers(
        self, column: str, truths: bool = False
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The values, NaN where there is none; and which cells held something else.

        A duration is its days. With `truths`, true and false are one and zero.
        """
        cells, clean = self._cells(column), np.zeros(len(self), bool)
        if cells.dtype.kind in "fiu":
            return cells.to_numpy(np.float64, na_value=np.nan), clean
        if cells.dtype.kind == "m":
            return values.in_days(pd.TimedeltaIndex(cells)), clean
        if not isinstance(cells.dtype, pd.StringDtype):
            if pd.api.types.infer_dtype(cells.astype(object)) in _NUMBER_OBJECTS:
                return cells.astype(object).to_numpy(np.float64, na_value=np.nan), clean
            cells = self.text(column)
        if self.decimal == "." and column not in self._plain:
            self._plain[column] = numbers.plain(cells)
        if (plain := self._plain.get(column)) is not None:
            return plain, clean  # the usual case, at a hundredth of the cost
        text = values.spelt(cells)
        return numbers.parse(
            text.str.lower().replace(values.TRUTHS) if truths else text, self.decimal
        )

    @cached_property
    def _plain(self) -> dict[str, NDArray[np.float64] | None]:
        """A column is parsed once, although it is fitted and then encoded."""
        return {}

    def classes(self, column: str) -> pd.Series:
        """One spelling for each value, so that 1.0 is 1 and Yes is yes."""
        return self._expanded(*self.factorised(column))

    def distinct(self, column: str) -> list[str]:
        """The column's `classes`, once each and in order."""
        return sorted({*self.factorised(column)[1]})

    def spelling(self, value: str) -> str:
        """A value that the user typed, as `classes` would spell it."""
        return _class_of(value)

    def factorised(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        """`classes` as each row's place among the distinct cells, and the spelling of those."""
        cells = self.columns[column]
        cells = cells if cells.dtype.kind in "fium" else self.text(column)
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        once = Table(pd.DataFrame({column: distinct}), self.source, self.decimal)
        found = pd.Series(once.numbers(column)[0])
        names = values.spelt(found).where(found.notna(), once.words(column).str.lower())
        return codes, names.tolist()

    def places(self, column: str, known: Iterable[str]) -> NDArray[np.int64]:
        """Each cell's place among the `known` `classes`, or -1."""
        codes, names = self.factorised(column)
        return Names.of(known, values.level_key).places(names)[codes]

    def finite_numbers(
        self, column: str, problem: str, truths: bool = False
    ) -> NDArray[np.float64]:
        """Numbers or NaN. Anything else is refused, a word with `problem` as the reason."""
        found, unparseable = self.numbers(column, truths)
        if unparseable.any():
            self.refuse(column, unparseable, problem)
        if (huge := np.abs(found) > 1e150).any():
            self.refuse(column, huge, "is infinite or too large. Correct it or leave it empty.")
        return found


@lru_cache(maxsize=1024, typed=True)
def _class_of(value: str) -> str:
    return Table(pd.DataFrame({"": [value]}), "").factorised("")[1][0]
