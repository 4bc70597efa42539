"""The file that `ldr predict` writes: CSV or TSV, either with gzip, or Parquet."""

import csv
import gzip
from collections.abc import Iterable, Iterator
from itertools import chain
from os import linesep
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from ldr.cli import terminal
from ldr.data.values import spelt
from ldr.files import replacing
from ldr.nn.predictor import slices

_COLUMNS = ["task", "prediction", "std", "lower", "upper", "known_task"]
_CELLS_AT_ONCE = 1 << 18


def write(out: Path, chunks: Iterator[pd.DataFrame]) -> None:
    """Only once the last chunk is written does the file take the place of any earlier one."""
    chunks = chain([next(chunks)], chunks)  # most mistakes then leave not even a folder
    with replacing(out) as draft:
        if _is_parquet(out):
            _write_parquet(draft, chunks)
        else:
            _write_text(draft, chunks, _separator(out), packed=out.suffix == ".gz")


def _write_text(path: Path, chunks: Iterable[pd.DataFrame], separator: str, packed: bool) -> None:
    """As `DataFrame.to_csv` would, which spends most of its time in spelling numbers."""
    with (gzip.open if packed else open)(path, "wt", encoding="utf-8", newline="") as file:
        for number, chunk in enumerate(chunks):
            if "task" in chunk and chunk["task"].dtype.kind in "mMf":
                chunk["task"] = _as_text(chunk["task"])
            quoting = terminal.quoting(chunk)
            writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=linesep)
            if not number:
                writer.writerow(chunk.columns)
            # Text would be quoted, where all but numbers are.
            numbers = (chunk.dtypes == "float64").to_numpy() & (quoting == csv.QUOTE_MINIMAL)
            for rows in slices(len(chunk), _CELLS_AT_ONCE // chunk.shape[1]):
                writer.writerows(_cells(chunk.iloc[rows], numbers).tolist())


def _cells(rows: pd.DataFrame, numbers: NDArray[np.bool_]) -> NDArray[np.object_]:
    """With the columns marked as `numbers` spelt by Arrow, wherever Python would do the same."""
    values = rows.loc[:, numbers].to_numpy(np.float64)
    text = pa.array(values.ravel()).cast(pa.string()).to_numpy(zero_copy_only=False)
    alike = (np.abs(values) > 1e-4) & (np.abs(values) < 1e9) & (values != values.round())
    cells = np.empty(rows.shape, object)
    cells[:, numbers] = np.where(alike, text.reshape(values.shape), values)
    cells[:, ~numbers] = rows.loc[:, ~numbers].to_numpy(object)
    cells[rows.isna()] = ""
    return cells


def _as_text(ids: pd.Series) -> pd.Series:
    """A float32 keeps its few digits, and a time is spelt whatever the others are."""
    return ids.astype(str).where(ids.notna()) if ids.dtype.kind == "f" else spelt(ids)


def _write_parquet(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    tables = map(_as_arrow, chunks)
    first = next(tables)
    repeating = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=repeating) as writer:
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
