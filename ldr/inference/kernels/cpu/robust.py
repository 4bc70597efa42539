"""`inference.robust` for blocks of heads. A block stays in the cache through all its steps."""

import math

import numpy as np

from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.algebra import combine_rows, dot, factorise, half_solve
from ldr.inference.kernels.cpu.algebra import solve as solve_system
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, across, vectors, where, zero
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.robust import LARGEST_NOISE_STEP, MOST_STEPS, NOISE_STEPS, TOLERANCE

_CENTRE, _SPREAD, _FREEDOM, _ROUNDING = range(2, 6)  # a row's targets, as in `student.Noise`
_BEST = at.SPARE  # the weight that a row's latest residual asks for

Prior = tuple[Lanes, Lanes, Lanes, Lanes]
"""A task's weighted rows; its log precision's centre; 2 / that one's variance; and the freedom."""


def solve(blocks: Blocks, steps: int | None) -> None:
    """Fill in the solution of the `blocks`, after so many steps or, given `None`, converged."""
    _solve(blocks, steps or MOST_STEPS, -1.0 if steps else TOLERANCE)


@helper
def _prior(targets: Vectors, spread: int) -> Prior:
    """Every row repeats its task's, but a lane may have no rows."""
    rows = centre = deviation = freedom = zero(targets)
    for j in range(len(targets)):
        weight = targets[j, at.WEIGHT]
        rows, centre = rows + weight, centre + weight * targets[j, _CENTRE]
        deviation += weight * targets[j, _SPREAD]
        freedom += weight * targets[j, _FREEDOM]
    rows = across(rows, spread)
    share = where(rows > 0.0, 1.0 / rows, 0.0)
    deviation = where(rows > 0.0, share * across(deviation, spread), 1.0)
    freedom = where(rows > 0.0, share * across(freedom, spread), 1.0)
    return rows, share * across(centre, spread), 2.0 / (deviation * deviation), freedom


@helper
def _fit_head(blocks: Blocks, block: int) -> Lanes:
    """Weighted least squares, as a step from the last mean. Returns the log determinant."""
    targets, design = vectors(blocks.targets)[block], vectors(blocks.design)[block]
    gradient, factor = vectors(blocks.gradient)[block], vectors(blocks.factor)[block]
    by_row, by_weight = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block]
    u, slope, direction = by_weight[at.MEAN], by_weight[at.SLOPE], by_weight[at.DIRECTION]
    z, weight = by_row[at.LOGIT], by_row[at.CURVATURE]
    logdet = factorise(factor, design, weight, blocks.spread, gradient)
    half_solve(gradient, by_row[at.VARIANCE], design, factor)
    for j in range(len(z)):
        by_row[at.RESIDUAL, j] = weight[j] * (targets[j, at.VALUE] - z[j])
    combine_rows(slope, by_row[at.RESIDUAL], design, blocks.spread)
    for k in range(len(u)):
        slope[k] -= u[k]
    solve_system(direction, slope, factor)
    for k in range(len(u)):
        u[k] += direction[k]
    for j in range(len(z)):
        z[j] += dot(design[j], direction)
    return logdet


@helper
def _reweigh(
    targets: Vectors, by_row: Vectors, prior: Prior, level: Lanes, spread: int
) -> tuple[Lanes, Lanes]:
    """As `robust._reweigh`. It writes the best weights, and returns the level and the variance."""
    rows, centre, stiffness, freedom = prior
    earlier, half_variance = math.exp(centre + level), level
    inverse = 1.0 / (freedom + 1.0)
    for step in range(NOISE_STEPS + 1):
        precision = math.exp(centre + level)
        explained = left = bend = zero(by_row)
        for j in range(len(targets)):
            weight, residual = targets[j, at.WEIGHT], targets[j, at.VALUE] - by_row[at.LOGIT, j]
            square = precision * (residual * residual + targets[j, _ROUNDING])
            leverage = earlier * by_row[at.VARIANCE, j]
            share = (freedom + 1.0) / (freedom + leverage + square)
            misfit = share * square
            explained, left = explained + weight * share * leverage, left + weight * misfit
            bend += weight * misfit * (1.0 - misfit * inverse)
            by_row[_BEST, j] = weight * precision * share
        explained, left = across(explained, spread), across(left, spread)
        half_variance = 1.0 / (stiffness + explained + left)
        if step == NOISE_STEPS:
            break
        slope = rows - explained - left - stiffness * (level - half_variance)
        bend = across(bend, spread) * (1.0 + stiffness * half_variance * half_variance)
        change = math.log(max(1.0 + slope / (left + stiffness), 0.01))
        change *= min((left + stiffness) / (bend + stiffness), 2.0)
        level += max(min(change, LARGEST_NOISE_STEP), -LARGEST_NOISE_STEP)
    return level, 2.0 * half_variance


