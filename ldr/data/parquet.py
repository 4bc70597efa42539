"""Parquet files, and folders of them."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from ldr.data import limits
from ldr.errors import LDRError


def is_parquet(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def read_parquet(path: Path) -> pd.DataFrame:
    dataset = _dataset(path)
    limits.check_columns(path, columns := len(dataset.schema))
    if dataset.count_rows() * columns > limits.CELLS:
        raise LDRError(
            f"{path} has more than {limits.CELLS:,} cells, the limit. "
            "Save the inputs as a folder of .npy files, which is read as it is needed."
        )
    # Column by column, so that the table is never held twice.
    frame = dataset.to_table().to_pandas(types_mapper=_dtype, split_blocks=True, self_destruct=True)
    pa.default_memory_pool().release_unused()
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def _dataset(path: Path) -> Any:
    """A value in a folder's name stays text, so that task=007 is not task=7."""
    if not path.is_dir():
        return pyarrow.dataset.dataset(path, format="parquet")
    files = sorted(filter(_is_part, (file.relative_to(path) for file in path.rglob("*"))))
    if not (files := [file for file in files if (path / file).is_file()]):
        raise LDRError(f"The folder {path} holds no Parquet files, .npy files or images.")
    keys = [part.partition("=")[0] for part in files[0].parent.parts if "=" in part]
    stored = pyarrow.dataset.dataset(path / files[0], format="parquet").schema.names
    schema = pa.schema([(key, pa.string()) for key in keys if key not in stored])
    return pyarrow.dataset.dataset(
        [str(path / file) for file in files],
        format="parquet",
        partitioning=pyarrow.dataset.partitioning(schema, flavor="hive"),
        partition_base_dir=str(path),
    )


def _is_part(file: Path) -> bool:
    """Spark leaves _SUCCESS and .crc files beside the parts, and people leave notes."""
    hidden = any(part.startswith((".", "_")) and "=" not in part for part in file.parts)
    return not hidden and file.suffix.lower() not in (".md", ".txt", ".json")


def _dtype(kind: pa.DataType) -> Any:
    """Nullable integers keep long ids exact beside an empty cell."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return pd.StringDtype("pyarrow") if text else None
