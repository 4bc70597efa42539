"""`inference.softmax` for blocks of tasks. The blocks of one class all precede the next class's."""

import math

import numpy as np

from ldr.inference import softmax
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.algebra import combine_rows, dot, factorise, half_solve
from ldr.inference.kernels.cpu.algebra import solve as solve_system
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, across, empty, vectors, where, zero
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.line_search import LENGTHS
from ldr.inference.softmax import FLATTENING, MOST_STEPS, TINY, TOLERANCE

_BEST, _SHIFT = at.SPARE, at.SPARE + 1  # the averaged curvature; what the plug-in residual lacks


def solve(classes: int, laplace: bool, blocks: Blocks, steps: int | None) -> None:
    """Fill in the solution of the `blocks`, after so many steps or, given `None`, converged."""
    at_mode, dtype = laplace and steps is None, blocks.design.dtype
    cloud = softmax.cloud(classes, steps is None, at_mode).astype(dtype)
    scratch, lengths = empty(2, classes, dtype=dtype), np.array(LENGTHS, dtype)
    limits = steps or MOST_STEPS, -math.inf if steps else TOLERANCE
    _solve(blocks, cloud, scratch, lengths, *limits, float(not at_mode))


@helper
def _normalise(x: Vectors) -> Lanes:
    """Replaces logits with their softmax, and returns their log-sum-exp."""
    largest, total = x[0], zero(x)
    for k in range(1, len(x)):
        largest = max(largest, x[k])
    for k in range(len(x)):
        x[k] = math.exp(x[k] - largest)
        total += x[k]
    share = 1.0 / total
    for k in range(len(x)):
        x[k] *= share
    return largest + math.log(total)


@helper
def _average(targets: Vectors, by_row: Vectors, cloud: np.ndarray, scratch: Vectors) -> None:
    """Averages f, r and W over each row's logits. The first axis of the arrays is the class."""
    (points, classes), x, deviation = cloud.shape, scratch[0], scratch[1]
    for j in range(targets.shape[1]):
        normaliser = zero(x)
        for k in range(classes):
            deviation[k] = math.sqrt(by_row[k, at.VARIANCE, j])
            by_row[k, at.OFFSET_GRADIENT, j] = by_row[k, _BEST, j] = zero(x)
        for point in range(points):
            for k in range(classes):
                x[k] = by_row[k, at.LOGIT, j] + cloud[point, k] * deviation[k]
            normaliser += _normalise(x)
            for k in range(classes):
                by_row[k, at.OFFSET_GRADIENT, j] += x[k]
                by_row[k, _BEST, j] += x[k] * (1.0 - x[k])
        share, weight = 1.0 / points, targets[0, j, at.WEIGHT]
        for k in range(classes):
            value, chance = targets[k, j, at.VALUE], share * by_row[k, at.OFFSET_GRADIENT, j]
            by_row[k, at.WEIGHT_GRADIENT, j] = value * (by_row[k, at.LOGIT, j] - share * normaliser)
            by_row[k, at.OFFSET_GRADIENT, j] = weight * (value - chance)
            by_row[k, _BEST, j] *= weight * share


@helper
def _cooling(by_row: Vectors, j: int, flattening: float) -> Lanes:
    variance = total = zero(by_row)
    for k in range(len(by_row)):
        weight = by_row[k, at.CURVATURE, j] + TINY
        variance, total = variance + weight * by_row[k, at.VARIANCE, j], total + weight
    return 1.0 / math.sqrt(1.0 + flattening * variance / total)


@helper
def _plug_in(
    targets: Vectors,
    by_row: Vectors,
    x: Vectors,
    flattening: float,
    out: int,
    base: int,
    sign: float,
) -> None:
    """Sets the entry `out` of each row to its entry `base` plus sign times the plug-in residual."""
    for j in range(targets.shape[1]):
        cooling = _cooling(by_row, j, flattening)
        for k in range(len(x)):
            x[k] = cooling * by_row[k, at.LOGIT, j]
        _normalise(x)
        for k in range(len(x)):
            residual = targets[k, j, at.WEIGHT] * (targets[k, j, at.VALUE] - x[k])
            by_row[k, out, j] = by_row[k, base, j] + sign * residual


@helper
def _rises(
    targets: Vectors,
    by_row: Vectors,
    x: Vectors,
    flattening: float,
    lengths: np.ndarray,
    rises: Vectors,
) -> None:
    """The log likelihood's slope along the direction, at each trial length."""
    for i in range(len(lengths)):
        rises[i] = 0.0
    for j in range(targets.shape[1]):
        cooling, weight = _cooling(by_row, j, flattening), targets[0, j, at.WEIGHT]
        for i in range(len(lengths)):
            for k in range(len(x)):
                x[k] = cooling * (by_row[k, at.LOGIT, j] + lengths[i] * by_row[k, at.CHANGE, j])
            _normalise(x)
            for k in range(len(x)):
                residual = weight * (targets[k, j, at.VALUE] - x[k]) + by_row[k, _SHIFT, j]
                rises[i] += by_row[k, at.CHANGE, j] * residual


@helper
def _alike(designs: Vectors, spread: int) -> Lanes:
    """One where all of a task's heads have the same design, and otherwise zero."""
    distance = zero(designs)
    for k in range(1, len(designs)):
        for j in range(designs.shape[1]):
            for i in range(designs.shape[2]):
                distance += abs(designs[k, j, i] - designs[0, j, i])
    return where(across(distance, spread) > 0.0, zero(designs), 1.0)


