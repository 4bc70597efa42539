"""One head's rows, read a tile at a time, and the algebra on a tile.

Rows and weights are padded with zeros, which change nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Head(NamedTuple):
    """Where a `Regression` lies in memory, and which part of it is this program's."""

    offset: tl.tensor
    weight: tl.tensor
    targets: tl.tuple
    """The value and the extras."""
    design: tl.tensor
    number: tl.tensor
    rows: tl.tensor
    size: tl.tensor
    row: tl.tensor
    column: tl.tensor
    """The indices within a tile."""


class Tile(NamedTuple):
    """Some of a head's rows."""

    at: tl.tensor
    """Their places in anything that is [heads, rows]. Padding repeats the last."""
    real: tl.tensor
    offset: tl.tensor
    weight: tl.tensor
    targets: tl.tuple
    design: tl.tensor


@triton.jit
def read(head: Head, start: tl.tensor) -> Tile:
    """The tile that begins at this row. The compiler leaves out whatever is not used."""
    real = start + head.row < head.rows
    at = head.number * head.rows + tl.minimum(start + head.row, head.rows - 1)
    entries, inside = _entries(head, at, real)
    return Tile(
        at,
        real,
        tl.load(head.offset + at),
        tl.load(head.weight + at, real, 0.0),
        [tl.load(target + at) for target in head.targets],
        tl.load(head.design + entries, inside, 0.0),
    )


@triton.jit
def write_rows(pointer: tl.tensor, head: Head, tile: Tile, matrix: tl.tensor) -> None:
    """Into something that is shaped like the design."""
    entries, inside = _entries(head, tile.at, tile.real)
    tl.store(pointer + entries, matrix, inside)


@triton.jit
def _entries(head: Head, at: tl.tensor, real: tl.tensor) -> tl.tuple:
    column = head.column[None, :]
    return at[:, None] * head.size + column, real[:, None] & (column < head.size)


@triton.jit
def zeros(head: Head, shape: tl.tuple) -> tl.tensor:
    """In the problem's precision."""
    return tl.zeros(shape, head.design.dtype.element_ty)


@triton.jit
def matvec(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """The matrix times the vector."""
    return tl.sum(matrix * vector[None, :], 1)


@triton.jit
def vecmat(vector: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """The vector times the matrix."""
    return tl.sum(vector[:, None] * matrix, 0)


@triton.jit
def across(tile: Tile) -> tl.tuple:
    """The targets, for formulas that take several points in each row."""
    return [target[:, None] for target in tile.targets]


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three TF32 products are as exact as one in float32. A single one would not factorise."""
    if left.dtype == tl.float32:
        result = tl.dot(left, right, input_precision="tf32x3")
    else:
        result = tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)
    return result


@triton.jit
def gram(tile: Tile, curvature: tl.tensor) -> tl.tensor:
    """P'WP."""
    return product(tl.trans(tile.design * curvature[:, None]), tile.design)


@triton.jit
def invert(head: Head, matrix: tl.tensor) -> tl.tuple:
    """The inverse and log determinant of H = I + `matrix`, by the sweep operator.

    Sweeping every pivot turns H into -H^-1, and the pivots multiply to the determinant.
    """
    index = head.column
    row, column = index[:, None], index[None, :]
    matrix = tl.where(row == column, matrix + 1, matrix)
    pivots = tl.full(index.shape, 1.0, matrix.dtype)
    for k in range(head.size):
        down = tl.sum(tl.where(column == k, matrix, 0.0), 1)
        along = tl.sum(tl.where(row == k, matrix, 0.0), 0)
        pivot = tl.sum(tl.where(index == k, along, 0.0))
        pivots = tl.where(index == k, pivot, pivots)
        down = tl.where(index == k, -1.0, down) * (1 / pivot)
        along = tl.where(index == k, -1.0, along)
        matrix = tl.where((row == k) | (column == k), 0.0, matrix) - down[:, None] * along[None, :]
    return -matrix, tl.sum(tl.log(pivots))
