"""Parquet files, and folders of them."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from ldr.data import limits
from ldr.errors import LDRError, listing


def is_parquet(path: Path) -> bool:
    """By its suffix or its first bytes. Any folder is taken for one."""
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def read_parquet(path: Path) -> pd.DataFrame:
    """A file, or a folder of parts, as one frame."""
    dataset = _dataset(path)
    limits.check_columns(path, columns := len(dataset.schema))
    if dataset.count_rows() * columns > limits.CELLS:
        raise LDRError(
            f"{path} has more than {limits.CELLS:,} cells, the limit. "
            "Save the inputs as a folder of .npy files, which is read as it is needed."
        )
    fields = [f.with_type(pa.float64()) if _is_fraction(f.type) else f for f in dataset.schema]
    table = dataset.to_table().cast(pa.schema(fields, dataset.schema.metadata))
    # Column by column, so that the table is never held twice.
    frame = table.to_pandas(types_mapper=_dtype, split_blocks=True, self_destruct=True)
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
    stored = _common_schema([path / file for file in files])
    keys = [part.partition("=")[0] for part in files[0].parent.parts if "=" in part]
    named = pa.schema([(key, pa.string()) for key in keys if key not in stored.names])
    return pyarrow.dataset.dataset(
        [str(path / file) for file in files],
        pa.unify_schemas([stored, named]),
        format="parquet",
        partitioning=pyarrow.dataset.partitioning(named, flavor="hive"),
        partition_base_dir=str(path),
    )


def _common_schema(files: list[Path]) -> pa.Schema:
    """Arrow would force every part into the first one's, and lose what does not fit."""
    schemas = (pyarrow.dataset.dataset(file, format="parquet").schema for file in files)
    common = next(schemas)
    for file, schema in zip(files[1:], schemas, strict=True):
        if odd := sorted(set(schema.names) ^ set(common.names)):
            raise LDRError(f"Only one of {files[0]} and {file} has the columns {listing(odd)}.")
        try:
            common = pa.unify_schemas([common, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise LDRError(f"{file} does not fit the files before it. {error}") from error
    return common


def _is_part(file: Path) -> bool:
    """Spark leaves _SUCCESS and .crc files beside the parts, and people leave notes."""
    hidden = any(part.startswith((".", "_")) and "=" not in part for part in file.parts)
    return not hidden and file.suffix.lower() not in (".md", ".txt", ".json")


def _is_fraction(kind: pa.DataType) -> bool:
    """As text, its point could be taken for a mark of thousands."""
    return bool(pa.types.is_decimal(kind) and kind.scale > 0)


def _dtype(kind: pa.DataType) -> Any:
    """Nullable integers keep long ids exact beside an empty cell."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return pd.StringDtype("pyarrow") if text else None