@helper
def _direct(designs: Vectors, by_row: Vectors, by_weight: Vectors, alike: Lanes) -> None:
    """Centres the heads' directions where they are `alike`, and finds the logits' changes."""
    classes = len(designs)
    for i in range(designs.shape[2]):
        common = zero(designs)
        for k in range(classes):
            common += by_weight[k, at.DIRECTION, i]
        for k in range(classes):
            by_weight[k, at.DIRECTION, i] -= alike * common * (1.0 / classes)
    for k in range(classes):
        for j in range(designs.shape[1]):
            by_row[k, at.CHANGE, j] = dot(designs[k][j], by_weight[k][at.DIRECTION])


@kernel
def _solve(
    blocks: Blocks,
    cloud: np.ndarray,
    scratch: np.ndarray,
    lengths: np.ndarray,
    most_steps: int,
    tolerance: float,
    averaging: float,
) -> None:
    classes, spread, x = cloud.shape[1], blocks.spread, vectors(scratch)[0]
    count, inflation = len(blocks.design) // classes, classes / (classes - 1)
    flattening, rises = FLATTENING * averaging, vectors(blocks.rises)
    for block in range(count):
        targets = vectors(blocks.targets)[block::count]
        designs = vectors(blocks.design)[block::count]
        by_row = vectors(blocks.by_row)[block::count]
        by_weight = vectors(blocks.by_weight)[block::count]
        totals, (_, rows, size) = vectors(blocks.totals)[block::count], designs.shape
        for k in range(classes):
            for i in range(size):
                by_weight[k, at.MEAN, i] = 0.0
            for j in range(rows):
                by_row[k, at.LOGIT, j] = vectors(blocks.offset)[block + k * count, j]
                by_row[k, at.VARIANCE, j] = dot(designs[k][j], designs[k][j])
                by_row[k, at.CURVATURE, j] = 0.0

        alike, one = _alike(designs, spread), zero(x) + 1.0
        rate, moving, elbo = one, one, -math.inf * one
        _average(targets, by_row, cloud, vectors(scratch))
        for _ in range(most_steps):
            _plug_in(targets, by_row, x, flattening, _SHIFT, at.OFFSET_GRADIENT, -1.0)
            reshaping = zero(x)
            for k in range(classes):
                head = block + k * count
                own, design = vectors(blocks.by_row)[head], vectors(blocks.design)[head]
                gradient, factor = vectors(blocks.gradient)[head], vectors(blocks.factor)[head]
                curvature, variance, gap = own[at.CURVATURE], own[at.VARIANCE], own[at.CHANGE]
                for j in range(rows):
                    gap[j] = inflation * own[_BEST, j] - curvature[j]
                    curvature[j] += rate * moving * gap[j]
                totals[k, at.LOGDET] = factorise(factor, design, curvature, spread, gradient)
                half_solve(gradient, variance, design, factor)
                for j in range(rows):
                    reshaping += (gap[j] * variance[j]) * (gap[j] * variance[j])

            _plug_in(targets, by_row, x, flattening, at.RESIDUAL, _SHIFT, 1.0)
            for head in range(block, len(blocks.design), count):
                own = vectors(blocks.by_weight)[head]
                residual = vectors(blocks.by_row)[head, at.RESIDUAL]
                combine_rows(own[at.SLOPE], residual, vectors(blocks.design)[head], spread)
                for i in range(size):
                    own[at.SLOPE, i] -= own[at.MEAN, i]
                solve_system(own[at.DIRECTION], own[at.SLOPE], vectors(blocks.factor)[head])
            _direct(designs, by_row, by_weight, alike)
            slope = pull = stiffness = zero(x)
            for k in range(classes):
                direction = by_weight[k][at.DIRECTION]
                slope += dot(by_weight[k][at.SLOPE], direction)
                pull += dot(by_weight[k][at.MEAN], direction)
                stiffness += dot(direction, direction)
            _rises(targets, by_row, x, flattening, lengths, rises)
            length = moving * at.best_length(rises, lengths, spread, pull, stiffness)
            for k in range(classes):
                for i in range(size):
                    by_weight[k, at.MEAN, i] += length * by_weight[k, at.DIRECTION, i]
                for j in range(rows):
                    by_row[k, at.LOGIT, j] += length * by_row[k, at.CHANGE, j]

            _average(targets, by_row, cloud, vectors(scratch))
            before, elbo = elbo, zero(x)
            for k in range(classes):
                fit, mean = zero(x), by_weight[k][at.MEAN]
                for j in range(rows):
                    fit += targets[k, j, at.WEIGHT] * by_row[k, at.WEIGHT_GRADIENT, j]
                leverage = across(dot(by_row[k][at.CURVATURE], by_row[k][at.VARIANCE]), spread)
                entropy = (averaging * leverage - totals[k, at.LOGDET]) / inflation
                totals[k, at.EVIDENCE] = across(fit, spread) + 0.5 * (entropy - dot(mean, mean))
                elbo += totals[k, at.EVIDENCE]
            rate = where(elbo < before - TOLERANCE / 10, 0.5 * rate, rate)
            gain = (0.5 * slope + 0.25 * rate * across(reshaping, spread)) * (1.0 / classes)
            for k in range(classes):
                totals[k, at.LAST_GAIN] = gain
            moving = where(gain > tolerance, moving, 0.0)
            if not any(moving > 0.0):
                break

        for head in range(block, len(blocks.design) if blocks.with_gradient else 0, count):
            at.gradient_at_fixed_posterior(blocks, head, vectors(blocks.by_row)[head, _BEST])
