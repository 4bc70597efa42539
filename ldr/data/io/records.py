"""Records as a table. A record is a mapping from each column's name to one value."""

import itertools
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ldr.data.io.arrays import as_array
from ldr.data.io.header import named_columns
from ldr.data.table import Table, spellings_of
from ldr.errors import LDRError, listing

Record = Mapping[str, Any]

_USUAL = {float, int, str, bool, NoneType}
_SOURCE = "the list of records"


def as_records(given: Any, task: str, input_axes: int) -> Sequence[Record] | None:
    """The records that it is or holds, if any. A dict of arrays is not a record.

    A mapping is one record if its `task` is one value; or if all its values are, apart from one
    row of the array that a model takes, which has so many `input_axes`.
    """
    if isinstance(given, Mapping):
        return [given] if _is_record(given, task, input_axes) else None
    if not isinstance(given, list | tuple):
        return None
    if not given:
        raise LDRError("The list is empty. Give at least one record.")
    odd = [number for number, item in enumerate(given, 1) if not isinstance(item, Mapping)]
    if 0 < len(odd) < len(given):
        raise LDRError(
            f"Item {odd[0]} of {_SOURCE} is of the type {type(given[odd[0] - 1]).__name__}. "
            "Each must be a mapping from the names of columns to values."
        )
    return None if odd else given


def from_records(records: Sequence[Record], decimal: str, input_axes: int) -> Table:
    """A row for each. A value that is None, or that only other records have, is missing."""
    source = source_of(records)
    columns, arrays, unreadable = {}, {}, {}
    for name, values in record_cells(records).items():
        kinds = set(map(type, values))
        if kinds <= _USUAL or not any(map(_axes, values)):
            columns[name] = _column(values, kinds)
        elif (array := _stacked(values)) is not None:
            arrays[str(name)] = array
        else:  # which does no harm if the model has no use for it
            columns[name] = np.full(len(records), None)
            unreadable[str(name).strip()] = (
                f"{source}: {name!r} must be one value, or in every record numbers of one shape."
            )
    if input_axes and unreadable and not arrays:
        raise LDRError(next(iter(unreadable.values())))
    frame = pd.DataFrame(columns, pd.RangeIndex(1, len(records) + 1), copy=False)
    return Table(named_columns(frame, source), source, decimal, arrays, unreadable=unreadable)


def source_of(records: Sequence[Record]) -> str:
    """What a message calls them."""
    return _SOURCE if len(records) > 1 else "the record"


def record_cells(records: Sequence[Record]) -> dict[str, list[Any]]:
    """`cells_by_name`, unless a value would be missed because its key is spelt in another way."""
    cells = cells_by_name(records)
    if any(len(record) < len(cells) for record in records):
        for names in spellings_of(cells).values():
            if len(names) > 1 and not any(record.keys() >= {*names} for record in records):
                raise LDRError(
                    f"The keys {listing(names)} are in different records, and look like one "
                    "column. Spell them alike or, if they are not, give each in every record."
                )
    return cells


def cells_by_name(records: Sequence[Record]) -> dict[str, list[Any]]:
    """For each name that any record has, its value in every record or None."""
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: [record.get(name) for record in records] for name in names}


def _is_record(given: Record, task: str, input_axes: int) -> bool:
    if task in given and not _axes(given[task]):
        return True
    axes = [*filter(None, map(_axes, given.values()))]
    return bool(given) and axes in ([], [input_axes])


def _axes(value: Any) -> int:
    """Of an array or a nested list. A single value has none."""
    if type(value) in _USUAL:
        return 0
    if isinstance(value, list | tuple):
        return 1 + (_axes(value[0]) if value else 0)
    if hasattr(value, "ndim"):
        return int(value.ndim)
    return int(hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping))


def _stacked(values: list[Any]) -> np.ndarray | None:
    """If they are arrays of numbers, all of one shape."""
    try:
        rows = np.stack([as_array(value, "") for value in values])
        rows = rows.astype(float) if rows.dtype == object else rows  # None is a missing number
    except (TypeError, ValueError):
        return None
    return rows if rows.dtype.kind in "biuf" and rows.size else None


def _column(values: list[Any], kinds: set[type]) -> Any:
    """Of the type that pandas would infer, except that no integer is rounded to a float."""
    if kinds <= {float, NoneType}:
        return np.array(values, float)
    if any(issubclass(kind, np.ndarray | Tensor) for kind in kinds):
        values = [as_array(x, "")[()] if isinstance(x, np.ndarray | Tensor) else x for x in values]
        kinds = set(map(type, values))
    if len(kinds) > 1 and any(issubclass(kind, int | np.integer) for kind in kinds):
        return np.fromiter(values, object)
    return values
