"""`inference.variational` at a fixed number of steps."""

import triton
import triton.language as tl

from ldr.inference.kernels.cuda.newton import Results, advance, first_guess, write_head
from ldr.inference.kernels.cuda.tiles import (
    Head,
    Tile,
    across,
    gram,
    invert,
    matvec,
    product,
    read,
    vecmat,
    write_rows,
    zeros,
)
from ldr.inference.variational import TOLERANCE

_FALL = tl.constexpr(TOLERANCE / 10)


@triton.jit
def solve(
    head: Head,
    likelihood: tl.constexpr,
    out: Results,
    steps: tl.tensor,
    lengths: tl.tensor,
    rule: tl.tuple,
    gaps: tl.tensor,
) -> None:
    """`rule` is the quadrature's nodes and weights. `gaps` has room for a number a row."""
    height: tl.constexpr = head.row.shape[0]
    width: tl.constexpr = head.column.shape[0]
    u, covariance = zeros(head, [width]), zeros(head, [width, width])
    if likelihood.guesses:
        u, covariance = first_guess(head, likelihood, out)
    for start in range(0, head.rows, height):
        tile = read(head, start)
        if likelihood.guesses:
            variance = _variance(tile.design, covariance)
        else:
            variance = tl.sum(tile.design * tile.design, 1)
            tl.store(out.curvature + tile.at, 0.0, tile.real)
        tl.store(out.logit_variance + tile.at, variance, tile.real)
    tl.debug_barrier()

    logdet, gain = tl.sum(0 * u), tl.sum(0 * u)
    rate, elbo = gain + 1, gain - float("inf")
    for _ in range(steps):
        covariance, logdet = invert(head, _reshape(head, likelihood, out, u, rate, rule, gaps))
        slope, reshaping = -u, zeros(head, [height])
        for start in range(0, head.rows, height):
            tile = read(head, start)
            variance = _variance(tile.design, covariance)
            residual = tile.weight * _average(likelihood.residual, tile, u, variance, rule)
            slope += vecmat(residual, tile.design)
            change = variance * tl.load(gaps + tile.at)
            reshaping += change * change
            tl.store(out.logit_variance + tile.at, variance, tile.real)
        tl.debug_barrier()
        direction = matvec(covariance, slope)
        gain = 0.5 * tl.sum(slope * direction) + 0.25 * tl.sum(reshaping)
        u = advance(head, likelihood, u, slope, direction, lengths, out.logit_variance)
        reached = _write_fit(head, likelihood, out, u, rule) - 0.5 * (tl.sum(u * u) + logdet)
        rate = tl.where(reached < elbo - _FALL, 0.5 * rate, rate)
        elbo = reached

    for start in range(0, head.rows, height):
        tile = read(head, start)
        variance = tl.load(out.logit_variance + tile.at)
        residual = tile.weight * _average(likelihood.residual, tile, u, variance, rule)
        curvature = tile.weight * _average(likelihood.curvature, tile, u, variance, rule)
        by_design = residual[:, None] * u[None, :]
        by_design -= curvature[:, None] * product(tile.design, covariance)
        write_rows(out.design_gradient, head, tile, by_design)
        tl.store(out.offset_gradient + tile.at, residual, tile.real)
        tl.store(out.logit_mean + tile.at, tile.offset + matvec(tile.design, u), tile.real)
        tl.store(out.logit_moved + tile.at, 0.0, tile.real)
    write_head(head, out, u, elbo, gain, logdet)


@triton.jit
def _average(
    formula: tl.constexpr, tile: Tile, u: tl.tensor, variance: tl.tensor, rule: tl.tuple
) -> tl.tensor:
    """Over each row's logit."""
    nodes, weights = rule
    z = tile.offset + matvec(tile.design, u)
    points = z[:, None] + tl.sqrt(variance)[:, None] * nodes[None, :]
    return matvec(formula(points, across(tile)), weights)


@triton.jit
def _variance(design: tl.tensor, covariance: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sum(product(design, covariance) * design, 1), 0.0)


@triton.jit
def _reshape(
    head: Head,
    likelihood: tl.constexpr,
    out: Results,
    u: tl.tensor,
    rate: tl.tensor,
    rule: tl.tuple,
    gaps: tl.tensor,
) -> tl.tensor:
    """Moves each row's curvature toward its average under q, and returns P'WP."""
    matrix = zeros(head, [u.shape[0], u.shape[0]])
    for start in range(0, head.rows, head.row.shape[0]):
        tile = read(head, start)
        variance = tl.load(out.logit_variance + tile.at)
        curvature = tl.load(out.curvature + tile.at, tile.real, 0.0)
        gap = tile.weight * _average(likelihood.curvature, tile, u, variance, rule) - curvature
        curvature += rate * gap
        matrix += gram(tile, curvature)
        tl.debug_barrier()  # several threads may read a row, and one of them writes it
        tl.store(out.curvature + tile.at, curvature, tile.real)
        tl.store(gaps + tile.at, gap, tile.real)
    tl.debug_barrier()
    return matrix


@triton.jit
def _write_fit(
    head: Head, likelihood: tl.constexpr, out: Results, u: tl.tensor, rule: tl.tuple
) -> tl.tensor:
    """Each row's average of f is its weight's gradient. Returns the rows' part of the ELBO."""
    total = zeros(head, [head.row.shape[0]])
    for start in range(0, head.rows, head.row.shape[0]):
        tile = read(head, start)
        variance = tl.load(out.logit_variance + tile.at)
        fit = _average(likelihood.log_prob, tile, u, variance, rule)
        tl.store(out.weight_gradient + tile.at, fit, tile.real)
        total += tile.weight * fit
        total += 0.5 * variance * tl.load(out.curvature + tile.at, tile.real, 0.0)
    return tl.sum(total)
