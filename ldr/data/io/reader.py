"""The one reader: any source as a `Table`."""

import itertools
import logging
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from ldr.data.io import delimited, workbook
from ldr.data.io.arrays import INPUTS, from_arrays, holds_arrays, read_arrays
from ldr.data.io.images import ImageSize, holds_images, read_images
from ldr.data.io.parquet import is_parquet, read_parquet
from ldr.data.table import Table, decimal_mark, name_key
from ldr.errors import LDRError, check_choice, listing
from ldr.files import expand

log = logging.getLogger(__name__)

Source = str | Path | pd.DataFrame | Mapping[str, Any] | np.ndarray | Tensor | Table

_UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, BadZipFile, pa.ArrowException)
_UNNAMED = re.compile(r"(unnamed: \d+|__index_level_\d+__)?")


def read_table(
    source: Source,
    task: str = "task",
    decimal: str | None = None,
    usual_decimal: str | None = None,
    image_size: ImageSize = None,
) -> Table:
    """Read a frame, arrays, delimited text, Excel, Parquet, or a folder of images.

    The name of the `task` column locates the header below any title rows. `usual_decimal`
    settles the decimal mark where neither `decimal` nor the cells do.
    """
    if decimal is not None:
        check_choice("data.decimal", decimal, (".", ","))
    if isinstance(source, pd.DataFrame):
        return Table(
            _tidy(source, "the data frame"), "the data frame", decimal or usual_decimal or "."
        )
    if isinstance(source, Table):
        return source
    if isinstance(source, Mapping | np.ndarray | Tensor):
        return from_arrays(source if isinstance(source, Mapping) else {INPUTS: source}, "the data")
    if not isinstance(source, str | os.PathLike):
        raise LDRError(f"Give a data frame, arrays or a path; got {type(source).__name__}.")
    path = expand(source)
    try:
        if holds_arrays(path):
            return read_arrays(path)
        if not any(path.glob("**/*.parquet")) and holds_images(path):
            return read_images(path, image_size)
        frame, delimiter = _read_frame(path, task)
    except (FileNotFoundError, NotADirectoryError):
        raise LDRError(f"There is no file {path}. Check data.path.") from None
    except _UNREADABLE as error:
        raise LDRError(f"Cannot read {path}: {error}") from error
    table = Table(_tidy(frame, str(path)), str(path))
    return replace(table, decimal=decimal or _decimal_mark(table, task, usual_decimal, delimiter))


def _read_frame(path: Path, task: str) -> tuple[pd.DataFrame, str | None]:
    """And the delimiter, if the file has one."""
    if found := workbook.locate(path):
        return delimited.parse(workbook.sheet_as_text(*found, task), task, path)[0], None
    if is_parquet(path):
        return read_parquet(path), None
    return delimited.parse(delimited.read_text(path), task, path)


def _tidy(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Trim the names, drop saved indexes and other nameless columns, and number the rows."""
    names = pd.Index([str(name).strip() for name in frame.columns])
    named = [not _UNNAMED.fullmatch(name.lower()) for name in names]
    for place in range(named.index(True) if any(named) else 0, len(named)):
        if not named[place] and frame.iloc[:, place].dropna().astype(str).str.strip().ne("").any():
            log.warning(f"{source}: column {place + 1} has cells but no name, and is left out.")
    frame = frame.set_axis(names, axis=1)
    frame = frame if all(named) else frame.loc[:, named]
    if (twice := frame.columns.duplicated()).any():
        raise LDRError(f"{source} has more than one column named {listing(frame.columns[twice])}.")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _decimal_mark(table: Table, task: str, usual: str | None, delimiter: str | None) -> str:
    """The mark for columns that do not show their own: that of the others, or the usual one."""
    text: pd.DataFrame = table.frame.select_dtypes("string")
    columns = [cells for name, cells in text.items() if name_key(name) != name_key(task)]
    shown: set[str] = set()
    for cells in columns:
        if "." not in shown or cells.str.contains(",", regex=False).any():
            shown.update(decimal_mark(cells) or "")
    if len(shown) == 1:
        return shown.pop()
    usual = None if shown else usual
    # Files with semicolons tend to have decimal commas, and files with commas decimal points.
    settled = {
        ",": usual == "," or (usual == "." and delimiter != ";"),
        ".": usual == "." or delimiter != ("," if usual else ";"),
    }
    for mark, cells in itertools.product([m for m in settled if not settled[m]], columns):
        doubtful = cells[cells.str.fullmatch(rf"\W*[1-9]\d{{0,2}}[{mark}]\d{{3}}\W*").fillna(False)]
        if len(doubtful) and not decimal_mark(cells):
            raise LDRError(
                f"{table.source}: {doubtful.iloc[0]!r} could have decimals or thousands. "
                "Set data.decimal=, or data.decimal=. to say which mark the decimals have."
            )
    return usual or "."
