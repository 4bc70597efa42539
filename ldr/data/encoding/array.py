"""How an array with several numbers in each row becomes inputs."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import adaptive_avg_pool2d

from ldr.data.encoding.numeric import compress, far_outside, out_of_range
from ldr.data.encoding.unusual import Unusual
from ldr.data.io.loaders import LoadedRows
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.nn.image_shape import channels_last, image_axes, is_image, scaled_shape

_CHUNK_NUMBERS, _SAMPLE_NUMBERS = 1 << 20, 1 << 24


@dataclass(frozen=True)
class ArrayInput:
    """Flattened. A vector is standardised by element, and an image as a whole."""

    name: str
    shape: list[int]
    centre: list[float]
    scale: list[float]
    """Empty, like `centre`, where the values are passed on as they are."""
    integer: bool = False
    """Whether those values are indices, such as token ids."""
    resized: bool = False
    """Whether images of any size are brought to `shape`."""
    extent: list[float] | None = field(default=None, repr=False)  # no part of a fingerprint
    """The least and the greatest input in a sample of the training rows, which format 1 lacks."""

    @property
    def width(self) -> int:
        """How many inputs it makes."""
        return math.prod(self.shape)

    @classmethod
    def fit(cls, table: Table, name: str, scaled: bool, image_size: int | None) -> "ArrayInput":
        """From a sample of the training rows."""
        array = table.arrays[name]
        shape = array.shape[1:]
        resized = image_size is not None and is_image(shape)
        shape = scaled_shape(shape, image_size) if image_size and resized else shape
        integer = array.dtype in (np.int32, np.int64) and not (scaled or resized)
        raw = cls(name, list(shape), [], [], integer, resized)
        if integer:
            return raw
        values = raw._values(_sample(table, array, raw.width))
        sample = np.ma.masked_invalid(values if len(shape) == 1 else values.reshape(-1, 1))
        low, high = sample.min(0), sample.max(0)
        if not scaled:
            return replace(raw, extent=_extent(low, high))
        flag = ((sample == low) | (sample == high)).all(0)  # a rare one would become a large input
        scale = np.ma.where(flag, (high - low) / 2, sample.std(0)).filled(0)
        centre, scale = sample.mean(0).filled(0), np.where(scale, scale, 1)
        extent = _extent((low - centre) / scale, (high - centre) / scale)
        return replace(raw, centre=centre.tolist(), scale=scale.tolist(), extent=extent)

    def encode(self, table: Table, name: str, out: NDArray[np.float32]) -> Unusual | None:
        """Fill `out`. It returns any values that are unlike those of training."""
        array, numbers = table.arrays[name], table.frame.index.to_numpy() - 1
        if not self._accepts(array.shape[1:]):
            raise LDRError(
                f"{table.source}: each row of {name!r} has the shape {list(array.shape[1:])}, "
                f"but the model was trained on {self.shape}."
            )
        step = _CHUNK_NUMBERS // math.prod(array.shape[1:]) + 1
        largest = 1e150 if self.scale else 2**24 if self.integer else 1e38
        far = np.zeros(len(numbers), bool)
        for start in range(0, len(numbers), step):
            rows = numbers[start : start + step]
            values = self._values(array[rows])
            bad = np.abs(values) > largest if self.scale else ~(np.abs(values) <= largest)
            if bad.any():
                raise LDRError(
                    f"{table.source}: {name}[{rows[bad.any(1)][0]}] holds {values[bad][0]}, "
                    "which cannot be an input."
                )
            if self.scale:
                values = (values - np.array(self.centre)) / np.array(self.scale)
            if self.extent:
                far[start : start + step] = far_outside(values, *self.extent).any(1)
            if self.scale:
                values = np.nan_to_num(compress(values))  # a missing value is an average one
            out[start : start + step] = values
        return out_of_range(far)

    def _accepts(self, shape: tuple[int, ...]) -> bool:
        if not (self.resized and len(shape) == len(self.shape)):
            return list(shape) == self.shape
        own = tuple(self.shape)
        return image_axes(shape)[0] == image_axes(own)[0] and channels_last(shape) == channels_last(
            own
        )

    def _values(self, rows: NDArray) -> NDArray[np.float64]:
        values = torch.from_numpy(rows.astype(np.float64))
        if list(values.shape[1:]) != self.shape:
            last, size = channels_last(tuple(self.shape)), image_axes(tuple(self.shape))[1:]
            values = adaptive_avg_pool2d(values.movedim(-1, 1) if last else values, size)
            values = values.movedim(1, -1) if last else values
        return values.reshape(-1, self.width).numpy()


def _sample(table: Table, array: NDArray | LoadedRows, width: int) -> NDArray:
    """A smaller one from loaders, whose user may have little memory."""
    numbers = _CHUNK_NUMBERS if isinstance(array, LoadedRows) else _SAMPLE_NUMBERS
    places = np.random.default_rng(0).permutation(len(table))[: numbers // width + 2]
    rows = np.sort(table.frame.index[places]) - 1
    return array.read(rows, (), None)[0] if isinstance(array, LoadedRows) else array[rows]


def _extent(lows: np.ma.MaskedArray, highs: np.ma.MaskedArray) -> list[float] | None:
    return [float(lows.min()), float(highs.max())] if lows.count() else None
