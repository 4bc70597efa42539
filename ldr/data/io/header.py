"""Which rows of a table are its header, and which of its columns have names."""

import csv
import io
import logging
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from ldr.data import limits
from ldr.data.table import Table, column_key, headless
from ldr.data.values import name_key
from ldr.errors import LDRError, counted, listing

log = logging.getLogger(__name__)

HEADER_LINES, HEADER_CHARACTERS = 50, 1 << 22
_DELIMITERS = ",;\t|"
_UNNAMED = re.compile(r"(unnamed: \d+|__index_level_\d+__)?")
_MOST_SUBHEADINGS, _JSON_OBJECT = 3, re.compile(r'\{".+\}')


def find_header(text: str, task: str, path: Path) -> tuple[str, list[str], int]:
    """The delimiter, the column names and where the rows begin.

    The header is the first line that is as wide as the body and names the task column. Failing
    that it is the first that is about as full as the rest, so that an error can list its columns.
    """
    lines = list(islice(io.StringIO(text[:HEADER_CHARACTERS], newline=""), HEADER_LINES))
    candidates, key = [], column_key(task)
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows: list[tuple[list[str], int]] = []
        with suppress(csv.Error):  # a huge cell, which is reported once its column is known
            rows.extend((row, reader.line_num) for row in reader if any(map(str.strip, row)))
        widths = Counter(len(row) for row, _ in rows)
        fullness = [len([*filter(str.strip, row)]) for row, _ in rows]
        for (row, end), filled in zip(rows, fullness, strict=True):
            # The first test spares long rows of numbers the second.
            named = set(key) <= set(name_key("".join(row))) and key in map(column_key, row)
            # One name more or less must not make a data row look like a better header.
            fits = named and widths[len(row)] > 1
            full = 2 * filled > median(fullness)
            rank = (named, filled > 1, fits, fits and bool(row[-1].strip()), full)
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


def named_columns(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Trim the names, drop saved indexes and other nameless columns, and number the rows."""
    given = frame.columns.tolist()
    names = [str(name).strip() for name in given]
    named = [not _UNNAMED.fullmatch(name.lower()) for name in names]
    for place in range(named.index(True) if any(named) else 0, len(named)):
        if not named[place] and frame.iloc[:, place].dropna().astype(str).str.strip().ne("").any():
            log.warning(f"{source}: column {place + 1} has cells but no name, and is left out.")
    frame = frame.copy(deep=False) if names == given else frame.set_axis(names, axis=1)
    frame = frame if all(named) else frame.loc[:, named]
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()]
        raise LDRError(
            f"{source} has more than one column named {listing(twice)}.{headless(frame.columns)}"
        )
    frame.index = pd.RangeIndex(1, len(frame) + 1)  # of our own copy
    return frame


def without_subheadings(table: Table, rows: int | None) -> Table:
    """Without so many first rows. By default, those that a survey's export puts under its header.

    They end in a row of JSON objects, which no row of data can be taken for.
    """
    if rows is None:
        top = table.frame.iloc[: _MOST_SUBHEADINGS + 1, :HEADER_LINES].to_numpy(object)
        marks = [all(_JSON_OBJECT.fullmatch(str(cell)) for cell in row) for row in top]
        rows = marks.index(True) + 1 if sum(marks) == 1 and top.size and not marks[-1] else 0
        if rows:
            were = "were" if rows > 1 else "was"
            log.warning(
                f"{table.source}: {counted(rows, 'row')} below the header {were} skipped as "
                f"part of it, beginning with {listing(top[0], 3)}."
            )
    return table.where(np.arange(len(table)) >= rows) if rows else table
