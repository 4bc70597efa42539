"""The one reader. CSV cells stay text, so nothing is guessed before its role is known."""

import codecs
import csv
import gzip
import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from torch import Tensor

from ldr.data.arrays import INPUTS, from_arrays, holds_arrays, read_arrays
from ldr.data.images import ImageSize, holds_images, read_images
from ldr.data.table import Table, decimal_mark, name_key
from ldr.errors import LDRError, check_choice, listing
from ldr.files import expand

Source = str | Path | pd.DataFrame | Mapping[str, Any] | np.ndarray | Tensor | Table

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50
_UNNAMED = re.compile(r"(unnamed: \d+|__index_level_\d+__)?")


def read_table(
    source: Source,
    task: str = "task",
    decimal: str | None = None,
    usual_decimal: str | None = None,
    image_size: ImageSize = None,
) -> Table:
    """Read a frame, arrays, delimited text, Parquet, or a folder of images.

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
        frame = _read_parquet(path) if _is_parquet(path) else _read_text(path, task)
    except FileNotFoundError:
        raise LDRError(f"There is no file {path}. Check data.path.") from None
    except (OSError, EOFError, UnicodeError, zlib.error, csv.Error, pa.ArrowException) as error:
        raise LDRError(f"Cannot read {path}: {error}") from error
    frame = _tidy(frame, str(path))
    return Table(frame, str(path), decimal or _decimal_mark(frame, str(path), task, usual_decimal))


def _is_parquet(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def _read_parquet(path: Path) -> pd.DataFrame:
    def nullable(kind: pa.DataType) -> Any:
        """Keeps long integer ids exact beside an empty cell."""
        if pa.types.is_integer(kind):
            return pd.api.types.pandas_dtype(
                str(kind).replace("uint", "UInt").replace("int", "Int")
            )
        text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        return pd.StringDtype("pyarrow") if text else None

    table = pyarrow.parquet.read_table(path, use_pandas_metadata=True, pre_buffer=False)
    # Column by column, so that the table is never held twice.
    frame = table.to_pandas(types_mapper=nullable, split_blocks=True, self_destruct=True)
    del table
    pa.default_memory_pool().release_unused()
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def _read_text(path: Path, task: str) -> pd.DataFrame:
    text = _decode(path.read_bytes(), path)
    delimiter, header, start = _find_header(text, task, path)
    uneven = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        comment = row.text.startswith("#") and row.actual_columns == 1
        if row.text.strip(delimiter + ' \t"') and not comment:
            uneven.append(row)
            return "error"
        return "skip"

    names = [str(i) for i in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text[start:].encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        if not uneven:
            raise
        row = uneven[0]
        raise LDRError(
            f"{path}, row {row.number}: {row.actual_columns} cells under a header of "
            f"{row.expected_columns}: {listing([row.text])}. Look for a stray {delimiter!r}, "
            "an unclosed quote or a cut-off line."
        ) from None
    frame = table.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)
    _check_quotes(frame, text, delimiter, path)
    # Spreadsheets leave blank rows, and joined files repeat their header.
    blank = repeated = pd.Series(True, frame.index)
    for name, title in zip(names, header, strict=True):
        cells = frame[name].str.strip()
        blank, repeated = blank & (cells == ""), repeated & (cells == title.strip())
    return frame[~(blank | repeated)].set_axis(header, axis=1)


def _check_quotes(frame: pd.DataFrame, text: str, delimiter: str, path: Path) -> None:
    """A stray quote can swallow whole rows into one cell and still leave the table even."""
    if '"' not in text or frame.empty:
        return
    for name in frame:
        cells = frame[name][frame[name].str.contains("\n", regex=False)]
        breaks = cells.str.count("\n")
        rows = (breaks > 1) & (
            cells.str.count(re.escape(delimiter)) == breaks * (frame.shape[1] - 1)
        )
        unclosed = (cells.index == frame.index[-1]) & (name == frame.columns[-1])
        if (bad := rows | (unclosed & (not text.rstrip().endswith('"')))).any():
            raise LDRError(
                f"{path}, row {int(bad.idxmax()) + 1}: a quote is not closed on its line."
            )


def _decode(data: bytes, path: Path) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise LDRError(f"{path} is a spreadsheet or an archive. Save the table as CSV or Parquet.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:1024]:
        raise LDRError(f"{path} is not a text table or a Parquet file.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    return text.rstrip("\x1a")  # the end-of-file mark of old DOS tools


def _find_header(text: str, task: str, path: Path) -> tuple[str, list[str], int]:
    """The delimiter, the column names and where the rows begin.

    The header is the first line that is as wide as the body and names the task column. Failing
    that it is the fullest line, so that the error can list the columns that are there.
    """
    lines = list(islice(io.StringIO(text[: 1 << 22], newline=""), _HEADER_LINES))
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(row, reader.line_num) for row in reader if any(map(str.strip, row))]
        except csv.Error:
            continue
        widths = Counter(len(row) for row, _ in rows)
        for row, end in rows:
            named = name_key(task) in map(name_key, row)
            filled = sum(bool(cell.strip()) for cell in row)
            # One name more or less must not make a data row look like a better header.
            rank = (named, filled > 1, named and widths[len(row)] > 1, 2 * filled > len(row), -end)
            candidates.append(((*rank, filled), delimiter, row, end))
    if not candidates:
        raise LDRError(f"{path} is empty.")
    _, delimiter, header, end = max(candidates)
    return delimiter, header, sum(map(len, lines[:end]))


def _tidy(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Trim the names, drop saved indexes and other nameless columns, and number the rows."""
    names = pd.Index([str(name).strip() for name in frame.columns])
    named = [not _UNNAMED.fullmatch(name.lower()) for name in names]
    frame = frame.set_axis(names, axis=1)
    frame = frame if all(named) else frame.loc[:, named]
    if (twice := frame.columns.duplicated()).any():
        raise LDRError(f"{source} has more than one column named {listing(frame.columns[twice])}.")
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _decimal_mark(frame: pd.DataFrame, source: str, task: str, usual: str | None) -> str:
    """The mark for columns that do not show their own: that of the others, or the usual one."""
    text: pd.DataFrame = frame.select_dtypes("string")
    columns = [cells for name, cells in text.items() if name_key(name) != name_key(task)]
    shown = {decimal_mark(cells) for cells in columns} - {None}
    if shown or usual:
        return "," if (shown or {usual}) == {","} else "."
    for cells in columns:
        doubtful = cells[cells.str.fullmatch(r"\W*[1-9]\d{0,2},\d{3}\W*").fillna(False)]
        if len(doubtful):
            raise LDRError(
                f"{source}: the comma in {doubtful.iloc[0]!r} could mark decimals or thousands. "
                "Set data.decimal=, or data.decimal=. to say which mark the decimals have."
            )
    return "."
