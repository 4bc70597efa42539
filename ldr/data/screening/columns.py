"""The columns that a grid may cut, each with its candidate thresholds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category
from ldr.data.encoding.numeric import Numeric
from ldr.data.encoding.text import Text
from ldr.data.schema import Schema
from ldr.nn.grids import Axis
from ldr.ragged.tasks import Indices

_FINE_BINS = 256


class Column(NamedTuple):
    """An axis with all of its candidate thresholds, and each row's bin on it."""

    axis: Axis
    bins: Indices

    @property
    def ordered(self) -> bool:
        """Whether it is one input, and not a category's indicators."""
        return len(self.axis.inputs) == 1

    def cut(self, kept: Indices) -> "Column":
        """With only these thresholds. A category's other levels then share the first bin."""
        inputs, thresholds = (np.array(part) for part in self.axis)
        if self.ordered:
            merged = np.searchsorted(kept, np.arange(self.axis.bins))
        else:
            merged, inputs = np.zeros(self.axis.bins, np.int64), inputs[kept]
            merged[kept + 1] = 1 + np.arange(len(kept))
        axis = Axis(tuple(inputs.tolist()), tuple(thresholds[kept].tolist()))
        return Column(axis, merged[self.bins])

    def coarse(self, most: int) -> "Column":
        """With at most so many bins: of about equal shares of the rows, or the commonest levels."""
        if self.axis.bins <= most:
            return self
        counts = np.bincount(self.bins, minlength=self.axis.bins)
        if not self.ordered:
            return self.cut(np.sort(np.argsort(-counts[1:], kind="stable")[: most - 1]))
        return self.cut(_equal_shares(counts, most))


def cuttable(schema: Schema) -> list[tuple[int, ...]]:
    """The inputs of each: a number, whether that is missing, or a category."""
    found, start = [], 0
    for feature in schema.features:
        own = tuple(range(start, start := start + feature.width))
        if isinstance(feature, Category):
            found += [] if feature.coded else [own]
        elif isinstance(feature, Numeric):
            found += [own[:1], own[-1:]] if feature.missing else [own[:1]]
        elif isinstance(feature, ArrayInput):
            found += [(place,) for place in own]
        elif not isinstance(feature, Text):  # whose components mean nothing alone
            found.append(own)
    return found


def binned(inputs: NDArray[np.float32], places: tuple[int, ...]) -> Column:
    """The column of these inputs."""
    if len(places) > 1:  # only a row's own indicator is above zero
        own = inputs[:, places] > 0
        return Column(Axis(places, (0.0,) * len(places)), (own.argmax(1) + 1) * own.any(1))
    values, bins, counts = np.unique(inputs[:, places[0]], return_inverse=True, return_counts=True)
    few = len(values) <= _FINE_BINS
    kept = np.arange(len(values) - 1) if few else _equal_shares(counts, _FINE_BINS)
    thresholds = np.minimum(
        (values[kept] + values[kept + 1]) / 2, np.nextafter(values[kept + 1], -np.inf)
    )
    merged = np.searchsorted(kept, np.arange(len(values)))
    return Column(Axis(places, tuple(thresholds.tolist())), merged[bins])


def _equal_shares(counts: Indices, bins: int) -> Indices:
    """The places after which to cut."""
    ends = np.searchsorted(counts.cumsum(), np.arange(1, bins) * counts.sum() / bins)
    return np.unique(ends.clip(max=len(counts) - 2))
