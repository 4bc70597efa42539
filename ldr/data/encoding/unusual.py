"""Values unlike those of training: counting them, over any number of chunks, and warning once."""

import logging
from collections import Counter
from typing import NamedTuple

from ldr.errors import counted, listing

log = logging.getLogger(__name__)

_MOST_WARNINGS = 5


class Unusual(NamedTuple):
    """What an encoding found in a column."""

    rows: int
    problem: str
    """What those rows do, as the rest of a sentence."""


class Tally:
    """Of the rows that have been encoded."""

    def __init__(self) -> None:
        self.rows = 0
        self._found: Counter[tuple[int, str, str]] = Counter()

    def add(self, place: int, column: str, found: Unusual) -> None:
        """Count rows of the column whose inputs begin at this place."""
        self._found[place, column, found.problem] += found.rows

    def warn(self, source: str) -> None:
        """Of the first few columns one by one, and of any others together."""
        found = sorted(self._found.items())
        for (_, column, problem), rows in found[:_MOST_WARNINGS]:
            log.warning(f"{source}, column {column!r}: {rows:,} of {self.rows:,} rows {problem}")
        if others := [column for (_, column, _), _ in found[_MOST_WARNINGS:]]:
            log.warning(
                f"{source}: values unlike those of training are also in "
                f"{counted(len(others), 'more column')}: {listing(others)}."
            )
