"""Tables that come through Arrow: Parquet, Feather, and the frames of other libraries."""

from pathlib import Path
from typing import Any

import narwhals as nw
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from ldr.data import limits
from ldr.errors import LDRError, listing

_SUFFIXES = {".parquet": "parquet", ".pq": "parquet", ".feather": "ipc", ".arrow": "ipc"}
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "ipc"}


def is_frame(given: Any) -> bool:
    """Whether it is a data frame, of any library that narwhals knows."""
    if isinstance(given, pd.DataFrame):
        return True
    if isinstance(given, dict | list | tuple):  # narwhals would search for plug-ins
        return False
    return isinstance(nw.from_native(given, pass_through=True), nw.DataFrame | nw.LazyFrame)


def as_pandas(frame: Any) -> pd.DataFrame:
    """Any data frame, with the types that a Parquet file of it would give."""
    if isinstance(frame, pd.DataFrame):
        for place, kind in enumerate(frame.dtypes.tolist()):
            if isinstance(getattr(kind, "pyarrow_dtype", None), pa.DictionaryType):
                frame, name = frame.copy(deep=False), frame.columns[place]
                frame[name] = _to_pandas(pa.table({"": frame[name].array}))[""].array
        return frame
    try:
        return _to_pandas(nw.from_native(frame).lazy().collect().to_arrow())
    except Exception as error:  # each library has its own
        raise LDRError(f"Cannot read the data frame: {error}") from error


def format_of(path: Path) -> str | None:
    """Arrow's name for it, by its suffix or its first bytes. Any folder is taken for Parquet."""
    if kind := "parquet" if path.is_dir() else _SUFFIXES.get(path.suffix.lower()):
        return kind
    if not path.is_file():  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        start = file.read(8)
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)


def read_dataset(path: Path, kind: str) -> pd.DataFrame:
    """A file, or a folder of parts, as one frame."""
    dataset = _folder(path) if path.is_dir() else pyarrow.dataset.dataset(path, format=kind)
    limits.check_columns(path, columns := len(dataset.schema))
    if dataset.count_rows() * columns > limits.CELLS:
        raise LDRError(
            f"{path} has more than {limits.CELLS:,} cells, the limit. "
            "Save the inputs as a folder of .npy files, which is read as it is needed."
        )
    frame = _to_pandas(dataset.to_table())
    # Parquet itself keeps only categories that are text.
    for column in (dataset.schema.pandas_metadata or {}).get("columns", []):
        if "ordered" in (column["metadata"] or {}) and (name := column["name"]) in frame:
            frame[name] = pd.Categorical(frame[name], ordered=column["metadata"]["ordered"])
    return frame


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    table = pa.table(
        [*map(_readable, table.columns)], table.column_names, metadata=table.schema.metadata
    )
    # This table is ours alone. It is freed column by column, so that nothing is held twice.
    frame = table.to_pandas(
        types_mapper=_dtype, date_as_object=False, split_blocks=True, self_destruct=True
    )
    pa.default_memory_pool().release_unused()
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def _folder(path: Path) -> Any:
    """A value in a folder's name stays text, so that task=007 is not task=7."""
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


def _readable(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = cells.type
    if pa.types.is_decimal(kind) and kind.scale > 0:  # by way of text, or 5.1 is not the nearest
        return cells.cast(pa.string()).cast(pa.float64())
    if pa.types.is_dictionary(kind):  # polars has unsigned codes, which pandas may not take
        return cells.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    if pa.types.is_time64(kind):  # Python's times have no nanoseconds
        return cells.cast(pa.time64("us"), safe=False)
    return cells


def _dtype(kind: pa.DataType) -> Any:
    """Nullable integers keep long ids exact beside an empty cell."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return pd.StringDtype("pyarrow") if text else None
