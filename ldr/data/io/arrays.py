"""NumPy arrays as a table: a vector is a column, and anything wider stays an array."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ldr.data import limits
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.ragged.packing import to_numpy

INPUTS = "x"
"""The name of an array that came without one."""


def holds_arrays(path: Path) -> bool:
    """Whether `read_arrays` is the reader for this path."""
    return any(path.glob("*.npy")) if path.is_dir() else path.suffix.lower() in (".npy", ".npz")


def read_arrays(path: Path) -> Table:
    """An .npz file, a folder of .npy files named as its entries would be, or one .npy file."""
    arrays: dict[str, NDArray] = {}
    for file in sorted(path.glob("*.npy")) if path.is_dir() else [path]:
        try:
            loaded = np.load(file, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                arrays[file.stem if path.is_dir() else INPUTS] = loaded
            else:
                with loaded:
                    limits.check_archive(file)
                    arrays |= loaded
        except LDRError:
            raise
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise LDRError(
                f"Cannot read {file}: it is damaged, or it holds Python objects, which are never "
                "loaded. Save numbers, or text with .astype(str)."
            ) from error
    return from_arrays(arrays, str(path))


def from_arrays(given: Mapping[str, Any], source: str) -> Table:
    """The table of these arrays or tensors, which messages call `source`."""
    arrays: dict[str, NDArray] = {}
    for name, value in given.items():
        array = as_array(value, f"{source}: {name!r}")
        if array.dtype.names:
            arrays |= {field: array[field] for field in array.dtype.names}
        elif array.ndim:  # a scalar describes the file, and no row
            arrays[str(name)] = array
    lengths = {name: len(array) for name, array in arrays.items()}
    if not lengths:
        raise LDRError(f"{source} holds no arrays.")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
        raise LDRError(f"{source}: the arrays must have the same number of rows, but {found}.")

    columns, wide = {}, {}
    for name, array in arrays.items():
        if array.ndim == 1 or (array.shape[1:] == (1,) and name != INPUTS):
            columns[name] = _column(array.ravel())
        elif array.dtype.kind in "biuf" and 0 not in array.shape[1:]:
            wide[name] = array
        else:
            raise LDRError(f"{source}: the array {name!r} must hold numbers in every row.")
    rows = pd.RangeIndex(1, max(lengths.values()) + 1)
    return Table(pd.DataFrame(columns, index=rows), source, arrays=wide)


def as_array(value: Any, what: str) -> NDArray:
    """A tensor or a nested list as an array. Messages call it `what`."""
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise LDRError(f"{what} has rows of different shapes.") from error


def _column(values: NDArray) -> NDArray:
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "replace")
    native = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return np.array(values, native)
