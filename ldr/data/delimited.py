"""Delimited text. Cells stay text, so nothing is guessed before its role is known."""

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from ldr.data import limits
from ldr.data.table import name_key
from ldr.errors import LDRError, listing

HEADER_LINES = 50
_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 1 << 24


def parse(text: str, task: str, path: Path) -> pd.DataFrame:
    delimiter, header, start = _find_header(text, task, path)
    limits.check_columns(path, len(header))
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
            pa.BufferReader(text[start:].encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):  # a row does not fit in a block
            raise limits.long_cell(str(path)) from None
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
    for title, cells in zip(header, table.columns, strict=True):
        lengths = pyarrow.compute.utf8_length(cells).to_numpy()
        if lengths.max(initial=0) > limits.CELL_CHARACTERS:
            raise limits.long_cell(f"{path}, column {listing([title])}, row {lengths.argmax() + 1}")
    # Spreadsheets leave blank rows, and joined files repeat their header.
    blank = repeated = pd.Series(True, frame.index)
    for name, title in zip(names, header, strict=True):
        cells = frame[name].str.strip()
        blank, repeated = blank & (cells == ""), repeated & (cells == title.strip())
        if not (skipped := blank | repeated).any():
            return frame.set_axis(header, axis=1)
    return frame[~skipped].set_axis(header, axis=1)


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


def read_text(path: Path) -> str:
    limits.check_bytes(path, path.stat().st_size)
    with path.open("rb") as file:
        data = b"".join(_blocks(file, path))
    if data.startswith(b"\x1f\x8b"):
        for _ in _blocks(gzip.GzipFile(fileobj=io.BytesIO(data)), path):
            pass  # measured first, in little memory
        data = gzip.decompress(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise LDRError(
            f"{path} is an archive, or a spreadsheet that is old, locked, damaged or not Excel's. "
            "Save the table as .xlsx, CSV or Parquet."
        )
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:1024]:
        raise LDRError(f"{path} is not a text table or a Parquet file.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    return text.rstrip("\x1a")  # the end-of-file mark of old DOS tools


def _blocks(file: io.BufferedIOBase, path: Path) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK_BYTES):
        limits.check_bytes(path, size := size + len(block))
        yield block


def _find_header(text: str, task: str, path: Path) -> tuple[str, list[str], int]:
    """The delimiter, the column names and where the rows begin.

    The header is the first line that is as wide as the body and names the task column. Failing
    that it is the fullest line, so that the error can list the columns that are there.
    """
    lines = list(islice(io.StringIO(text[: 1 << 22], newline=""), HEADER_LINES))
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows: list[tuple[list[str], int]] = []
        with suppress(csv.Error):  # a huge cell, which is reported once its column is known
            rows.extend((row, reader.line_num) for row in reader if any(map(str.strip, row)))
        widths = Counter(len(row) for row, _ in rows)
        for row, end in rows:
            named = name_key(task) in map(name_key, row)
            filled = sum(bool(cell.strip()) for cell in row)
            # One name more or less must not make a data row look like a better header.
            rank = (named, filled > 1, named and widths[len(row)] > 1, 2 * filled > len(row), -end)
            candidates.append(((*rank, filled), delimiter, row, end))
    if not candidates:
        blank = len(text) < limits.CELL_CHARACTERS or text.isspace()
        raise LDRError(f"{path} is empty.") if blank else limits.long_cell(str(path))
    _, delimiter, header, end = max(candidates)
    return delimiter, header, sum(map(len, lines[:end]))
