"""A large file, read a block of rows at a time and as often as need be."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ldr.data import limits
from ldr.data.io import arrow, delimited, json_lines, text
from ldr.data.io.header import named_columns, without_subheadings
from ldr.data.io.reader import is_read_whole, reading
from ldr.data.table import Table

BLOCK_BYTES = 1 << 23


def has_blocks(path: Path) -> bool:
    """Whether it is larger than one block, and of a kind that `Blocks` reads."""
    with reading(path):
        if is_read_whole(path):
            return False
        if kind := arrow.format_of(path):
            return arrow.is_larger(path, kind, BLOCK_BYTES)
        return text.is_longer(path, BLOCK_BYTES)


class Blocks:
    """The rows that `read_table` gives, with their numbers in the file. A block may have none."""

    def __init__(self, path: Path, task: str, skip_rows: int | None) -> None:
        self._path, self._task, self._skipped = path, task, skip_rows
        with reading(path):
            self._kind = arrow.format_of(path)
            self._encoding = "" if self._kind else text.encoding_of(path)
        self.delimiter: str | None = None
        """Of a delimited file, once a block has been read."""

    def __iter__(self) -> Iterator[Table]:
        source, before = str(self._path), 0
        with reading(self._path):
            for frame in self._frames():
                limits.check_columns(self._path, frame.shape[1])
                table = Table(named_columns(frame, source), source)
                if self._skipped is None:
                    self._skipped = len(table) - len(without_subheadings(table, None))
                numbered = table.frame.set_axis(table.frame.index + before)
                yield replace(table, frame=numbered.iloc[max(self._skipped - before, 0) :])
                before += len(frame)

    def _frames(self) -> Iterator[pd.DataFrame]:
        if self._kind:
            yield from arrow.dataset_blocks(self._path, self._kind, BLOCK_BYTES)
            return
        texts = text.text_blocks(self._path, self._encoding, BLOCK_BYTES)
        if json_lines.is_named(self._path):
            yield from json_lines.parse_blocks(texts, self._path)
            return
        for frame, delimiter in delimited.parse_blocks(texts, self._task, self._path):
            self.delimiter = delimiter
            yield frame
