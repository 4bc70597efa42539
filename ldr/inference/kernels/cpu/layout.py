"""Which head and which of its rows each lane takes, and copying to and from that order.

A block is as many heads as fill the lanes. Where heads are few or long, each one's rows are dealt
out to `spread` neighbouring lanes, so that none of the lanes idle.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ldr.inference.kernels.cpu.jit import kernel
from ldr.inference.kernels.cpu.lanes import empty
from ldr.inference.kernels.cpu.vector import LANES

_CHUNK_BYTES = 3 << 20  # enough work to outweigh the Python around it
_STRETCH = 128


class Chunk(NamedTuple):
    """One job for a thread: some blocks of tasks, under some chains or draws."""

    copies: slice
    tasks: slice
    spread: int
    slots: np.ndarray
    """[blocks * m, lanes]: places among these tasks' padded rows, or -1 in an idle lane."""
    owners: np.ndarray
    """[blocks, lanes]: places among these tasks, or -1."""


def is_dual(rows: int, size: int) -> bool:
    """Whether the smaller system saves more than it costs to set up."""
    return 3 * rows <= 2 * size


@lru_cache(maxsize=64)
def chunks(copies: int, tasks: int, rows: int, size: int, row_bytes: int) -> list[Chunk]:
    """Divides the work into jobs that stay in the cache. The threads have no say in that.

    Args:
        size: The weights in a head.
        row_bytes: The memory that a row takes in all of a job's arrays.
    """
    spread = _best_spread(tasks, rows, size, row_bytes)
    block_bytes = LANES * (math.ceil(rows / spread) * row_bytes + 4 * size * size)
    blocks, per_block = max(_CHUNK_BYTES // block_bytes, 1), LANES // spread
    together = max(blocks // math.ceil(tasks / per_block), 1)
    return [
        Chunk(some, group, spread, *_places(group.stop - group.start, rows, spread))
        for group in _slices(tasks, blocks * per_block)
        for some in _slices(copies, together)
    ]


def _best_spread(tasks: int, rows: int, size: int, row_bytes: int) -> int:
    def cycles(spread: int) -> float:
        """Of one solver step: products and quadrature for each row, then a factorisation."""
        depth = math.ceil(rows / spread)
        cached = depth * row_bytes * LANES <= _CHUNK_BYTES
        by_row = depth * (size**2 + 500) * (1 if cached else 1.5)
        return math.ceil(tasks * spread / LANES) * (by_row + size**3 / 6 + 10 * size**2)

    spreads = [1 << bit for bit in range(LANES.bit_length())]
    return 1 if is_dual(rows, size) else min(spreads, key=cycles)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


@lru_cache(maxsize=64)
def _places(tasks: int, rows: int, spread: int) -> tuple[np.ndarray, np.ndarray]:
    blocks, depth = math.ceil(tasks * spread / LANES), math.ceil(rows / spread)
    task = np.arange(blocks * LANES).reshape(blocks, 1, LANES) // spread
    row = spread * np.arange(depth).reshape(depth, 1) + np.arange(LANES) % spread
    slots = np.where((task < tasks) & (row < rows), task * rows + row, -1)
    return slots.reshape(-1, LANES), np.where(task < tasks, task, -1).reshape(-1, LANES)


def gather(
    source: np.ndarray, places: np.ndarray, dtype: DTypeLike | None = None, spare: int = 0
) -> np.ndarray:
    """From [copies, items, width] to vectors [copies, places, width + spare].

    Idle lanes get zeros, and the spare columns are left for the caller to fill.
    """
    copies, _, width = source.shape
    out = empty(copies, len(places), width + spare, dtype=dtype or source.dtype)
    _gather(out, np.ascontiguousarray(source), places)
    return out


def scatter(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """The reverse of `gather`. `out` is [copies, items, ...], and contiguous within a copy."""
    for copy, target in zip(source.reshape(len(out), len(places), -1, LANES), out, strict=True):
        _scatter(target.reshape(-1, copy.shape[1]), np.ascontiguousarray(copy), places)


@kernel
def _gather(out: np.ndarray, source: np.ndarray, places: np.ndarray) -> None:
    for copy in range(len(out)):
        for i in range(len(places)):
            # A stretch of the vectors stays in the cache while it is filled, four lanes at a time.
            for start in range(0, source.shape[2], _STRETCH):
                given, filled = source[copy, :, start : start + _STRETCH], out[copy, i, start:]
                for lane in range(0, LANES, 4):
                    a, b = given[places[i, lane]], given[places[i, lane + 1]]
                    c, d = given[places[i, lane + 2]], given[places[i, lane + 3]]
                    for k in range(len(a)):
                        filled[k, lane], filled[k, lane + 1] = a[k], b[k]
                        filled[k, lane + 2], filled[k, lane + 3] = c[k], d[k]
            for lane in range(LANES):  # an idle one has copied the last item, as -1 does
                for k in range(source.shape[2] if places[i, lane] < 0 else 0):
                    out[copy, i, k, lane] = 0


@kernel
def _scatter(out: np.ndarray, source: np.ndarray, places: np.ndarray) -> None:
    for i in range(len(places)):
        for lane in range(LANES):
            place = places[i, lane]
            if place >= 0:
                for k in range(out.shape[1]):
                    out[place, k] = source[i, k, lane]
