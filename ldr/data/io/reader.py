"""The one reader: any source as a `Table`."""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from ldr.data import limits
from ldr.data.io import arrow, delimited, json_lines, workbook
from ldr.data.io.arrays import INPUTS, from_arrays, holds_arrays, read_arrays
from ldr.data.io.header import named_columns, without_subheadings
from ldr.data.io.images import ImageSize, holds_images, read_images
from ldr.data.io.loaders import Samples, is_samples
from ldr.data.io.records import Record, as_records, from_records
from ldr.data.io.text import read_text
from ldr.data.numbers import decimal_mark
from ldr.data.table import Table, column_key
from ldr.data.values import may_contain
from ldr.errors import LDRError, check_choice
from ldr.files import expand


class Frame(Protocol):
    """A data frame of pandas, polars or Arrow."""

    @property
    def columns(self) -> Any:
        """What all of them have."""


Source = (
    str
    | Path
    | Frame
    | Mapping[str, Any]
    | Sequence[Record]
    | np.ndarray
    | Tensor
    | Table
    | Samples
)

_UNREADABLE = (OSError, EOFError, ValueError, struct.error, BadZipFile, pa.ArrowException)


def read_table(
    source: Source,
    task: str = "task",
    decimal: str | None = None,
    usual_decimal: str | None = None,
    image_size: ImageSize = None,
    skip_rows: int | None = None,
) -> Table:
    """Read a frame, records, arrays, a file that holds a table, or a folder of images.

    The name of the `task` column locates the header below any title rows. `usual_decimal`
    settles the decimal mark where neither `decimal` nor the cells do.
    """
    if decimal is not None:
        check_choice("data.decimal", decimal, (".", ","))
    if is_samples(source):
        raise LDRError("For Datasets and DataLoaders, use TaskDataModule.from_datasets.")
    input_axes = len(image_size) if isinstance(image_size, tuple) else 0
    if records := as_records(source, task, input_axes):
        table = from_records(records, decimal or usual_decimal or ".", input_axes)
        return without_subheadings(table, skip_rows or 0)
    table = _read(source, task, decimal, usual_decimal, image_size)
    if decimal not in (None, table.decimal):
        raise LDRError(f"data.decimal is for tables, and {table.source} holds arrays or images.")
    return table if table is source else without_subheadings(table, skip_rows)


def is_table(given: Any) -> bool:
    """Whether it is a path or a data frame."""
    return isinstance(given, str | os.PathLike) or arrow.is_frame(given)


def is_read_whole(path: Path) -> bool:
    """Whether it cannot be read a block at a time, and again. A pipe can be read only once."""
    if not (path.is_file() or path.is_dir()) or holds_arrays(path) or _is_of_images(path):
        return True
    return bool(workbook.locate(path)) or _is_stata(path)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the errors of the libraries that read it into an `LDRError`."""
    try:
        yield
    except (LDRError, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise LDRError(f"There is no file {path}. Check data.path.") from None
    except _UNREADABLE as error:
        raise LDRError(f"Cannot read {path}: {error}") from error


def _read(
    source: Any, task: str, decimal: str | None, usual: str | None, image_size: ImageSize
) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, Mapping | np.ndarray | Tensor):
        return from_arrays(source if isinstance(source, Mapping) else {INPUTS: source}, "the data")
    if not is_table(source):
        given = type(source).__name__
        raise LDRError(f"Give a data frame, records, arrays or a path; got {given}.")
    if not isinstance(source, str | os.PathLike):
        frame = arrow.as_pandas(source)
        if task in frame.index.names and task not in frame:
            frame = frame.reset_index(task)
        name = "the data frame"
        return Table(named_columns(frame, name), name, decimal or usual or ".")
    path = expand(os.fspath(source))
    with reading(path):
        if holds_arrays(path):
            return read_arrays(path)
        if _is_of_images(path):
            return read_images(path, image_size)
        frame, delimiter = _read_frame(path, task)
    limits.check_columns(path, frame.shape[1])
    table = Table(named_columns(frame, str(path)), str(path))
    if workbook.locate(path):
        table = replace(table, unreadable=workbook.uncomputed(table))
    mark = decimal or table_mark(table, [table], task, usual, delimiter)
    return table if mark == table.decimal else replace(table, decimal=mark)


def _read_frame(path: Path, task: str) -> tuple[pd.DataFrame, str | None]:
    """And the delimiter, if the file has one."""
    if found := workbook.locate(path):
        return delimited.parse(workbook.sheet_as_text(*found, task), task, path)[0], None
    if kind := arrow.format_of(path):
        return arrow.read_dataset(path, kind), None
    if _is_stata(path):
        return _read_stata(path), None
    if json_lines.is_named(path):
        return next(json_lines.parse_blocks(iter([read_text(path)]), path)), None
    return delimited.parse(read_text(path), task, path)


def _is_of_images(path: Path) -> bool:
    return not any(path.glob("**/*.parquet")) and holds_images(path)


def _is_stata(path: Path) -> bool:
    return path.suffix.lower() == ".dta"


def _read_stata(path: Path) -> pd.DataFrame:
    """Labelled values become their labels. Stata does not say whether those have an order."""
    limits.check_bytes(path, path.stat().st_size)
    frame = pd.read_stata(path, order_categoricals=False)
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))


def table_mark(
    sample: Table, blocks: Iterable[Table], task: str, usual: str | None, delimiter: str | None
) -> str:
    """The mark for columns that do not show their own: that of the others, or the usual one.

    The `sample` shows the marks. If it leaves a doubt, the table's `blocks` are searched for a
    cell that the doubt affects.
    """
    columns = {
        name: cells
        for name, cells in sample.columns.items()
        if isinstance(cells.dtype, pd.StringDtype) and column_key(name) != column_key(task)
    }
    shown: set[str] = set()
    for cells in columns.values():
        if any(mark not in shown and may_contain(cells, mark) for mark in ".,"):
            shown.update(decimal_mark(cells) or "")
    if len(shown) == 1:
        return shown.pop()
    usual = None if shown else usual
    # Files with semicolons tend to have decimal commas, and files with commas decimal points.
    settled = {
        ",": usual == "," or (usual == "." and delimiter != ";"),
        ".": usual == "." or delimiter != ("," if usual else ";"),
    }
    doubted = [mark for mark in settled if not settled[mark]]
    for block in blocks if doubted and columns else ():
        for mark, name in itertools.product(doubted, columns):
            if not may_contain(cells := block.columns[name], mark):
                continue
            doubtful = cells.str.fullmatch(rf"\W*[1-9]\d{{0,2}}[{mark}]\d{{3}}\W*", na=False)
            if doubtful.any() and not decimal_mark(columns[name]):
                raise LDRError(
                    f"{block.source}: {cells[doubtful].iloc[0]!r} is ambiguous: the mark could "
                    "separate decimals or thousands. Set data.decimal=, or data.decimal=. to name "
                    "the decimal mark."
                )
    return usual or "."
