"""A file to predict, as chunks of rows that are each read as they would be in the whole.

A cell such as 1,234 or 01/02/2024 is read by what the rest of its column shows. So a large file is
surveyed first, and what the survey finds settles such cells in every chunk.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.encoding import times
from ldr.data.encoding.numeric import Numeric
from ldr.data.io.blocks import Blocks, has_blocks
from ldr.data.io.reader import table_mark
from ldr.data.numbers import decimal_mark
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.values import may_contain
from ldr.errors import LDRError, check_choice
from ldr.files import expand

_SAMPLE_ROWS = 1999  # all of which `decimal_mark` looks at
_DAY_AND_MONTH, _MOST_DATES = len("31/12"), 5000
_NUMBER_OBJECTS = ("floating", "integer", "mixed-integer-float", "empty")
_MICROSECONDS_A_DAY = 86_400e6
_OTHER_ROWS = re.compile(r"(, row \d+ \(and) (?=[\d,]+ more\))")


class Chunks:
    """A small file, or one of a kind that has no blocks, is read whole and then cut up."""

    def __init__(
        self, schema: Schema, path: str, decimal: str | None, skip_rows: int | None
    ) -> None:
        self._blocks: Blocks | None = None
        if not has_blocks(expand(path)):
            self.sample = schema.read(path, decimal, skip_rows)
            """Some of the rows or all, with every column."""
            self.rows = len(self.sample)
            return
        check_choice("data.decimal", decimal or ".", (".", ","))
        header = schema.layout.header_to_predict([feature.name for feature in schema.features])
        header = schema.matrix.header if schema.matrix else header
        self._blocks = blocks = Blocks(expand(path), header, skip_rows)
        self._survey = survey = _Survey(schema, blocks)
        sample = Table(survey.sample, str(expand(path)))
        decimal = decimal or table_mark(sample, blocks, header, schema.decimal, blocks.delimiter)
        self._columns = replace(sample, decimal=decimal)
        self.sample, self.rows = schema.read(self._columns), survey.rows
        self._marks: dict[str, str] = {}

    def tables(self, schema: Schema, most_rows: int) -> Iterator[Table]:
        """At least one, even of no rows. The `schema` names the columns as this file does."""
        for table in self._settled_blocks(schema) if self._blocks and self.rows else [self.sample]:
            # Equal parts, since a few rows would be answered by another solver.
            cuts = np.linspace(0, len(table), math.ceil(len(table) / most_rows) + 1, dtype=int)
            if len(cuts) <= 2:
                yield table
            else:
                yield from (replace(table, frame=table.frame.iloc[a:b]) for a, b in pairwise(cuts))

    @contextmanager
    def counting(self, chunk: Table) -> Iterator[None]:
        """An error counts the bad cells of one chunk, and then says that there may be more."""
        try:
            yield
        except LDRError as error:
            if len(chunk) < self.rows:
                error.args = (_OTHER_ROWS.sub(r"\1 at least ", str(error), count=1),)
            raise

    def _settled_blocks(self, schema: Schema) -> Iterator[Table]:
        numeric = [x for x in schema.features if isinstance(x, Numeric)]
        names = [x.name for x in numeric if not x.date_format]
        names += filter(None, (schema.layout.trials, schema.layout.exposure))
        numbers = [*filter(None, map(self._columns.find, names))]
        dates = {
            schema.locate(x, self._columns): x for x in numeric if x.name in self._survey.dates
        }
        for block in filter(len, self._blocks or ()):
            block = replace(self._columns, frame=self._survey.completed(block.frame))
            frame = block.frame.copy(deep=False)
            with self.counting(block):
                for column in numbers:
                    if self._is_swayed(block, column):
                        frame[column] = self._numbers(block, column)
                for column, feature in dates.items():
                    frame[column] = self._dates(block, column, feature)
            yield schema.read(replace(block, frame=frame))

    def _mark(self, column: str) -> str:
        """The decimal mark that the column has in the whole file."""
        if column not in self._marks:
            self._marks[column] = decimal_mark(self._columns.text(column)) or self._columns.decimal
        return self._marks[column]

    def _is_swayed(self, block: Table, column: str) -> bool:
        """Whether the block alone would give the column another decimal mark."""
        cells = block.columns[column]
        if cells.dtype.kind != "O" or pd.api.types.infer_dtype(cells) in _NUMBER_OBJECTS:
            return False
        text = cells if isinstance(cells.dtype, pd.StringDtype) else block.text(column)
        other = "," if block.decimal == "." else "."
        if self._mark(column) == block.decimal and not may_contain(text, other):
            return False
        return (decimal_mark(block.text(column)) or block.decimal) != self._mark(column)

    def _numbers(self, block: Table, column: str) -> NDArray[np.float64]:
        """They are read above cells of the file's mark, which outvote them."""
        mark, cells = self._mark(column), block.text(column)
        voters = pd.Series(f"0{mark}5", range(2 * len(cells)), cells.dtype)
        both = Table(pd.concat([cells, voters]).to_frame(column), block.source, mark)
        problem = f"is not a number with the column's decimal mark, which is {mark!r}."
        return both.finite_numbers(column, problem, truths=True)[: len(cells)]

    def _dates(self, block: Table, column: str, feature: Numeric) -> NDArray[np.datetime64]:
        """They are read among the file's other days, which show if the day or month is first."""
        cells, others = block.text(column), self._survey.dates[feature.name]
        others = others[~others.index.isin(cells.index)]
        both = Table(pd.concat([cells, others]).sort_index().to_frame(column), block.source)
        days = feature.values(both, column)[both.frame.index.isin(cells.index)]
        return (days * _MICROSECONDS_A_DAY).round().astype("M8[us]")


