"""A full-covariance Gaussian for every head in a batch, by natural-gradient ascent on the ELBO.

The best Gaussian has precision H = I + P'WP, where W is the curvature averaged over that
Gaussian. So the state is a mean and one number a row, and a natural-gradient step is a Newton
step whose residuals and curvatures are averages, taken by Gauss-Hermite quadrature.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ldr.inference import laplace
from ldr.inference.line_search import best_length, trusted
from ldr.inference.precision import factorise
from ldr.inference.regression import Logits, Regression, Solution, vecmat
from ldr.likelihoods.quadrature import average, normal_points, sufficient_order

TRAINING_ORDER = 10
TOLERANCE = 1e-6
MOST_STEPS = 500


class _Gaussian(NamedTuple):
    """q = N(mean, (I + P' curvature P)^-1), and what is needed to step on from it."""

    mean: Tensor
    curvature: Tensor
    logit_mean: Tensor
    logit_variance: Tensor
    elbo: Tensor
    rate: Tensor


def solve(problem: Regression, steps: int | None) -> Solution:
    """Take `steps` steps from the prior with no host synchronisation or, given `None`, converge.

    With f, r and W averaged over q, the ELBO's gradient at fixed q is

        dE/do_j = r_j        dE/dp_j = r_j u - W_j H^-1 p_j        dE/dw_j = f(z_j)
    """
    likelihood, targets, offset, design = problem
    if likelihood.quadratic:
        return laplace.solve(problem, steps)  # the posterior is Gaussian already
    rate = torch.ones_like(offset[:, :1])
    mean, variance = design.new_zeros(design.shape[::2]), (design * design).sum(-1)
    q = _Gaussian(mean, torch.zeros_like(offset), offset, variance, rate * -torch.inf, rate)
    if likelihood.guesses:
        mean, z, curvature, precision = laplace.first_guess(problem)
        variance = (precision.solve_rows(design) * design).sum(-1).clamp_(min=0)
        q = _Gaussian(mean, curvature, z, variance, q.elbo, rate)
    order = TRAINING_ORDER
    for _ in range(2 if steps is None else steps - 1):
        q = _step(problem, q, order).q
    if steps is None:
        order = 0
        # The variances may outgrow the order that they asked for at first.
        while (needed := sufficient_order(q.logit_variance * (targets.weight > 0))) > order:
            order = needed
            q = _converge(problem, q._replace(elbo=rate * -torch.inf), order)

    q, solved, fit, promised, info = _step(problem, q, order)
    points, weights = normal_points(q.logit_mean, q.logit_variance, order)
    residual = targets.weight * average(likelihood.residual(points, targets), weights)
    curvature = targets.weight * average(likelihood.curvature(points, targets), weights)
    gradient = solved.mul_(-curvature.unsqueeze(2))
    gradient.addcmul_(residual.unsqueeze(2), q.mean.unsqueeze(1))
    elbo, logits = q.elbo.squeeze(1), Logits(q.logit_mean, q.logit_variance, torch.zeros_like(fit))
    return Solution(q.mean, q.curvature, elbo, residual, gradient, fit, promised(), info, logits)


class _Step(NamedTuple):
    q: _Gaussian
    solved: Tensor
    """The rows H^-1 p_j."""
    fit: Tensor
    """Each row's average of f."""
    promised: Callable[[], Tensor]
    """About the KL distance that a full step would have moved q."""
    info: Tensor


def _step(problem: Regression, q: _Gaussian, order: int) -> _Step:
    """Update the covariance, then the mean under that covariance."""
    likelihood, targets, _, design = problem
    u, z = q.mean, q.logit_mean
    points, weights = normal_points(z, q.logit_variance, order)
    target = targets.weight * average(likelihood.curvature(points, targets), weights)
    curvature = torch.lerp(q.curvature, target, q.rate)
    precision = factorise(design, curvature)
    solved = precision.solve_rows(design)
    variance = (solved * design).sum(-1).clamp_(min=0)

    points, _ = normal_points(z, variance, order)
    residual = targets.weight * average(likelihood.residual(points, targets), weights)
    slope = vecmat(residual, design) - u
    newton = precision.solve(slope)
    direction, change = trusted(problem, newton)
    # The residual at a plug-in point, shifted to be exact here, chooses the step's length at a
    # tenth of the cost of quadrature.
    shift = residual - problem.residual(likelihood.plug_in(z, variance))
    length = best_length(
        lambda x: problem.residual(likelihood.plug_in(x, variance)) + shift, u, direction, z, change
    )
    change *= length
    u, z = torch.addcmul(u, length, direction), z + change

    # ELBO = E loglik - KL, where 2 KL = |u|^2 + logdet H - sum W_j v_j.
    fit = average(likelihood.log_prob(points.add_(change), targets), weights)
    by_row = torch.addcmul(targets.weight * fit, curvature, variance, value=0.5)
    penalty = (u * u).sum(-1) + precision.logdet()
    elbo = torch.sub(by_row.sum(-1), penalty, alpha=0.5).unsqueeze(1)
    # Full steps can cycle, so a head whose ELBO fell halves its rate.
    rate = torch.where(elbo < q.elbo - TOLERANCE / 10, q.rate / 2, q.rate)

    def promised() -> Tensor:
        reshaping = ((target - q.curvature) * variance).square_().sum(-1)
        return torch.add((slope * newton).sum(-1), reshaping, alpha=0.5) / 2

    moved = _Gaussian(u, curvature, z, variance, elbo, rate)
    return _Step(moved, solved, fit, promised, precision.info)


def _converge(problem: Regression, q: _Gaussian, order: int) -> _Gaussian:
    """Step only the heads that still move: a few take ten times as long as the rest."""
    final = _Gaussian(*(field.clone() for field in q))
    active = torch.arange(len(q.mean), device=q.mean.device)
    for _ in range(MOST_STEPS):
        q, _, _, promised, _ = _step(problem, q, order)
        for everyone, latest in zip(final, q, strict=True):
            everyone[active] = latest
        moving = promised() * q.rate.squeeze(1) > TOLERANCE
        if not moving.any():
            break
        active, q = active[moving], _Gaussian(*(field[moving] for field in q))
        problem = problem.select(moving)
    return final
