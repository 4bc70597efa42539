"""What the solvers' kernels share: their arrays, and the step of a head's mean."""

import math
from typing import NamedTuple

import numpy as np

from ldr.inference.kernels.cpu import likelihoods as f
from ldr.inference.kernels.cpu.algebra import combine_rows, dot, factorise, solve, substitute_back
from ldr.inference.kernels.cpu.jit import helper
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, across, converted, vectors, where, zero

VALUE, WEIGHT = 0, 1
"""A row's targets are its value, its weight, and any extras."""

# The entries of `by_row`, `by_weight` and `totals`. Those from SPARE on are each solver's own.
BY_ROW, BY_WEIGHT, TOTALS = 10, 3, 5
CURVATURE, OFFSET_GRADIENT, WEIGHT_GRADIENT, LOGIT, VARIANCE, RESIDUAL, CHANGE, SPARE = range(8)
LOGITS = LOGIT, VARIANCE, CHANGE
"""Where a solver leaves the fields of `regression.Logits`."""
MEAN, SLOPE, DIRECTION = range(BY_WEIGHT)
EVIDENCE, LAST_GAIN, LOGDET, NOISE_MEAN, NOISE_VARIANCE = range(TOTALS)


class Blocks(NamedTuple):
    """A regression and its solution, as arrays of vectors whose first axis runs over blocks."""

    targets: np.ndarray
    """[blocks, m, 2 + extras]"""
    offset: np.ndarray
    """[blocks, m]"""
    design: np.ndarray
    """[blocks, m, n]"""
    gradient: np.ndarray
    """With respect to the design. Until the end, it is scratch."""
    factor: np.ndarray
    """[blocks, n, n]"""
    by_row: np.ndarray
    """[blocks, BY_ROW, m]"""
    by_weight: np.ndarray
    """[blocks, BY_WEIGHT, n]"""
    totals: np.ndarray
    """[blocks, TOTALS]"""
    lengths: np.ndarray
    """The line search's, as plain numbers. Quadrature is done in their precision."""
    rises: np.ndarray
    """[lengths]: the line search's scratch."""
    spread: int
    with_gradient: bool
    """Whether the evidence's gradients are wanted. A head that is to be saved needs none."""


@helper
def newton_step(
    likelihood: f.CompiledLikelihood, blocks: Blocks, block: int, lengths: np.ndarray, moving: Lanes
) -> Lanes:
    """Moves the mean and the logits in the lanes where `moving` is one, given the residuals.

    Returns the slope along the direction, which is twice what a full step stood to gain.
    """
    design, factor = vectors(blocks.design)[block], vectors(blocks.factor)[block]
    by_row, by_weight = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block]
    z, change = by_row[LOGIT], by_row[CHANGE]
    u, slope, direction = by_weight[MEAN], by_weight[SLOPE], by_weight[DIRECTION]

    combine_rows(slope, by_row[RESIDUAL], design, blocks.spread)
    for k in range(len(u)):
        slope[k] -= u[k]
    solve(direction, slope, factor)
    for j in range(len(z)):
        change[j] = dot(design[j], direction)

    gain, length, radius = dot(slope, direction), moving, f.trust_radius(likelihood)
    if radius < math.inf:
        _shorten(vectors(blocks.targets)[block], direction, change, radius, blocks.spread)
    if not f.is_quadratic(likelihood):
        rises = vectors(blocks.rises)
        _rises(likelihood, vectors(blocks.targets)[block], by_row, lengths, rises)
        length *= best_length(
            rises, lengths, blocks.spread, dot(u, direction), dot(direction, direction)
        )
    for k in range(len(u)):
        u[k] += length * direction[k]
    for j in range(len(z)):
        z[j] += length * change[j]
    return gain


