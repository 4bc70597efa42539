"""`inference.laplace` for blocks of heads. A block stays in the cache through all its steps."""

import numpy as np

from ldr.inference.kernels.cpu import likelihoods as f
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.algebra import (
    combine_rows,
    dot,
    factorise,
    half_solve,
    substitute_back,
)
from ldr.inference.kernels.cpu.jit import kernel
from ldr.inference.kernels.cpu.lanes import across, vectors, zero
from ldr.inference.kernels.cpu.newton import Blocks, newton_step
from ldr.inference.laplace import MOST_STEPS, TOLERANCE
from ldr.inference.line_search import LENGTHS

_UNIT_CURVATURE, _TILT = at.SPARE, at.SPARE + 1


def solve(likelihood: f.CompiledLikelihood, blocks: Blocks, steps: int | None) -> None:
    """Fill in the solution of the `blocks`, after so many steps or, given `None`, converged."""
    lengths = np.array(LENGTHS, blocks.design.dtype)
    _solve(likelihood, blocks, lengths, steps or MOST_STEPS + 1, steps is None, TOLERANCE)


@kernel
def _solve(
    likelihood: f.CompiledLikelihood,
    blocks: Blocks,
    lengths: np.ndarray,
    most_steps: int,
    converging: bool,
    tolerance: float,
) -> None:
    spread, quadratic = blocks.spread, f.is_quadratic(likelihood)
    for block in range(len(blocks.design)):
        targets, design = vectors(blocks.targets)[block], vectors(blocks.design)[block]
        gradient, factor = vectors(blocks.gradient)[block], vectors(blocks.factor)[block]
        by_row, by_weight = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block]
        z, variance, curvature = by_row[at.LOGIT], by_row[at.VARIANCE], by_row[at.CURVATURE]
        unit_curvature, tilt = by_row[_UNIT_CURVATURE], by_row[_TILT]
        u, shift = by_weight[at.MEAN], by_weight[at.DIRECTION]
        rows, size = design.shape
        for k in range(size):
            u[k] = 0.0
        for j in range(rows):
            z[j], variance[j] = vectors(blocks.offset)[block, j], zero(z)
        if f.guesses(likelihood):
            at.first_guess(likelihood, blocks, block)

        logdet = gain = zero(z)
        step, steps = 0, 2 if quadratic else most_steps
        while step < steps:
            for j in range(rows):
                row = targets[j]
                by_row[at.RESIDUAL, j] = row[at.WEIGHT] * f.residual(likelihood, z[j], row)
                unit_curvature[j] = f.curvature(likelihood, z[j], row)
                curvature[j] = row[at.WEIGHT] * unit_curvature[j]
                tilt[j] = row[at.WEIGHT] * f.curvature_slope(likelihood, z[j], row)
            if step == 0 or not quadratic:
                logdet = factorise(factor, design, curvature, spread, gradient)
            gain = newton_step(likelihood, blocks, block, lengths, zero(z) + 1.0)
            step += 1
            if converging and not any(gain > tolerance):
                steps = min(steps, step + 1)

        log_likelihood, fit = zero(z), by_row[at.WEIGHT_GRADIENT]
        for j in range(rows):
            fit[j] = f.log_prob(likelihood, z[j], targets[j])
            log_likelihood += targets[j, at.WEIGHT] * fit[j]
        totals = vectors(blocks.totals)[block]
        totals[at.EVIDENCE] = across(log_likelihood, spread) - 0.5 * (dot(u, u) + logdet)
        totals[at.LAST_GAIN], totals[at.LOGDET] = 0.5 * gain, logdet
        if not blocks.with_gradient:
            continue

        half_solve(gradient, variance, design, factor)
        substitute_back(gradient, factor)
        if quadratic:  # the curvature does not move with the mode
            for k in range(size):
                shift[k] = 0.0
        else:
            for j in range(rows):
                tilt[j] *= -0.5 * variance[j]
            combine_rows(shift, tilt, gradient, spread)
        for j in range(rows):
            row, bend = targets[j], curvature[j]
            moved = zero(z) if quadratic else dot(design[j], shift)
            unit_residual = f.residual(likelihood, z[j], row)
            residual = row[at.WEIGHT] * unit_residual
            pull = residual + tilt[j] - bend * moved
            by_row[at.OFFSET_GRADIENT, j], by_row[at.CHANGE, j] = pull, moved
            by_row[at.WEIGHT_GRADIENT, j] = (
                fit[j] - 0.5 * variance[j] * unit_curvature[j] + unit_residual * moved
            )
            for k in range(size):
                gradient[j, k] = pull * u[k] + residual * shift[k] - bend * gradient[j, k]
