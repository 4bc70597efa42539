"""Delimited text. Cells stay text, so nothing is guessed before its role is known."""

import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from ldr.data import limits
from ldr.data.io.header import find_header
from ldr.data.values import TEXT, may_contain
from ldr.errors import LDRError, listing

_BLOCK_BYTES, _COLUMN_BYTES = 1 << 24, 1 << 14
_SUSPECTS = 20


def parse(text: str, task: str, path: Path) -> tuple[pd.DataFrame, str]:
    """The cells, and their delimiter."""
    delimiter, header, start = find_header(text, task, path)
    limits.check_columns(path, len(header))
    uneven = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        comment = row.text.startswith("#") and row.actual_columns == 1
        if row.text.strip(delimiter + ' \t"') and not comment:
            uneven.append(row)
            return "error"
        return "skip"

    names = [str(i) for i in range(len(header))]
    block = max(_BLOCK_BYTES, _COLUMN_BYTES * len(names))  # or each column is many short pieces
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text[start:].encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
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
    frame = table.to_pandas(types_mapper=lambda _: TEXT)
    _check_quotes(frame, text, delimiter, path)
    if f'{delimiter} "' in text:  # Arrow sees no quotes behind a space
        frame = frame.apply(lambda cells: cells.str.replace(r'^ +"(.*)" *$', r"\1", regex=True))
    for title, cells in zip(header, table.columns, strict=True):
        if cells.nbytes <= limits.CELL_CHARACTERS:
            continue
        lengths = pyarrow.compute.utf8_length(cells).to_numpy()
        if lengths.max(initial=0) > limits.CELL_CHARACTERS:
            raise limits.long_cell(f"{path}, column {listing([title])}, row {lengths.argmax() + 1}")
    # Spreadsheets leave blank rows, and joined files repeat their header.
    blank = repeated = pd.Series(True, frame.index)
    for name, title in zip(names, header, strict=True):
        cells = frame[name].str.strip()
        blank, repeated = blank & (cells == ""), repeated & (cells == title.strip())
        if not (skipped := blank | repeated).any():
            break
    frame.columns = pd.Index(header)
    return frame[~skipped] if skipped.any() else frame, delimiter


def _check_quotes(frame: pd.DataFrame, text: str, delimiter: str, path: Path) -> None:
    """A stray quote can swallow whole rows into one cell and still leave the table even."""
    if '"' not in text or frame.empty:
        return
    for name, column in frame.items():
        if not (may_contain(column, "\n") or may_contain(column, "\r")):
            continue
        cells = column[column.str.contains("[\r\n]")]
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