@helper
def first_guess(likelihood: f.CompiledLikelihood, blocks: Blocks, block: int) -> None:
    """As `laplace.first_guess`, where the mean is zero and the logits are the offsets."""
    targets, design = vectors(blocks.targets)[block], vectors(blocks.design)[block]
    by_row, by_weight = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block]
    z, curvature, factor = by_row[LOGIT], by_row[CURVATURE], vectors(blocks.factor)[block]
    for j in range(len(z)):
        row = targets[j]
        guess = f.guess(likelihood, z[j], row)
        curvature[j] = row[WEIGHT] * f.curvature(likelihood, guess, row)
        residual = row[WEIGHT] * f.residual(likelihood, guess, row)
        by_row[RESIDUAL, j] = residual + curvature[j] * (guess - z[j])
    factorise(factor, design, curvature, blocks.spread, vectors(blocks.gradient)[block])
    combine_rows(by_weight[SLOPE], by_row[RESIDUAL], design, blocks.spread)
    solve(by_weight[MEAN], by_weight[SLOPE], factor)
    for j in range(len(z)):
        z[j] += dot(design[j], by_weight[MEAN])


@helper
def gradient_at_fixed_posterior(blocks: Blocks, block: int, curvature: Vectors) -> None:
    """dE/dp = r u - W H^-1 p, where `half_solve` has left L^-1 p in the gradient."""
    gradient, u = vectors(blocks.gradient)[block], vectors(blocks.by_weight)[block, MEAN]
    substitute_back(gradient, vectors(blocks.factor)[block])
    for j in range(len(gradient)):
        residual, bend = vectors(blocks.by_row)[block, OFFSET_GRADIENT, j], curvature[j]
        for k in range(len(u)):
            gradient[j, k] = residual * u[k] - bend * gradient[j, k]


@helper
def _shorten(
    targets: Vectors, direction: Vectors, change: Vectors, radius: float, spread: int
) -> None:
    """As `line_search.trusted`, in place."""
    powers = zero(change)
    for j in range(len(change)):
        square = where(targets[j, WEIGHT] > 0.0, change[j] * change[j], 0.0)
        powers += (square * square) * (square * square)
    share = radius / max(math.sqrt(math.sqrt(math.sqrt(across(powers, spread)))), radius)
    for k in range(len(direction)):
        direction[k] *= share
    for j in range(len(change)):
        change[j] *= share


@helper
def _rises(
    likelihood: f.CompiledLikelihood,
    targets: Vectors,
    by_row: Vectors,
    lengths: np.ndarray,
    rises: Vectors,
) -> None:
    """The log likelihood's slope along the direction, at each trial length.

    Its change from the start is taken in the precision of the `lengths`.
    """
    for i in range(len(lengths)):
        rises[i] = 0.0
    for j in range(len(targets)):
        row, z, variance = targets[j], by_row[LOGIT, j], by_row[VARIANCE, j]
        change = by_row[CHANGE, j]
        start, way = converted(z, lengths), converted(change, lengths)
        width = converted(variance, lengths)
        here = f.residual(likelihood, f.plug_in(likelihood, start, width), row)
        pull, gain = change * by_row[RESIDUAL, j], change * row[WEIGHT]
        for i in range(len(lengths)):
            point = f.plug_in(likelihood, start + lengths[i] * way, width)
            rises[i] += gain * (f.residual(likelihood, point, row) - here) + pull


@helper
def best_length(
    rises: Vectors, lengths: np.ndarray, spread: int, pull: Lanes, stiffness: Lanes
) -> Lanes:
    """As `line_search.best_length`. The prior's slope at length a is -(pull + a stiffness)."""
    best, near = zero(rises), across(rises[0], spread) - pull - lengths[0] * stiffness
    for i in range(1, len(lengths)):
        far = across(rises[i], spread) - pull - lengths[i] * stiffness
        root = lengths[i - 1] + (lengths[i] - lengths[i - 1]) * near / abs(near - far)
        root = min(min(root, lengths[i]), 2 * lengths[i - 1])
        best, near = max(best, where(near > 0.0, root, 0.0)), far
    return best
