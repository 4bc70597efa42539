"""What the solvers share: their results, their start, and the safeguard on each step."""

from typing import NamedTuple

import triton
import triton.language as tl

from ldr.inference.kernels.cuda.tiles import (
    Head,
    across,
    gram,
    invert,
    matvec,
    read,
    vecmat,
    zeros,
)


class Results(NamedTuple):
    """The fields of a `Solution`. Those by the row also carry a solver's state between passes."""

    mean: tl.tensor
    curvature: tl.tensor
    evidence: tl.tensor
    offset_gradient: tl.tensor
    design_gradient: tl.tensor
    weight_gradient: tl.tensor
    residual: tl.tensor
    info: tl.tensor
    logit_mean: tl.tensor
    logit_variance: tl.tensor
    logit_moved: tl.tensor
    noise: tl.tensor


@triton.jit
def first_guess(head: Head, likelihood: tl.constexpr, out: Results) -> tl.tuple:
    """The head and its covariance, as in `laplace.first_guess`. It writes the curvature."""
    height: tl.constexpr = head.row.shape[0]
    width: tl.constexpr = head.column.shape[0]
    matrix, slope = zeros(head, [width, width]), zeros(head, [width])
    for start in range(0, head.rows, height):
        tile = read(head, start)
        guess = likelihood.guess(tile.offset, tile.targets)
        curvature = tile.weight * likelihood.curvature(guess, tile.targets)
        residual = tile.weight * likelihood.residual(guess, tile.targets)
        matrix += gram(tile, curvature)
        slope += vecmat(residual + curvature * (guess - tile.offset), tile.design)
        tl.store(out.curvature + tile.at, curvature, tile.real)
    tl.debug_barrier()
    covariance, _ = invert(head, matrix)
    return matvec(covariance, slope), covariance


@triton.jit
def advance(
    head: Head,
    likelihood: tl.constexpr,
    u: tl.tensor,
    slope: tl.tensor,
    direction: tl.tensor,
    lengths: tl.tensor,
    variances: tl.tensor | None,
) -> tl.tensor:
    """The head after a step along the direction. See `line_search`.

    Given where the logits' `variances` lie, the residuals are taken at the plug-in points.
    """
    height: tl.constexpr = head.row.shape[0]
    if likelihood.trust_radius is not None:
        powers = zeros(head, [height])
        for start in range(0, head.rows, height):
            tile = read(head, start)
            change = tl.where(tile.weight > 0, matvec(tile.design, direction), 0.0)
            square = change * change
            powers += (square * square) * (square * square)
        largest = tl.sqrt(tl.sqrt(tl.sqrt(tl.sum(powers))))
        direction *= likelihood.trust_radius / tl.maximum(largest, likelihood.trust_radius)

    rises = tl.zeros_like(lengths)
    for start in range(0, head.rows, height):
        tile = read(head, start)
        change = matvec(tile.design, direction)
        z = tile.offset + matvec(tile.design, u)
        points = z[:, None] + change[:, None] * lengths[None, :]
        if variances is not None:
            points = likelihood.plug_in(points, tl.load(variances + tile.at)[:, None])
        rises += vecmat(tile.weight * change, likelihood.residual(points, across(tile)))
    # The first length is zero, where the slope is known exactly.
    index = tl.arange(0, lengths.shape[0])
    near = rises - lengths * tl.sum(direction * direction)
    near += tl.sum(slope * direction) - tl.sum(tl.where(index == 0, near, 0.0))
    # Each length is paired with the next, and the last with none.
    following = (index[None, :] == index[:, None] + 1).to(near.dtype)
    far, further = matvec(following, near), matvec(following, lengths)
    root = lengths + (further - lengths) * near / tl.abs(near - far)
    root = tl.minimum(root, tl.minimum(further, 2 * lengths))
    return u + tl.max(tl.where((near > 0) & (further > lengths), root, 0.0)) * direction


@triton.jit
def write_head(
    head: Head, out: Results, u: tl.tensor, evidence: tl.tensor, gain: tl.tensor, logdet: tl.tensor
) -> None:
    """The results that are not by the row."""
    tl.store(out.mean + head.number * head.size + head.column, u, head.column < head.size)
    tl.store(out.evidence + head.number, evidence)
    tl.store(out.residual + head.number, gain)
    tl.store(out.info + head.number, tl.where(tl.abs(logdet) < float("inf"), 0, 1))
