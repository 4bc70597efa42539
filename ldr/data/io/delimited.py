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
_SUSPECTS = 20


def parse(text: str, task: str, path: Path) -> tuple[pd.DataFrame, str]:
    """The cells, and their delimiter."""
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
    if f'{delimiter} "' in text:  # Arrow sees no quotes behind a space
        frame = frame.apply(lambda cells: cells.str.replace(r'^ +"(.*)" *$', r"\1", regex=True))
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
            return frame.set_axis(header, axis=1), delimiter
    return frame[~skipped].set_axis(header, axis=1), delimiter


def _check_quotes(frame: pd.DataFrame, text: str, delimiter: str, path: Path) -> None:
    """A stray quote can swallow whole rows into one cell and still leave the table even."""
    if '"' not in text or frame.empty:
        return
    for name in frame:
        cells = frame[name][frame[name].str.contains("[\r\n]")]
        breaks = cells.str.count("\r\n?|\n")
        spare = cells.str.count(re.escape(delimiter)) - breaks * (frame.shape[1] - 1)
        suspects = cells[spare >= 0].head(_SUSPECTS).items()
        unquoted = [row for row, cell in suspects if _quoted(cell) not in text]
        rows = ((breaks > 1) & (spare == 0)) | cells.index.isin(unquoted)
        unclosed = (cells.index == frame.index[-1]) & (name == frame.columns[-1])
        if (bad := rows | (unclosed & (not text.rstrip().endswith('"')))).any():
            raise LDRError(
                f"{path}, row {int(bad.idxmax()) + 1}: a quote is not closed on its line."
            )


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def read_text(path: Path) -> str:
    """The file's text, decompressed and decoded."""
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
    return _decoded(data).rstrip("\x1a")  # the end-of-file mark of old DOS tools


def _decoded(data: bytes) -> str:
    """Files that were joined may each have had their own encoding."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if data.decode("utf-8", "ignore").isascii() or len(lines := data.splitlines(True)) == 1:
            return data.decode("cp1252")
        return "".join(map(_decoded, lines))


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
            fits = named and widths[len(row)] > 1
            rank = (named, filled > 1, fits, fits and bool(row[-1].strip()), 2 * filled > len(row))
            body = [cells for cells, last in rows if last > end]
            candidates.append(((*rank, -end, filled), delimiter, row, end, body))
    if not candidates:
        blank = len(text) < limits.CELL_CHARACTERS or text.isspace()
        raise LDRError(f"{path} is empty.") if blank else limits.long_cell(str(path))
    _, delimiter, header, end, body = max(candidates)
    return delimiter, _widened(header, body), sum(map(len, lines[:end]))


def _widened(header: list[str], body: list[list[str]]) -> list[str]:
    """To the rows' width, if only one of the two has trailing delimiters, or R's row numbers."""
    if len(widths := set(map(len, body))) != 1 or (width := widths.pop()) == len(header):
        return header
    shorter = min(width, len(header))
    if not any(cell.strip() for row in (header, *body) for cell in row[shorter:]):
        return header[:shorter] + [""] * (width - shorter)
    numbered = len(body) > 1 and all(row[0] == str(i) for i, row in enumerate(body, 1))
    return ["", *header] if numbered and width == len(header) + 1 else header
