"""The file that `ldr predict` writes: CSV or TSV, either with gzip, or Parquet."""

import gzip
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ldr.cli import terminal
from ldr.data.values import spelt
from ldr.files import replacing

_COLUMNS = ["task", "prediction", "std", "lower", "upper", "known_task"]


def write(out: Path, chunks: Iterator[pd.DataFrame]) -> None:
    """Only once the last chunk is written does the file take the place of any earlier one."""
    chunks = chain([next(chunks)], chunks)  # most mistakes then leave not even a folder
    with replacing(out) as draft:
        if _is_parquet(out):
            _write_parquet(draft, chunks)
        else:
            _write_text(draft, chunks, _separator(out), packed=out.suffix == ".gz")


def _write_text(path: Path, chunks: Iterable[pd.DataFrame], separator: str, packed: bool) -> None:
    with (gzip.open if packed else open)(path, "wt", encoding="utf-8", newline="") as file:
        for number, chunk in enumerate(chunks):
            if "task" in chunk and chunk["task"].dtype.kind in "mM":
                chunk["task"] = spelt(chunk["task"])  # pandas spells a time to suit the others
            quoting = terminal.quoting(chunk)
            chunk.to_csv(file, index=False, header=not number, sep=separator, quoting=quoting)


def _write_parquet(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    tables = map(_as_arrow, chunks)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _as_arrow(chunk: pd.DataFrame) -> pa.Table:
    """With types that will suit every other chunk."""
    if "task" in chunk and chunk["task"].dtype == object:  # of mixed types
        chunk["task"] = spelt(chunk["task"])
    table = pa.Table.from_pandas(chunk, preserve_index=False)
    if "task" in chunk and pa.types.is_dictionary(kind := table["task"].type):
        values = pa.large_string() if pa.types.is_null(kind.value_type) else kind.value_type
        ids = table["task"].cast(pa.dictionary(pa.int32(), values, kind.ordered))
        table = table.set_column(table.column_names.index("task"), "task", ids)
    return table


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _separator(path: Path) -> str:
    return "\t" if ".tsv" in path.suffixes else ","


def holds_predictions(path: Path) -> bool:
    """Whether it is such a file, or an empty one."""
    try:
        if path.stat().st_size == 0:
            return path.is_file()
        if _is_parquet(path):
            return _are_ours(pyarrow.parquet.read_schema(path).names)
        return _are_ours(list(pd.read_csv(path, sep=_separator(path), nrows=0).columns))
    except (OSError, ValueError):
        return False


def _are_ours(columns: list[str]) -> bool:
    columns = columns[1:] if columns[:1] == ["file"] else columns
    columns = [name for name in columns if not name.startswith(("probability_", "known_level_"))]
    tasks = [name.removeprefix("prediction_") for name in columns[:: len(_COLUMNS) - 1]]
    wide = [f"{name}_{task}" for task in tasks for name in _COLUMNS[1:]]
    return bool(columns) and columns in (_COLUMNS, wide)
