"""The warnings about a table that is read in chunks, given once and with the counts of all."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ldr.data.encoding.text import Text
from ldr.data.schema import Schema, _warn
from ldr.data.table import Table

_SHARE = re.compile(r"([\d,]+) of [\d,]+ (rows .*)", re.DOTALL)
_UNNAMED = "values unlike those of training are also in"


class Tally(logging.Handler):
    """Those about features wait for the last chunk. Any other is passed on when first heard."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._passed: set[str] = set()
        self._held: list[str] = []
        self._warnings: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """In place of the usual handlers, to all that the readers and encoders log."""
        logger = logging.getLogger("ldr.data")
        logger.addHandler(self)
        logger.propagate = False
        try:
            yield
        finally:
            logger.propagate = True
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Hold it, or pass it on."""
        message = record.getMessage()
        if record.name == Schema.__module__:
            self._held.append(message)
        elif message not in self._passed:
            self._passed.add(message)
            logging.getLogger("ldr").handle(record)

    def add(self, schema: Schema, chunk: Table) -> None:
        """Count the warnings that the schema has just given about this chunk."""
        if self._held and _UNNAMED in self._held[-1]:  # so many that the last have no counts
            self._held.clear()
            for feature in schema.features:
                if not isinstance(feature, Text):  # which is slow, and never warns
                    replace(schema, features=[feature]).inputs(chunk)
        for column in chunk.names if self._held else ():
            start = f"{chunk.location(column)}: "
            for warning in (x.removeprefix(start) for x in self._held if x.startswith(start)):
                self._warnings[column] = warning
                if share := _SHARE.fullmatch(warning):
                    self._counts[column] += int(share[1].replace(",", ""))
        self._held.clear()

    def warn(self, schema: Schema, sample: Table, rows: int) -> None:
        """As the schema would have of all the `rows`, once it is no longer `listening`."""
        columns = dict.fromkeys(schema.locate(feature, sample) for feature in schema.features)
        _warn(sample, [(x, self._in_all(x, rows)) for x in columns if x in self._warnings])

    def _in_all(self, column: str, rows: int) -> str:
        share = _SHARE.fullmatch(warning := self._warnings[column])
        return f"{self._counts[column]:,} of {rows:,} {share[2]}" if share else warning
