"""A few rows, as Python's own values.

pandas takes longer over one row than the model takes to answer it. So usual cells are read here
without it, with the results of `Table`, which still reads any others.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data import values
from ldr.data.io.header import named_columns
from ldr.data.io.records import record_cells, source_of
from ldr.data.table import Table, spellings_of

_NUMBERS, _TEXTS = {float, int, NoneType}, {str, int, bool}
_SCALARS = {float, int, str, bool, NoneType}
_REMEMBERED_HEADERS, _REMEMBERED_CELLS = 64, 1024

Cells = dict[str, list[Any]]


class ShortTable(Table):
    """Its `frame` is made only if something asks for it."""

    _cells_by_name: Cells
    _make_frame: Callable[[], pd.DataFrame]
    _given: pd.DataFrame | None
    """The data frame that it was read from, if any."""

    @classmethod
    def of(cls, given: Any, task: str, decimal: str, read: Callable[[], Table]) -> Table:
        """What `read` makes of the `given` rows, which it is left to unless they are few."""
        if isinstance(given, pd.DataFrame):
            if not 0 < len(given) <= values.FEW or task in given.index.names:
                return read()
            names, source = given.columns.to_numpy(object).tolist(), "the data frame"
            cells = dict(zip(names, given.to_numpy(object).T.tolist(), strict=True))
        elif records := _few_records(given):
            cells, source = record_cells(records), source_of(records)
            names, given = [*cells], None
        else:
            return read()
        if not (names and _are_plain(*names)):
            return read()
        return cls._holding(cells, source, decimal, lambda: read().frame, given)

    @classmethod
    def _holding(
        cls,
        cells: Cells,
        source: str,
        decimal: str,
        make_frame: Callable[[], pd.DataFrame],
        given: pd.DataFrame | None,
    ) -> "ShortTable":
        table = object.__new__(cls)
        vars(table).update(source=source, decimal=decimal, arrays={}, unreadable={})
        vars(table).update(_cells_by_name=cells, _make_frame=make_frame, _given=given)
        return table

    def __new__(cls, **fields: Any) -> Any:
        """So that `dataclasses.replace` gives an ordinary table."""
        return Table(**fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.frame, self.source, self.decimal)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """As `Table` has it."""
        return self._make_frame()

    def __len__(self) -> int:
        return len(next(iter(self._cells_by_name.values())))

    @property
    def names(self) -> list[str]:
        return [*self._cells_by_name]

    def find(self, name: str, others: Collection[str] = ()) -> str | None:
        return name if name in self._cells_by_name else self._find_loosely(name, others)

    @property
    def _spellings(self) -> dict[str, list[str]]:
        return _spellings_of(*self._cells_by_name)

    def only(self, column: str) -> Table:
        cells, general = {column: self._cells_by_name[column]}, super().only
        return self._holding(cells, self.source, self.decimal, lambda: general(column).frame, None)

    @cached_property
    def index(self) -> pd.Index:
        """That which the caller's answers will have."""
        return pd.RangeIndex(len(self)) if self._given is None else self._given.index

    def as_given(self, column: str) -> Any:
        if self._given is not None:
            given = self._given[column]  # whose objects pandas would otherwise take for text
            return given.copy() if given.dtype is np.dtype(object) else given.array.copy()
        cells = self._cells_by_name[column]
        usual = set(map(type, cells)) in ({str}, {int})
        return cells if usual else super().as_given(column).set_axis(self.index)

    def plain_numbers(self, columns: list[str], truths: bool = False) -> NDArray[np.float64] | None:
        cells = [cell for name in columns for cell in self._cells_by_name.get(name, [""])]
        if not set(map(type, cells)) <= (_NUMBERS | {bool} if truths else _NUMBERS):
            return None
        return np.array(cells, np.float64).reshape(len(columns), len(self))

    def numbers(
        self, column: str, truths: bool = False
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        if (plain := self.plain_numbers([column], truths)) is not None:
            return plain[0], np.zeros(len(self), bool)
        return self._remembered("numbers", column, truths)

    def factorised(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        if (plain := self.plain_numbers([column])) is None or np.isnan(plain).any():
            return self._remembered("factorised", column)
        return values.factorised(map(values.spell, plain[0].tolist()))

    def text(self, column: str) -> pd.Series:
        if (texts := self._texts(column)) is None:
            return super().text(column)
        return pd.Series(pd.array(texts, values.TEXT), pd.RangeIndex(1, len(self) + 1), copy=False)

    def factorised_text(self, column: str) -> tuple[NDArray[np.intp], list[str]]:
        return values.factorised(self._texts(column) or self.text(column))

    def _remembered(self, method: str, column: str, *options: bool) -> Any:
        """Words are slow to tell from numbers, and request after request has the same ones."""
        cells = tuple(self._cells_by_name[column])
        if set(map(type, cells)) not in ({str}, {bool}):
            return getattr(super(), method)(column, *options)
        return tuple(part.copy() for part in _read(method, cells, self.decimal, *options))

    def _texts(self, column: str) -> list[str] | None:
        cells = self._cells_by_name[column]
        return [str(cell).strip() for cell in cells] if set(map(type, cells)) <= _TEXTS else None


def _few_records(given: Any) -> list[Mapping[str, Any]]:
    """None at all, unless they are few and hold only single values of the usual types."""
    few = isinstance(given, list | tuple) and len(given) <= values.FEW
    records = list(given) if few else [given]
    usual = all(type(x) is dict and set(map(type, x.values())) <= _SCALARS for x in records)
    return records if usual else []


@lru_cache(maxsize=_REMEMBERED_CELLS)
def _read(method: str, cells: tuple[Any, ...], decimal: str, *options: bool) -> Any:
    return getattr(Table(pd.DataFrame({"": cells}), "", decimal), method)("", *options)


@lru_cache(maxsize=_REMEMBERED_HEADERS)
def _are_plain(*names: Any) -> bool:
    """Whether the reader leaves these names of columns as they are."""
    if len({name.strip() for name in names if isinstance(name, str)}) < len(names):
        return False
    return tuple(named_columns(pd.DataFrame(columns=[*names]), "").columns) == names


@lru_cache(maxsize=_REMEMBERED_HEADERS)
def _spellings_of(*names: str) -> dict[str, list[str]]:
    return spellings_of(names)
