"""Delimited text. Cells stay text, so nothing is guessed before its role is known."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from ldr.data import limits
from ldr.data.io.header import HEADER_CHARACTERS, HEADER_LINES, find_header
from ldr.data.values import TEXT, may_contain
from ldr.errors import LDRError, listing

_BLOCK_BYTES, _COLUMN_BYTES = 1 << 24, 1 << 14
_SUSPECTS = 20


def parse(text: str, task: str, path: Path) -> tuple[pd.DataFrame, str]:
    """The cells, and their delimiter."""
    return next(parse_blocks(iter([text]), task, path))


def parse_blocks(texts: Iterator[str], task: str, path: Path) -> Iterator[tuple[pd.DataFrame, str]]:
    """`parse` for a text that comes in blocks, which may be cut anywhere."""
    text = ""
    for block in texts:
        text += block
        if len(text) >= HEADER_CHARACTERS or max(map(text.count, "\r\n")) > HEADER_LINES:
            break
    delimiter, header, start = find_header(text, task, path)
    limits.check_columns(path, len(header))
    parser, text = _Parser(path, delimiter, header), text[start:]
    for following in chain(texts, [None]):
        end = len(text) if following is None else parser.end_of_rows(text)
        rows, text = text[:end], text[end:] + (following or "")
        yield parser.frame(rows, last=following is None), delimiter


class _Parser:
    """Of the rows below a header. It counts them, so that an error names a row of the file."""

    def __init__(self, path: Path, delimiter: str, header: list[str]) -> None:
        self._path, self._delimiter, self._header = path, delimiter, header
        # Of Arrow's blocks, which must be long or each column is many short pieces.
        self._block_size = max(_BLOCK_BYTES, _COLUMN_BYTES * len(header))
        self._rows = self._comments = 0
        # As Arrow has it, a quote opens only at the start of a cell.
        self._quoted = re.compile(rf'"(?<![^{delimiter}\r\n]")[^"]*(?:""[^"]*)*(?P<close>"|\Z)')

    def end_of_rows(self, text: str) -> int:
        """The place of the last line break that is outside quotes."""
        end = len(text)
        while (end := max(text.rfind("\n", 0, end), text.rfind("\r", 0, end))) > 0:
            last = deque(self._quoted.finditer(text, 0, end), maxlen=1)
            if not last or last[0]["close"]:
                return end
            end = last[0].start()
        if len(text) > self._block_size:
            raise limits.long_cell(f"{self._path}, row {self._rows + 1}")
        return 0

    def frame(self, text: str, last: bool) -> pd.DataFrame:
        """Of the file's next rows, which may be its `last`."""
        table = self._table(text)
        frame = table.to_pandas(types_mapper=lambda _: TEXT)
        frame.index += self._rows
        _check_quotes(frame, text, self._delimiter, self._path, last)
        if f'{self._delimiter} "' in text:  # Arrow sees no quotes behind a space
            frame = frame.apply(lambda cells: cells.str.replace(r'^ +"(.*)" *$', r"\1", regex=True))
        self._check_lengths(table)
        self._rows += len(frame)
        # Spreadsheets leave blank rows, and joined files repeat their header.
        blank = repeated = pd.Series(True, frame.index)
        for name, title in zip(table.column_names, self._header, strict=True):
            cells = frame[name].str.strip()
            blank, repeated = blank & (cells == ""), repeated & (cells == title.strip())
            if not (skipped := blank | repeated).any():
                break
        frame.columns = pd.Index(self._header)
        return frame[~skipped] if skipped.any() else frame

    def _table(self, text: str) -> pa.Table:
        uneven, before = [], self._rows + self._comments

        def skip(row: pyarrow.csv.InvalidRow) -> str:
            comment = row.text.startswith("#") and row.actual_columns == 1
            if row.text.strip(self._delimiter + ' \t"') and not comment:
                uneven.append(row)
                return "error"
            self._comments += 1
            return "skip"

        names = [str(i) for i in range(len(self._header))]
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text.encode() + b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=self._block_size
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=skip
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):  # a row does not fit in a block
                raise limits.long_cell(str(self._path)) from None
            if not uneven:
                raise
            row = uneven[0]
            raise LDRError(
                f"{self._path}, row {before + row.number}: {row.actual_columns} cells under a "
                f"header of {row.expected_columns}: {listing([row.text])}. Look for a stray "
                f"{self._delimiter!r}, an unclosed quote or a cut-off line."
            ) from None

    def _check_lengths(self, table: pa.Table) -> None:
        for title, cells in zip(self._header, table.columns, strict=True):
            if cells.nbytes <= limits.CELL_CHARACTERS:
                continue
            lengths = pyarrow.compute.utf8_length(cells).to_numpy()
            if lengths.max(initial=0) > limits.CELL_CHARACTERS:
                row = self._rows + lengths.argmax() + 1
                raise limits.long_cell(f"{self._path}, column {listing([title])}, row {row}")


def _check_quotes(frame: pd.DataFrame, text: str, delimiter: str, path: Path, last: bool) -> None:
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
        if (bad := rows | (unclosed & (last and not text.rstrip().endswith('"')))).any():
            raise LDRError(
                f"{path}, row {int(bad.idxmax()) + 1}: a quote is not closed on its line."
            )


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
