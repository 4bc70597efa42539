"""`inference.variational` for blocks of heads. A block stays in the cache through all its steps."""

import math
from functools import cache

import numpy as np

from ldr.inference.kernels.cpu import likelihoods as f
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.algebra import dot, factorise, half_solve
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Lanes, Vectors, across, converted, vectors, where, zero
from ldr.inference.kernels.cpu.newton import Blocks, newton_step
from ldr.inference.variational import MOST_STEPS, TOLERANCE, TRAINING_ORDER
from ldr.likelihoods import quadrature

_COARSE_STEPS = 3  # on the way to convergence, before the rule is refined
# The averaged curvature, its distance from the one in use, and the variance of the step before.
_BEST, _GAP, _EARLIER = range(at.SPARE, at.BY_ROW)


def solve(likelihood: f.CompiledLikelihood, blocks: Blocks, steps: int | None) -> None:
    """Fill in the solution of the `blocks`, after so many steps or, given `None`, converged."""
    lengths, limit = blocks.lengths, steps or MOST_STEPS
    _solve(likelihood, blocks, lengths, limit, steps is None, TOLERANCE, *rules(lengths.dtype))


@cache
def rules(dtype: np.dtype) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Ever finer rules, each as rows of a node and a weight; and the variance that each serves."""
    limits = {TRAINING_ORDER: -math.inf} | quadrature.LARGEST_VARIANCES
    lightest = max(float(np.finfo(dtype).eps) / 100, 1e-12)
    found = tuple(quadrature.rule(order, lightest).astype(dtype) for order in limits)
    return found, np.array(list(limits.values()))


@helper
def _average(
    likelihood: f.CompiledLikelihood, targets: Vectors, by_row: Vectors, rule: np.ndarray
) -> Lanes:
    """Averages f, r and W over each row's logit, and returns the expected log likelihood."""
    log_likelihood = zero(by_row)
    for j in range(len(targets)):
        row, mean = targets[j], converted(by_row[at.LOGIT, j], rule)
        deviation = math.sqrt(converted(by_row[at.VARIANCE, j], rule))
        fit = residual = curvature = converted(zero(by_row), rule)
        for i in range(len(rule)):
            point, weight = mean + rule[i, 0] * deviation, rule[i, 1]
            fit += weight * f.log_prob(likelihood, point, row)
            residual += weight * f.residual(likelihood, point, row)
            curvature += weight * f.curvature(likelihood, point, row)
        by_row[at.WEIGHT_GRADIENT, j] = converted(fit, by_row)
        by_row[at.OFFSET_GRADIENT, j] = row[at.WEIGHT] * residual
        by_row[_BEST, j] = row[at.WEIGHT] * curvature
        log_likelihood += row[at.WEIGHT] * fit
    return log_likelihood


@helper
def _average_residual(
    likelihood: f.CompiledLikelihood, targets: Vectors, by_row: Vectors, rule: np.ndarray
) -> None:
    for j in range(len(targets)):
        row, mean = targets[j], converted(by_row[at.LOGIT, j], rule)
        deviation = math.sqrt(converted(by_row[at.VARIANCE, j], rule))
        residual = converted(zero(by_row), rule)
        for i in range(len(rule)):
            residual += rule[i, 1] * f.residual(likelihood, mean + rule[i, 0] * deviation, row)
        by_row[at.RESIDUAL, j] = row[at.WEIGHT] * residual


@helper
def _carry_residual(likelihood: f.CompiledLikelihood, targets: Vectors, by_row: Vectors) -> None:
    """Near convergence, the last average serves in place of another fine quadrature.

    The plug-in point carries it from the earlier variance to the new one.
    """
    for j in range(len(targets)):
        row, z = targets[j], by_row[at.LOGIT, j]
        then = f.residual(likelihood, f.plug_in(likelihood, z, by_row[_EARLIER, j]), row)
        now = f.residual(likelihood, f.plug_in(likelihood, z, by_row[at.VARIANCE, j]), row)
        by_row[at.RESIDUAL, j] = by_row[at.OFFSET_GRADIENT, j] + row[at.WEIGHT] * (now - then)


@kernel
def _solve(
    likelihood: f.CompiledLikelihood,
    blocks: Blocks,
    lengths: np.ndarray,
    most_steps: int,
    converging: bool,
    tolerance: float,
    rules: tuple[np.ndarray, ...],
    limits: np.ndarray,
) -> None:
    spread = blocks.spread
    for block in range(len(blocks.design)):
        targets, design = vectors(blocks.targets)[block], vectors(blocks.design)[block]
        gradient, factor = vectors(blocks.gradient)[block], vectors(blocks.factor)[block]
        by_row, u = vectors(blocks.by_row)[block], vectors(blocks.by_weight)[block, at.MEAN]
        variance, curvature = by_row[at.VARIANCE], by_row[at.CURVATURE]
        best_curvature, gap, earlier = by_row[_BEST], by_row[_GAP], by_row[_EARLIER]
        rows, size = design.shape
        for k in range(size):
            u[k] = 0.0
        for j in range(rows):
            by_row[at.LOGIT, j] = vectors(blocks.offset)[block, j]
            variance[j], curvature[j] = dot(design[j], design[j]), zero(u)
        if f.guesses(likelihood):
            at.first_guess(likelihood, blocks, block)
            half_solve(gradient, variance, design, factor)

        level, one = 0, zero(u) + 1.0
        rate, moving, elbo, logdet, gain = one, one, -math.inf * one, one, one
        _average(likelihood, targets, by_row, rules[level])
        for step in range(1, most_steps + 1):
            for j in range(rows):
                gap[j] = best_curvature[j] - curvature[j]
                curvature[j] += rate * moving * gap[j]
                earlier[j] = variance[j]
            logdet = factorise(factor, design, curvature, spread, gradient)
            half_solve(gradient, variance, design, factor)
            reshaping = widest = zero(u)
            for j in range(rows):
                reshaping += (gap[j] * variance[j]) * (gap[j] * variance[j])
                widest = max(widest, where(targets[j, at.WEIGHT] > 0.0, variance[j], 0.0))

            if level:
                _carry_residual(likelihood, targets, by_row)
            else:
                _average_residual(likelihood, targets, by_row, rules[level])
            slope = newton_step(likelihood, blocks, block, lengths, moving)
            gain = 0.5 * slope + 0.25 * across(reshaping, spread)

            # A finer rule is another objective, so the heads' earlier ELBOs no longer count.
            coarser = level
            while converging and step >= _COARSE_STEPS and any(widest > limits[level]):
                level += 1
            by_rows = _average(likelihood, targets, by_row, rules[level])
            by_rows += 0.5 * dot(curvature, variance)
            before, elbo = elbo, across(by_rows, spread) - 0.5 * (dot(u, u) + logdet)
            if level > coarser:
                moving = one
                continue
            rate = where(elbo < before - tolerance / 10, 0.5 * rate, rate)
            if level:
                moving = where(gain * rate > tolerance, moving, 0.0)
                if not any(moving > 0.0):
                    break

        totals = vectors(blocks.totals)[block]
        totals[at.EVIDENCE], totals[at.LAST_GAIN], totals[at.LOGDET] = elbo, gain, logdet
        if blocks.with_gradient:
            at.gradient_at_fixed_posterior(blocks, block, best_curvature)
