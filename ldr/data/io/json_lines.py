"""JSON Lines: a record on each line."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pandas as pd

from ldr.data import limits
from ldr.data.io.records import cells_by_name
from ldr.errors import LDRError


def is_named(path: Path) -> bool:
    """Whether its suffixes say that it is JSON Lines."""
    return bool({".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)))


def parse_blocks(texts: Iterator[str], path: Path) -> Iterator[pd.DataFrame]:
    """A frame for each block of the text that has any records, with the columns that they name.

    Not by `pd.read_json`, which rounds long ids where a record lacks one.
    """
    text, number, empty = next(texts), 1, True
    for following in chain(texts, [None]):
        limits.check_bytes(path, len(text))
        # A return at the very end may be the first half of a line break.
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1 if following else len(text)
        records = [*_records(io.StringIO(text[:end], newline=None), number, path)]
        text, number = text[end:] + (following or ""), number + len(records)
        if rows := [*filter(None, records)]:
            empty = False
            yield pd.DataFrame(cells_by_name(rows), dtype=object)
    if empty:
        raise LDRError(f"{path} is empty.")


def _records(lines: Iterable[str], first: int, path: Path) -> Iterator[dict]:
    for number, line in enumerate(lines, first):
        try:
            yield {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError):
            raise LDRError(f"Cannot read {path}: line {number} is not a JSON object.") from None
