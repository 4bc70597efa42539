"""Dense linear algebra on a block of heads, one in each lane.

A `factor` is the lower Cholesky factor L of a matrix H, with its diagonal inverted. A head whose
rows are dealt out to `spread` lanes has a copy of its factor in each.
"""

import math

from ldr.inference.kernels.cpu.jit import helper
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, across, zero
from ldr.inference.kernels.cpu.tiles import set_tile, substitute_tile, subtract_tile, tile_side

_PIVOTS_A_LOG = 4  # a logarithm is slow, and a product of more could underflow


@helper
def dot(left: Vectors, right: Vectors) -> Lanes:
    """The inner product in each lane."""
    result = zero(left)
    for i in range(len(left)):
        result += left[i] * right[i]
    return result


@helper
def multiply(out: Vectors, left: Vectors, right: Vectors) -> None:
    """out = left @ right.T, for as many rows and columns as `out` has."""
    for i in range(0, out.shape[0], tile_side(left)):
        for j in range(0, out.shape[1], tile_side(left)):
            set_tile(out, left, right, i, j, right.shape[1])


@helper
def combine_rows(out: Vectors, weights: Vectors, matrix: Vectors, spread: int) -> None:
    """out = weights @ matrix."""
    for k in range(len(out)):
        result = zero(out)
        for j in range(len(weights)):
            result += weights[j] * matrix[j, k]
        out[k] = across(result, spread)


@helper
def cholesky(factor: Vectors) -> None:
    """In place, from the lower triangle. Where that fails, the last entry is NaN."""
    size, side = len(factor), tile_side(factor)
    for j in range(0, size, side):
        subtract_tile(factor, factor, factor, j, j, j)
        for row in range(j, min(j + side, size)):
            for column in range(j, row + 1):
                entry = factor[row, column]
                for k in range(j, column):
                    entry -= factor[row, k] * factor[column, k]
                if column < row:
                    factor[row, column] = entry * factor[column, column]
                else:
                    factor[row, row] = 1.0 / math.sqrt(entry)
        for i in range(j + side, size, side):
            substitute_tile(factor, factor, factor, i, j, j)


@helper
def factorise(
    factor: Vectors, design: Vectors, curvature: Vectors, spread: int, scratch: Vectors
) -> Lanes:
    """Factorises H = I + P'WP, and returns its log determinant."""
    (rows, size), side = design.shape, tile_side(design)
    for j in range(rows):
        weight = curvature[j]
        for k in range(size):
            scratch[j, k] = weight * design[j, k]
    for i in range(0, size, side):
        for j in range(0, i + 1, side):
            set_tile(factor, scratch.T, design.T, i, j, rows)
    for i in range(size):
        for j in range(i + 1 if spread > 1 else 0):
            factor[i, j] = across(factor[i, j], spread)
        factor[i, i] += 1.0
    cholesky(factor)
    logdet = zero(factor)
    for first in range(0, size, _PIVOTS_A_LOG):
        product = factor[first, first]
        for i in range(first + 1, min(first + _PIVOTS_A_LOG, size)):
            product *= factor[i, i]
        logdet -= 2.0 * math.log(product)
    return logdet


@helper
def substitute(rows: Vectors, factor: Vectors) -> None:
    """Replaces each row p with L^-1 p."""
    for j in range(0, rows.shape[1], tile_side(rows)):
        for i in range(0, len(rows), tile_side(rows)):
            substitute_tile(rows, rows, factor, i, j, j)


@helper
def substitute_back(rows: Vectors, factor: Vectors) -> None:
    """Replaces each row p with L^-T p. Read backward, the transpose is lower triangular again."""
    backward, transposed = rows[:, ::-1], factor.T[::-1, ::-1]
    for j in range(0, rows.shape[1], tile_side(rows)):
        for i in range(0, len(rows), tile_side(rows)):
            substitute_tile(backward, backward, transposed, i, j, j)


@helper
def half_solve(half: Vectors, variance: Vectors, design: Vectors, factor: Vectors) -> None:
    """For each row p of the design: L^-1 p, and its squared length p'H^-1 p."""
    for j in range(len(design)):
        for k in range(design.shape[1]):
            half[j, k] = design[j, k]
    substitute(half, factor)
    for j in range(len(design)):
        variance[j] = dot(half[j], half[j])


@helper
def solve(out: Vectors, vector: Vectors, factor: Vectors) -> None:
    """out = H^-1 vector."""
    size = len(out)
    for i in range(size):
        entry = vector[i]
        for k in range(i):
            entry -= factor[i, k] * out[k]
        out[i] = entry * factor[i, i]
    for i in range(size - 1, -1, -1):
        entry = out[i] * factor[i, i]
        out[i] = entry
        for k in range(i):
            out[k] -= factor[i, k] * entry
