"""Heads under Student's t noise with a level for each task, by coordinate ascent on the ELBO.

Row j has the precision tau lambda_j, where lambda_j is gamma distributed and log tau is normal.
Given those the head is a weighted least squares fit, and given the head they follow from its
residuals. With d_j the expected squared residual, the factor of each lambda_j is optimised away:

    ELBO = sum_j w_j (E log tau - (nu + 1) log(1 + E tau d_j / nu)) / 2 - KL(head) - KL(log tau)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ldr.inference import laplace
from ldr.inference.regression import Logits, Regression, Solution
from ldr.likelihoods.base import Targets
from ldr.likelihoods.gaussian import Gaussian
from ldr.likelihoods.student import Noise

TOLERANCE = 1e-4
MOST_STEPS = 200
NOISE_STEPS = 2  # after each solve of the head
LARGEST_NOISE_STEP = 4.0  # in the log precision


class _Precisions(NamedTuple):
    level: Tensor
    """log E tau, less the centre of the prior."""
    variance: Tensor
    """Of log tau."""
    weight: Tensor
    """Each row's w E[tau lambda]."""


def solve(problem: Regression, steps: int | None) -> Solution:
    """Solve the head so many times with no host synchronisation or, given `None`, converge."""
    _, targets, offset, design = problem
    centre, spread, freedom, rounding = Noise(*targets.extras)
    # At first a row counts by how well the prior predicts it, so a wild one never moves the head.
    surprise = (targets.value - offset).square() / (design.square().sum(-1) + (-centre).exp())
    weight = targets.weight * centre.exp() * (freedom + 1) / (freedom + surprise)
    level = torch.zeros_like(offset[:, :1])
    for _ in range(steps or MOST_STEPS):
        weighted = Regression(Gaussian(), Targets(targets.value, weight), offset, design)
        head = laplace.solve(weighted, 1)
        assert head.logits
        logits = head.logits
        squares, variance = (targets.value - logits.mean).square(), logits.variance
        best = _reweigh(targets, level, squares + rounding, variance)
        moved = (best.weight - weight).square() * variance * (squares + variance / 2)
        gain = (moved.sum(-1, keepdim=True) + (best.level - level).square() / best.variance) / 2
        moving = (gain > TOLERANCE) | (steps is not None)
        if steps is None and not moving.any():
            break
        weight, level = best.weight.where(moving, weight), best.level.where(moving, level)

    mean, std = best.level - best.variance / 2, spread[:, :1]
    noise = torch.cat([mean / std, best.variance / std.square()], -1)
    # The Gaussian's evidence is its expected log likelihood less KL(head).
    less_kl = head.evidence + (head.curvature * (squares + variance)).sum(-1) / 2
    evidence = less_kl + expected_log_joint(targets, logits, noise)
    return head._replace(evidence=evidence, residual=gain.squeeze(1), noise=noise)


def expected_log_joint(targets: Targets, logits: Logits, noise: Tensor) -> Tensor:
    """Each head's ELBO without KL(head), given the whitened mean and variance of its log tau.

    Its gradient holds log tau's own distribution fixed, which is the steadier of the two ways.
    """
    centre, spread, freedom, rounding = Noise(*targets.extras)
    centre, spread = centre[..., :1], spread[..., :1]
    mean = (centre + spread * noise[..., :1]).detach()
    variance = spread.detach().square() * noise[..., 1:]
    squares = (targets.value - logits.mean).square() + logits.variance + rounding
    misfit = (freedom + 1) * torch.log1p((mean + variance / 2).exp() * squares / freedom)
    ratio = variance / spread.square()
    divergence = ((mean - centre) / spread).square() + ratio - 1 - ratio.log()
    return ((targets.weight * (mean - misfit)).sum(-1) - divergence.squeeze(-1)) / 2


def _reweigh(targets: Targets, level: Tensor, squares: Tensor, variance: Tensor) -> _Precisions:
    """The best precisions for these residuals.

    A logit's variance would shrink as the precision grows, so their product is held fixed. As in
    MacKay's update of a noise level, that converges far sooner than EM does.
    """
    centre, spread, freedom, _ = Noise(*targets.extras)
    stiffness, leverage = 2 / spread[:, :1].square(), (centre + level).exp() * variance

    def total(by_row: Tensor) -> Tensor:
        return (targets.weight * by_row).sum(-1, keepdim=True)

    rows = targets.weight.sum(-1, keepdim=True)
    for step in range(NOISE_STEPS + 1):
        precision = (centre + level).exp()
        share = (freedom + 1) / (freedom + leverage + precision * squares)  # E lambda
        misfit = share * precision * squares
        explained, left = total(share * leverage), total(misfit)
        half_variance = 1 / (stiffness + explained + left)
        if step == NOISE_STEPS:
            break
        slope = rows - explained - left - stiffness * (level - half_variance)
        bend = total(misfit * (1 - misfit / (freedom + 1)))
        bend = bend * (1 + stiffness * half_variance.square())
        # Newton's step, bent so that it is exact for Gaussian noise however far it has to go.
        change = (1 + slope / (left + stiffness)).clamp(min=0.01).log()
        change = change * ((left + stiffness) / (bend + stiffness)).clamp(max=2)
        level = level + change.clamp(-LARGEST_NOISE_STEP, LARGEST_NOISE_STEP)
    return _Precisions(level, 2 * half_variance, targets.weight * precision * share)
