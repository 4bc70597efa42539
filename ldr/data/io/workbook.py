"""A sheet of an Excel workbook as CSV text, so that one reader finds its header and its numbers."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ldr.data import limits
from ldr.data.io.header import HEADER_LINES
from ldr.data.table import Table, column_key
from ldr.data.values import name_key
from ldr.errors import LDRError, listing

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_UNCOMPUTED = "the uncomputed formula in "


def locate(path: Path) -> tuple[Path, str | None] | None:
    """The workbook and the sheet, if `path` is BOOK or BOOK/SHEET."""
    book, sheet = (path.parent, path.name) if path.parent.is_file() else (path, None)
    if not book.is_file() or not zipfile.is_zipfile(book):
        return None
    with zipfile.ZipFile(book) as archive:
        return (book, sheet) if "xl/workbook.xml" in archive.namelist() else None


def sheet_as_text(path: Path, name: str | None, task: str) -> str:
    """The named sheet, or the one that has the `task` column, as delimited text."""
    import openpyxl  # few runs need it, and it would slow the start of all

    limits.check_archive(path)
    try:
        # Its warnings are about styles. Given a path, it would judge the file by its suffix.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            opened = partial(openpyxl.load_workbook, file, read_only=True, keep_links=False)
            with closing(opened(data_only=True)) as book:
                sheet, blanks = _chosen(book.worksheets, name, task, path), dict[str, str]()
                text = _as_text(_rows(sheet, task, blanks), path)
                if not blanks:
                    return text
                with closing(opened(data_only=False)) as formulas:
                    _mark_formulas(formulas[sheet.title], blanks)
                return _as_text(_rows(sheet, task, blanks), path) if any(blanks.values()) else text
    except (LDRError, MemoryError):
        raise
    except Exception as error:  # it has no error type of its own
        raise LDRError(f"Cannot read the workbook {path}: {error}") from error


def _chosen(sheets: list[Any], name: str | None, task: str, path: Path) -> Any:
    """The one that is named; or the only one that has the task column, or anything at all."""
    if name is None:
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        tops = {s: set(chain(*islice(_rows(s, task, {}), HEADER_LINES))) for s in shown}
        found = [
            sheet for sheet, cells in tops.items() if column_key(task) in map(column_key, cells)
        ]
        found = found or [sheet for sheet, cells in tops.items() if cells] or sheets[:1]
    else:
        found = [sheet for sheet in sheets if name_key(sheet.title) == name_key(name)]
    if len(found) == 1:
        return found[0]
    titles = [sheet.title for sheet in found or sheets]
    problem = "has several sheets that could be the table" if found else f"has no sheet {name!r}"
    raise LDRError(
        f"{path} {problem}. Choose among {listing(titles)}, as in data.path={path / titles[0]}."
    )


def _mark_formulas(sheet: Any, blanks: dict[str, str]) -> None:
    """A program that writes formulas need not compute them, and their cells then read as empty."""
    sheet.reset_dimensions()
    for cell in chain.from_iterable(sheet.iter_rows()):
        if cell.data_type == "f" and cell.coordinate in blanks:
            blanks[cell.coordinate] = _UNCOMPUTED + cell.coordinate


def uncomputed(table: Table) -> dict[str, str]:
    """The error for each column of a sheet that has a formula with no saved value."""
    marks = {name: x[x.str.startswith(_UNCOMPUTED)] for name, x in table.columns.items()}
    return {
        name: f"{table.location(name)}, cell {cells.iloc[0].removeprefix(_UNCOMPUTED)}: its "
        "formula has no saved value. Open the workbook in a spreadsheet program, and save it again."
        for name, cells in marks.items()
        if len(cells)
    }


def _as_text(rows: Iterator[list[str]], path: Path) -> str:
    lines, widths, widest = [], [], 0
    for row in rows:
        csv.writer(line := io.StringIO()).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
        widths.append(len(row))
        widest = max(widest, len(row))
        limits.check_bytes(path, widest * len(lines))
    limits.check_bytes(path, sum(map(len, lines)))
    return "".join(f"{x}{',' * (widest - n)}\n" for x, n in zip(lines, widths, strict=True))


def _rows(sheet: Any, task: str, blanks: dict[str, str]) -> Iterator[list[str]]:
    """Those that are not blank, without their last empty cells.

    `blanks` has the text of the cells that the file lists with no value, and gains any new ones.
    """
    sheet.reset_dimensions()  # which some programs state wrongly
    ids = None
    for cells in sheet.iter_rows():
        row = [_spelt(cell, exact=number == ids) for number, cell in enumerate(cells)]
        for number, cell in enumerate(cells):
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate"):
                row[number] = blanks.setdefault(cell.coordinate, "")
        while row and not row[-1]:
            row.pop()
        if ids is None and len(row) > 1 and column_key(task) in (keys := [*map(column_key, row)]):
            ids = keys.index(column_key(task))
        if row:
            yield row


def _spelt(cell: Any, exact: bool) -> str:
    """As Excel would write it to a CSV file, but with all its digits."""
    value = cell.value
    if isinstance(value, datetime):
        return (value.date() if value.time() == time() else value).isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    form = re.sub(r'".*?"|\\.', "", cell.number_format or "")
    if "%" in form:
        value = float(f"{100 * value:.15g}")
    text = repr(value).removesuffix(".0")
    if value % 1 == 0 and not form.strip("0"):  # the format 000 shows 7 as 007
        return text.zfill(len(form))
    # A further digit shows that this point marks decimals, whatever data.decimal says.
    return text + "0" if _LIKE_THOUSANDS.fullmatch(text) and not exact else text
