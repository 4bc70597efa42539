"""The centre and the scale of numeric labels, in ways that a few wild ones cannot move."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_NORMAL_MAD = 0.6745  # the median distance of a standard normal from zero
_FAR = 5.0  # standard deviations, as the median distance estimates them


class Units(NamedTuple):
    """A label is centre + scale times its encoding, and is recorded to the nearest `step`."""

    centre: float
    scale: float
    step: float


class Spreads(NamedTuple):
    """How labels lie within their tasks. Each array but the last has an entry for each task."""

    ids: pd.Index
    rows: np.ndarray
    varying: np.ndarray
    """The rows that differ from the centre, on which alone the scale rests."""
    centres: np.ndarray
    scales: np.ndarray
    """Zero where a task's labels are all the same."""
    owners: np.ndarray
    """Each label's place among the `ids`."""

    @classmethod
    def of(cls, numbers: np.ndarray, tasks: pd.Index) -> Spreads:
        """From each label and the id of its task."""
        ids: Any
        owners, ids = tasks.factorize()
        centres = _medians(numbers, owners, len(ids))
        distances = np.abs(numbers - centres[owners])
        apart = distances > 0
        scales = _medians(distances[apart], owners[apart], len(ids)) / _NORMAL_MAD
        return cls(ids, np.bincount(owners), np.bincount(owners, apart), centres, scales, owners)

    def within(self, numbers: np.ndarray) -> float:
        """The `spread` of the labels around their own tasks' centres."""
        return spread(numbers - self.centres[self.owners])


def spread(deviations: np.ndarray) -> float:
    """Their root mean square, without the far ones. Zeros do not count, as most labels may tie."""
    sizes = np.abs(deviations[deviations != 0])
    if not len(sizes):
        return 0.0
    return float(np.sqrt(np.square(sizes[sizes <= _FAR * np.median(sizes) / _NORMAL_MAD]).mean()))


def step(numbers: np.ndarray) -> float:
    """The finest gap between labels, if so many tie that they must have been rounded."""
    distinct = np.unique(numbers)
    rounded = len(distinct) > 1 and 2 * len(distinct) <= len(numbers)
    return float(np.diff(distinct).min()) if rounded else 0.0


def _medians(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Of each owner's values, or zero if it has none."""
    ordered = np.r_[values[np.lexsort((values, owners))], 0.0]
    sizes = np.bincount(owners, minlength=count)
    starts = sizes.cumsum() - sizes
    middles = ordered[starts + (sizes - 1) // 2] + ordered[starts + sizes // 2]
    return np.where(sizes > 0, middles / 2, 0.0)