class _Survey:
    """What one pass finds of a file, in memory that does not grow with it."""

    def __init__(self, schema: Schema, blocks: Iterable[Table]) -> None:
        self.rows = 0
        self.sample = pd.DataFrame()
        """Evenly spaced rows."""
        self.dates: dict[str, pd.Series] = {}
        """For each feature that is dates in text, one cell for each way in which they begin."""
        self._spacing, self._objects = 1, set[str]()
        features = (x for x in schema.features if isinstance(x, Numeric))
        dated = [x.name for x in features if x.date_format not in (None, times.DURATION)]
        for block in blocks:
            self._add_to_sample(block.frame)
            for name in dated:
                if (column := block.find(name)) and not times.typed_form(block, column):
                    self._add_dates(name, block.text(column))
            self.rows += len(block)

    def completed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """With the columns that only other blocks have, and with objects where any has them."""
        frame = frame.reindex(columns=self.sample.columns)
        typed = [x for x, kind in frame.dtypes.items() if x in self._objects and kind != "object"]
        return frame.astype(dict.fromkeys(typed, object)) if typed else frame

    def _add_to_sample(self, frame: pd.DataFrame) -> None:
        self._objects |= {str(name) for name, kind in frame.dtypes.items() if kind == "object"}
        while self.rows + len(frame) > _SAMPLE_ROWS * self._spacing:
            self.sample, self._spacing = self.sample.iloc[::2], 2 * self._spacing
        rows = frame.take(np.arange(-self.rows % self._spacing, len(frame), self._spacing))
        # Each block has categories of its own.
        rows = rows.astype(dict.fromkeys(rows.select_dtypes("category"), object))
        self.sample = pd.concat([self.sample, rows]) if self.sample.shape[1] else rows

    def _add_dates(self, name: str, cells: pd.Series) -> None:
        cells = pd.concat([self.dates[name], cells]) if name in self.dates else cells
        self.dates[name] = cells[~cells.str[:_DAY_AND_MONTH].duplicated()].head(_MOST_DATES)
