"""`inference.laplace` at a fixed number of steps."""

import triton
import triton.language as tl

from ldr.inference.kernels.cuda.newton import Results, advance, first_guess, write_head
from ldr.inference.kernels.cuda.tiles import (
    Head,
    gram,
    invert,
    matvec,
    product,
    read,
    vecmat,
    write_rows,
    zeros,
)


@triton.jit
def solve(
    head: Head, likelihood: tl.constexpr, out: Results, steps: tl.tensor, lengths: tl.tensor
) -> None:
    """The last step shares its factorisation with the evidence."""
    width: tl.constexpr = head.column.shape[0]
    u, covariance = zeros(head, [width]), zeros(head, [width, width])
    if likelihood.guesses:
        u = first_guess(head, likelihood, out)[0]
    before, logdet, gain = u, tl.sum(u), tl.sum(u)
    for _ in range(steps):
        before = u
        matrix, slope = _expansion(head, likelihood, u)
        covariance, logdet = invert(head, matrix)
        direction = matvec(covariance, slope)
        if likelihood.quadratic:  # a second exact step restores the digits that low noise costs
            u += direction
            slope = _expansion(head, likelihood, u)[1]
            direction = matvec(covariance, slope)
            u += direction
        else:
            u = advance(head, likelihood, u, slope, direction, lengths, None)
        gain = 0.5 * tl.sum(slope * direction)
    fit = _write_gradients(head, likelihood, out, before, u, covariance)
    write_head(head, out, u, fit - 0.5 * (tl.sum(u * u) + logdet), gain, logdet)


@triton.jit
def _expansion(head: Head, likelihood: tl.constexpr, u: tl.tensor) -> tl.tuple:
    """P'WP, and the slope of the log joint."""
    matrix, slope = zeros(head, [u.shape[0], u.shape[0]]), -u
    for start in range(0, head.rows, head.row.shape[0]):
        tile = read(head, start)
        z = tile.offset + matvec(tile.design, u)
        matrix += gram(tile, tile.weight * likelihood.curvature(z, tile.targets))
        slope += vecmat(tile.weight * likelihood.residual(z, tile.targets), tile.design)
    return matrix, slope


@triton.jit
def _write_gradients(
    head: Head,
    likelihood: tl.constexpr,
    out: Results,
    before: tl.tensor,
    u: tl.tensor,
    covariance: tl.tensor,
) -> tl.tensor:
    """Returns the log likelihood. The curvature is that at the head `before` the last step."""
    height: tl.constexpr = head.row.shape[0]
    shift = tl.zeros_like(u)
    if not likelihood.quadratic:
        for start in range(0, head.rows, height):
            tile = read(head, start)
            solved = product(tile.design, covariance)
            bend = likelihood.curvature_slope(
                tile.offset + matvec(tile.design, before), tile.targets
            )
            shift += vecmat(-0.5 * tl.sum(solved * tile.design, 1) * tile.weight * bend, solved)

    total = zeros(head, [height])
    for start in range(0, head.rows, height):
        tile = read(head, start)
        earlier = tile.offset + matvec(tile.design, before)
        z, moved = tile.offset + matvec(tile.design, u), matvec(tile.design, shift)
        solved = product(tile.design, covariance)
        variance = tl.sum(solved * tile.design, 1)
        fit, unit_residual = (
            likelihood.log_prob(z, tile.targets),
            likelihood.residual(z, tile.targets),
        )
        unit_curvature = likelihood.curvature(earlier, tile.targets)
        residual, curvature = tile.weight * unit_residual, tile.weight * unit_curvature
        tilt = -0.5 * variance * tile.weight * likelihood.curvature_slope(earlier, tile.targets)
        by_offset = residual + tilt - curvature * moved
        by_weight = fit - 0.5 * variance * unit_curvature + unit_residual * moved
        by_design = by_offset[:, None] * u[None, :] + residual[:, None] * shift[None, :]
        by_design -= curvature[:, None] * solved
        write_rows(out.design_gradient, head, tile, by_design)
        tl.store(out.offset_gradient + tile.at, by_offset, tile.real)
        tl.store(out.weight_gradient + tile.at, by_weight, tile.real)
        tl.store(out.curvature + tile.at, curvature, tile.real)
        tl.store(out.logit_mean + tile.at, z, tile.real)
        tl.store(out.logit_variance + tile.at, variance, tile.real)
        tl.store(out.logit_moved + tile.at, moved, tile.real)
        total += tile.weight * fit
    return tl.sum(total)
