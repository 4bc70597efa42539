"""Tables that come through Arrow: Parquet, Feather, and the frames of other libraries."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import narwhals as nw
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from ldr.data import limits
from ldr.errors import LDRError, listing

_SUFFIXES = {".parquet": "parquet", ".pq": "parquet", ".feather": "ipc", ".arrow": "ipc"}
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "ipc"}
_BATCH_ROWS, _BUFFER_BYTES, _CELL_BYTES = 4096, 1 << 16, 8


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
    dataset = _dataset(path, kind)
    if dataset.count_rows() * len(dataset.schema) > limits.CELLS:
        raise LDRError(
            f"{path} has more than {limits.CELLS:,} cells, the limit. "
            "Save the inputs as a folder of .npy files, which is read as it is needed."
        )
    return _with_categories(_to_pandas(dataset.to_table()), dataset.schema)


def is_larger(path: Path, kind: str, size: int) -> bool:
    """Whether it has more bytes than this, on disk or as numbers in memory."""
    dataset = _dataset(path, kind)
    stored = sum(Path(file).stat().st_size for file in dataset.files)
    return max(stored, _CELL_BYTES * dataset.count_rows() * len(dataset.schema)) > size


def dataset_blocks(path: Path, kind: str, size: int) -> Iterator[pd.DataFrame]:
    """The rows of `read_dataset`, about `size` bytes at a time. The last block is never short."""
    dataset = _dataset(path, kind)
    total, start, rows, held, batches = dataset.count_rows(), 0, 0, 0, []
    most = min(_BATCH_ROWS, size // (_CELL_BYTES * len(dataset.schema)) + 1)
    for batch in _batches(dataset, kind, most):
        batches.append(batch)
        rows, held = rows + len(batch), held + batch.nbytes
        if held >= size and total - start - rows > rows // 4:
            yield _block(batches, dataset.schema, start, total)
            start, rows, held, batches = start + rows, 0, 0, []
    yield _block(batches, dataset.schema, start, total)


def _dataset(path: Path, kind: str) -> Any:
    dataset = _folder(path) if path.is_dir() else pyarrow.dataset.dataset(path, format=kind)
    limits.check_columns(path, len(dataset.schema))
    return dataset


def _batches(dataset: Any, kind: str, rows: int) -> Iterator[pa.RecordBatch]:
    """Not by the dataset's scanner, which reads ahead of a slow consumer without limit."""
    for part in dataset.get_fragments():
        named = pyarrow.dataset.get_partition_keys(part.partition_expression)
        for batch in _stored_batches(part.path, kind, rows):
            columns = [
                batch[field.name].cast(field.type)
                if field.name in batch.schema.names
                else pa.repeat(pa.scalar(named.get(field.name), field.type), len(batch))
                for field in dataset.schema
            ]
            yield pa.record_batch(columns, schema=dataset.schema)


def _stored_batches(path: str, kind: str, rows: int) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(path) as file:
        if kind == "parquet":  # buffered, so that not even a row group is held whole
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            yield from reader.iter_batches(rows, use_threads=False)
            return
        reader = pa.ipc.open_file(file)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _block(
    batches: list[pa.RecordBatch], schema: pa.Schema, start: int, total: int
) -> pd.DataFrame:
    """Those rows of the `total` that begin at `start`."""
    frame = _to_pandas(pa.Table.from_batches(batches, schema))
    # pandas saves an index of evenly spaced numbers as a range, which fits only the whole table.
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in (None, *frame.columns):
            numbers = pd.RangeIndex(index["start"], index["stop"], index["step"])
            if len(numbers) == total:
                frame.insert(0, index["name"], numbers[start : start + len(frame)])
    return _with_categories(frame, schema)


def _with_categories(frame: pd.DataFrame, schema: pa.Schema) -> pd.DataFrame:
    """Parquet itself keeps only categories that are text."""
    for column in (schema.pandas_metadata or {}).get("columns", []):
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