@kernel
def _solve(blocks: Blocks, most_steps: int, tolerance: float) -> None:
    spread = blocks.spread
    for block in range(len(blocks.design)):
        targets, design = vectors(blocks.targets)[block], vectors(blocks.design)[block]
        by_row, u = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block, at.MEAN]
        z, variance, weight = by_row[at.LOGIT], by_row[at.VARIANCE], by_row[at.CURVATURE]
        prior = _prior(targets, spread)
        rows, centre, stiffness, freedom = prior
        precision = math.exp(centre)
        for k in range(len(u)):
            u[k] = 0.0
        for j in range(len(z)):
            z[j] = vectors(blocks.offset)[block, j]
            residual = targets[j, at.VALUE] - z[j]
            surprise = residual * residual / (dot(design[j], design[j]) + 1.0 / precision)
            weight[j] = targets[j, at.WEIGHT] * precision * (freedom + 1.0) / (freedom + surprise)

        level = best = uncertainty = logdet = gain = zero(u)
        for step in range(1, most_steps + 1):
            logdet = _fit_head(blocks, block)
            best, uncertainty = _reweigh(targets, by_row, prior, level, spread)
            gain = zero(u)
            for j in range(len(z)):
                gap, residual = by_row[_BEST, j] - weight[j], targets[j, at.VALUE] - z[j]
                gain += gap * gap * variance[j] * (residual * residual + 0.5 * variance[j])
            gain = 0.5 * (across(gain, spread) + (best - level) * (best - level) / uncertainty)
            moving = gain > tolerance
            if step == most_steps or not any(moving):
                break
            level = where(moving, best, level)
            for j in range(len(z)):
                weight[j] = where(moving, by_row[_BEST, j], weight[j])

        mean, precision, by_rows = best - 0.5 * uncertainty, math.exp(centre + best), zero(u)
        for j in range(len(z)):
            residual = targets[j, at.VALUE] - z[j]
            square = residual * residual + variance[j]
            misfit = math.log(1.0 + precision * (square + targets[j, _ROUNDING]) / freedom)
            by_rows += weight[j] * variance[j] - targets[j, at.WEIGHT] * (freedom + 1.0) * misfit
            by_row[at.OFFSET_GRADIENT, j] = weight[j] * residual
            by_row[at.WEIGHT_GRADIENT, j] = -0.5 * square
        whitened, ratio = mean * math.sqrt(0.5 * stiffness), 0.5 * stiffness * uncertainty
        divergence = whitened * whitened + ratio - 1.0 - math.log(ratio) + dot(u, u) + logdet
        totals = vectors(blocks.totals)[block]
        totals[at.EVIDENCE] = 0.5 * (across(by_rows, spread) + rows * (centre + mean) - divergence)
        totals[at.LAST_GAIN], totals[at.LOGDET] = gain, logdet
        totals[at.NOISE_MEAN], totals[at.NOISE_VARIANCE] = whitened, ratio
        if blocks.with_gradient:
            at.gradient_at_fixed_posterior(blocks, block, weight)


@kernel
def noise_gradient(blocks: Blocks, out: np.ndarray) -> None:
    """Of `robust.expected_log_joint`. A task's rows share its gradient by their weights."""
    for block in range(len(out)):
        targets, by_row = vectors(blocks.targets)[block], vectors(blocks.by_row)[block]
        rows, centre, stiffness, freedom = _prior(targets, blocks.spread)
        totals, inverse = vectors(blocks.totals)[block], math.sqrt(0.5 * stiffness)
        mean, variance = totals[at.NOISE_MEAN], totals[at.NOISE_VARIANCE]
        precision = math.exp(centre + mean / inverse + variance / stiffness)
        share = where(rows > 0.0, inverse / rows, 0.0)
        for j in range(len(targets)):
            weight, slopes = targets[j, at.WEIGHT], vectors(out)[block, j]
            residual = targets[j, at.VALUE] - by_row[at.LOGIT, j]
            square = residual * residual + by_row[at.VARIANCE, j] + targets[j, _ROUNDING]
            ratio = precision * square / freedom
            relief = (1.0 + 1.0 / freedom) * ratio / (1.0 + ratio)
            slopes[0] = weight * share * mean
            slopes[1] = weight * share * (mean * mean + variance - 1.0)
            slopes[2], slopes[3] = 0.5 * weight * (relief - math.log(1.0 + ratio)), zero(by_row)
