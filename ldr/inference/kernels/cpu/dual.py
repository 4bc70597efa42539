"""Heads with fewer rows than weights, solved in the span of their rows.

With PP' = CC' and Q = C^-1 P, the square design C poses the same regression as P = CQ. Its mean
and its gradient's rows are those of P once they are multiplied by Q.
"""

import numpy as np

from ldr.inference.kernels.cpu.algebra import cholesky, dot, factorise, multiply, substitute
from ldr.inference.kernels.cpu.jit import kernel
from ldr.inference.kernels.cpu.lanes import vectors
from ldr.inference.kernels.cpu.newton import CURVATURE, MEAN, Blocks


@kernel
def compress(designs: np.ndarray, squares: np.ndarray, bases: np.ndarray, epsilon: float) -> None:
    """Writes each block's C to `squares`, and its Q' to `bases`."""
    for block in range(len(designs)):
        design, square = vectors(designs)[block], vectors(squares)[block]
        basis = vectors(bases)[block]
        rows, size = design.shape
        multiply(square, design, design)
        for j in range(rows):
            # Repeated rows make PP' singular, so its diagonal grows by as much as rounding can.
            square[j, j] = square[j, j] * (1 + (rows + size) * epsilon) + epsilon**2
            for k in range(size):
                basis[k, j] = design[j, k]
        cholesky(square)
        substitute(basis, square)
        for j in range(rows):
            square[j, j] = 1.0 / square[j, j]
            for k in range(j + 1, rows):
                square[j, k] = 0.0


@kernel
def expand(small: Blocks, bases: np.ndarray, full: Blocks) -> None:
    """Writes the mean and the design's gradient in the original weights."""
    for block in range(len(bases)):
        basis = vectors(bases)[block]
        multiply(vectors(full.gradient)[block], vectors(small.gradient)[block], basis)
        mean, coordinates = (
            vectors(full.by_weight)[block, MEAN],
            vectors(small.by_weight)[block, MEAN],
        )
        for k in range(len(mean)):
            mean[k] = dot(basis[k], coordinates)


@kernel
def factorise_in_full(full: Blocks) -> None:
    """Writes the factor in the original weights, from the curvatures that were found."""
    for block in range(len(full.design)):
        curvature, scratch = vectors(full.by_row)[block, CURVATURE], vectors(full.gradient)[block]
        factorise(vectors(full.factor)[block], vectors(full.design)[block], curvature, 1, scratch)
