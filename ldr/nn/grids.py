"""Grids: partitions of the inputs by thresholds, whose cells can each have an effect."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor


class Axis(NamedTuple):
    """One input, cut at ascending thresholds; or a category's indicators, each with its own."""

    inputs: tuple[int, ...]
    thresholds: tuple[float, ...]

    @property
    def bins(self) -> int:
        """The first is that of the rows which exceed no threshold."""
        return len(self.thresholds) + 1


Grid = tuple[Axis, ...]


class Splits(NamedTuple):
    """A row's cell in a grid is the sum of the `stride` of each of its splits that it exceeds."""

    grid: Any
    input: Any
    threshold: Any
    stride: Any


@dataclass(frozen=True)
class Grids:
    """Some grids. Each row lies in one cell of each."""

    grids: tuple[Grid, ...] = ()

    def __len__(self) -> int:
        return len(self.grids)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each one's number of cells."""
        return tuple(math.prod(axis.bins for axis in grid) for grid in self.grids)

    @cached_property
    def splits(self) -> Splits:
        """As NumPy arrays, grid after grid."""
        found = []
        for number, grid in enumerate(self.grids):
            stride = 1
            for axis in grid:
                for i, threshold in enumerate(axis.thresholds):
                    if len(axis.inputs) == 1:  # a row exceeds all the thresholds below it
                        found.append((number, axis.inputs[0], threshold, stride))
                    else:  # a row has only one of the indicators
                        found.append((number, axis.inputs[i], threshold, (i + 1) * stride))
                stride *= axis.bins
        grid, inputs, thresholds, strides = np.reshape(found, (-1, len(Splits._fields))).T
        return Splits(
            grid.astype(np.int64),
            inputs.astype(np.int64),
            thresholds.astype(np.float32),  # as inputs are, so that any precision compares alike
            strides.astype(np.int32),
        )

    def cells(self, inputs: Float[Tensor, "rows d"]) -> Int[Tensor, "rows grids"]:
        """Each row's cell in each grid."""
        splits = _on(self, inputs.device)
        steps = (inputs.index_select(1, splits.input) > splits.threshold) * splits.stride
        return steps.new_zeros(len(inputs), len(self)).index_add_(1, splits.grid, steps).long()

    def to_json(self) -> list[list[dict[str, list[Any]]]]:
        """Each grid's axes."""
        return [
            [{name: list(values) for name, values in axis._asdict().items()} for axis in grid]
            for grid in self.grids
        ]

    @classmethod
    def from_json(cls, saved: list[list[dict[str, list[Any]]]]) -> "Grids":
        """The inverse of `to_json`."""

        def axis(entry: dict[str, list[Any]]) -> Axis:
            return Axis(tuple(entry["inputs"]), tuple(entry["thresholds"]))

        return cls(tuple(tuple(map(axis, grid)) for grid in saved))


@lru_cache(maxsize=64)
def _on(grids: Grids, device: torch.device) -> Splits:
    """Kept there, since a CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return Splits(*(torch.tensor(part, device=device) for part in grids.splits))
