"""`inference.robust` at a fixed number of steps. A row's targets are (value, *`Noise`)."""

import triton
import triton.language as tl

from ldr.inference import robust
from ldr.inference.kernels.cuda import laplace
from ldr.inference.kernels.cuda.newton import Results
from ldr.inference.kernels.cuda.tiles import Head, Tile, read, zeros

_NOISE_STEPS = tl.constexpr(robust.NOISE_STEPS)
_LARGEST_NOISE_STEP = tl.constexpr(robust.LARGEST_NOISE_STEP)


@triton.jit
def solve(
    head: Head, gaussian: tl.constexpr, out: Results, steps: tl.tensor, precisions: tl.tensor
) -> None:
    """`precisions` has room for a number a row: its w E[tau lambda]."""
    height: tl.constexpr = head.row.shape[0]
    for start in range(0, head.rows, height):
        tile = read(head, start)
        value, centre, _, freedom, _ = tile.targets
        prior_variance = tl.sum(tile.design * tile.design, 1) + tl.exp(-centre)
        surprise = (value - tile.offset) * (value - tile.offset) / prior_variance
        weight = tile.weight * tl.exp(centre) * (freedom + 1) / (freedom + surprise)
        tl.store(precisions + tile.at, weight, tile.real)
    tl.debug_barrier()

    weighted = Head(
        *(head.offset, precisions, head.targets, head.design),
        *(head.number, head.rows, head.size, head.row, head.column),
    )
    spread = tl.load(head.targets[2] + head.number * head.rows)
    level = 0 * spread
    variance, gain = level, level
    for _step in range(steps):
        laplace.solve(weighted, gaussian, out, 1, None)
        tl.debug_barrier()
        level, variance, gain = _reweigh(head, out, level, 2 / (spread * spread), precisions)

    # The Gaussian's evidence is its expected log likelihood less KL(head).
    mean, total = level - variance / 2, zeros(head, [height])
    for start in range(0, head.rows, height):
        tile = read(head, start)
        _, centre, _, freedom, rounding = tile.targets
        squares = _square_error(tile, out) + tl.load(out.logit_variance + tile.at)
        misfit = (freedom + 1) * tl.log(1 + tl.exp(centre + level) * (squares + rounding) / freedom)
        total += tl.load(out.curvature + tile.at, tile.real, 0.0) * squares
        total += tile.weight * (centre + mean - misfit)
    mean, variance = mean / spread, variance / (spread * spread)
    divergence = mean * mean + variance - 1 - tl.log(variance)
    evidence = tl.load(out.evidence + head.number) + (tl.sum(total) - divergence) / 2
    tl.debug_barrier()
    tl.store(out.evidence + head.number, evidence)
    tl.store(out.residual + head.number, gain)
    tl.store(out.noise + 2 * head.number, mean)
    tl.store(out.noise + 2 * head.number + 1, variance)


@triton.jit
def _square_error(tile: Tile, out: Results) -> tl.tensor:
    error = tile.targets[0] - tl.load(out.logit_mean + tile.at)
    return error * error


@triton.jit
def _shares(tile: Tile, out: Results, solved_at: tl.tensor, level: tl.tensor) -> tl.tuple:
    """Each row's E lambda, and that times its leverage and times its standardised square error."""
    _, centre, _, freedom, rounding = tile.targets
    leverage = tl.exp(centre + solved_at) * tl.load(out.logit_variance + tile.at)
    squares = tl.exp(centre + level) * (_square_error(tile, out) + rounding)
    share = (freedom + 1) / (freedom + leverage + squares)
    return share, share * leverage, share * squares


@triton.jit
def _reweigh(
    head: Head, out: Results, solved_at: tl.tensor, stiffness: tl.tensor, precisions: tl.tensor
) -> tl.tuple:
    """Writes the best `precisions`. Returns the level, its variance, and the nats to gain."""
    height: tl.constexpr = head.row.shape[0]
    level, half_variance = solved_at, solved_at
    for step in range(_NOISE_STEPS + 1):
        rows, explained, left, bend = 0 * level, 0 * level, 0 * level, 0 * level
        for start in range(0, head.rows, height):
            tile = read(head, start)
            _, leverage, misfit = _shares(tile, out, solved_at, level)
            rows += tl.sum(tile.weight)
            explained += tl.sum(tile.weight * leverage)
            left += tl.sum(tile.weight * misfit)
            bend += tl.sum(tile.weight * misfit * (1 - misfit / (tile.targets[3] + 1)))
        half_variance = 1 / (stiffness + explained + left)
        if step < _NOISE_STEPS:
            slope = rows - explained - left - stiffness * (level - half_variance)
            bend *= 1 + stiffness * half_variance * half_variance
            change = tl.log(tl.maximum(1 + slope / (left + stiffness), 0.01))
            change *= tl.minimum((left + stiffness) / (bend + stiffness), 2.0)
            level += tl.minimum(tl.maximum(change, -_LARGEST_NOISE_STEP), _LARGEST_NOISE_STEP)

    moved = zeros(head, [height])
    for start in range(0, head.rows, height):
        tile = read(head, start)
        share = _shares(tile, out, solved_at, level)[0]
        weight = tile.weight * tl.exp(tile.targets[1] + level) * share
        gap = weight - tl.load(out.curvature + tile.at, tile.real, 0.0)
        variance = tl.load(out.logit_variance + tile.at)
        moved += gap * gap * variance * (_square_error(tile, out) + variance / 2)
        tl.store(precisions + tile.at, weight, tile.real)
    tl.debug_barrier()
    shifted = (level - solved_at) * (level - solved_at) / (2 * half_variance)
    return level, 2 * half_variance, (tl.sum(moved) + shifted) / 2
