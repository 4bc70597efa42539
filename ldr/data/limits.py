"""Sizes far above real use. A file beyond one is refused before it can exhaust the memory."""

import zipfile
from pathlib import Path

from ldr.errors import LDRError

COLUMNS = 50_000
CELL_CHARACTERS = 100_000
BYTES = 4_000_000_000
"""Of text, a workbook or an .npz file, once decompressed."""
CELLS = 4_000_000_000
"""Of a Parquet table, whose repeated values take no room until they are read."""
LEVELS = 100_000
"""Of all the categorical columns together. Each level is an input."""


def check_columns(path: Path, count: int) -> None:
    """Refuse more than `COLUMNS`."""
    if count > COLUMNS:
        raise LDRError(
            f"{path} has more than {COLUMNS:,} columns, the limit. "
            "Save so many inputs as one array, in an .npz file or a folder of .npy files."
        )


def long_cell(where: str) -> LDRError:
    """The error for a cell of more than `CELL_CHARACTERS`."""
    return LDRError(
        f"{where}: a cell is longer than {CELL_CHARACTERS:,} characters, the limit. "
        "Look for an unclosed quote, or remove its column."
    )


def check_bytes(path: Path, size: int) -> None:
    """Refuse more than `BYTES`."""
    if size > BYTES:
        raise LDRError(
            f"{path} holds more than {BYTES / 1e9:g} GB once decompressed, the limit. "
            "Save the data as Parquet, or as a folder of .npy files."
        )


def check_archive(path: Path) -> None:
    """`zipfile` never gives more than an entry declares."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(path, sum(entry.file_size for entry in archive.infolist()))
