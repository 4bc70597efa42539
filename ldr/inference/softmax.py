"""The K heads of each task under a softmax: a Gaussian for each, coupled through their means.

Only differences between the logits matter, so the labels inform K - 1 directions. Independent
Gaussians would be charged for K, and would overstate the variance of a difference. So the entropy
of each counts 1 / c = (K - 1) / K:

    ELBO = E loglik - sum_k (|u_k|^2 + (tr H_k^-1 - n + logdet H_k) / c) / 2

The best precisions are H_k = I + c P'W_k P. Where those are all equal, this is the ELBO of a
Gaussian that keeps the prior along the direction that moves every logit alike.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ldr.inference.line_search import best_length
from ldr.inference.precision import factorise
from ldr.inference.regression import Regression, Solution, matvec, vecmat
from ldr.likelihoods.quadrature import normal_cloud

TOLERANCE = 1e-5
MOST_STEPS = 500
FLATTENING = 0.7  # E softmax(z) is near softmax(z / sqrt(1 + FLATTENING variance))
TINY = 1e-20


def cloud(classes: int, converging: bool, at_mode: bool) -> np.ndarray:
    """[points, classes]: where the averages over the logits are taken."""
    if at_mode:
        return np.zeros((1, classes))
    fewest = 32 if converging else 12
    return normal_cloud(min(max(2 * classes, fewest), 2 * fewest), classes)


def solve(problem: Regression, steps: int | None, laplace: bool = False) -> Solution:
    """As `variational.solve`. With `laplace`, converged heads are centred on their mode.

    Training always climbs the ELBO, as the Laplace evidence's gradient needs the coupled Hessian.
    """
    likelihood, targets, z, design = problem
    classes, at_mode = likelihood.outputs, laplace and steps is None
    inflation = classes / (classes - 1)
    points = _points(classes, steps is None, at_mode, z.device, z.dtype)
    points = points.repeat(1, len(z) // classes).unsqueeze(-1)

    def over_classes(x: Tensor) -> Tensor:
        """The sum over each task's heads, for every one of them."""
        return x.unflatten(0, (-1, classes)).sum(1).repeat_interleave(classes, 0)

    def averaged(z: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        x = torch.addcmul(z, variance.sqrt(), points)
        fit = likelihood.log_prob(x, targets)
        return fit.mean(0), problem.residual(x).mean(0), problem.curvature(x).mean(0)

    def temperature(curvature: Tensor, variance: Tensor) -> Tensor:
        typical = over_classes((curvature + TINY) * variance) / over_classes(curvature + TINY)
        return (1 + FLATTENING * (not at_mode) * typical).rsqrt()

    # Heads with one design have means that add up to zero. No single head's step can see that.
    first = design[::classes].repeat_interleave(classes, 0)
    alike = over_classes((design != first).flatten(1).sum(1, keepdim=True)) == 0
    u, curvature = design.new_zeros(design.shape[::2]), torch.zeros_like(z)
    variance, rate = design.square().sum(-1), torch.ones_like(z[:, :1])
    fit, residual, best = averaged(z, variance)
    elbo, moving = rate * -torch.inf, torch.ones_like(rate)
    for _ in range(steps or MOST_STEPS):
        shift = residual - problem.residual(z * temperature(curvature, variance))
        gap = inflation * best - curvature
        curvature = curvature + rate * moving * gap
        precision = factorise(design, curvature)
        solved = precision.solve_rows(design)
        variance = (solved * design).sum(-1).clamp_(min=0)

        cooling = temperature(curvature, variance)
        slope = vecmat(problem.residual(z * cooling) + shift, design) - u
        direction = precision.solve(slope)
        direction = direction - alike * over_classes(direction) / classes
        change = matvec(design, direction)
        length = moving * _length(problem, cooling, shift, u, direction, z, change)
        u, z = u + length * direction, z + length * change

        fit, residual, best = averaged(z, variance)
        entropy = (not at_mode) * (curvature * variance).sum(-1) - precision.logdet()
        evidence = (targets.weight * fit).sum(-1) + (entropy / inflation - u.square().sum(-1)) / 2
        before, elbo = elbo, over_classes(evidence).unsqueeze(1)
        rate = torch.where(elbo < before - TOLERANCE / 10, rate / 2, rate)
        reshaping = rate.squeeze(1) * (gap * variance).square().sum(-1)
        gain = (slope * direction).sum(-1) / 2 + reshaping / 4
        gain = over_classes(gain) / classes
        if steps is None and not (moving := moving * (gain > TOLERANCE).unsqueeze(1)).any():
            break

    gradient = solved.mul_(-best.unsqueeze(2)).addcmul_(residual.unsqueeze(2), u.unsqueeze(1))
    return Solution(u, curvature, evidence, residual, gradient, fit, gain, precision.info)


def _length(problem: Regression, cooling: Tensor, shift: Tensor, *line: Tensor) -> Tensor:
    """`best_length` along u, direction, z and change, with one for all of a task's heads."""
    classes = problem.likelihood.outputs

    def residual(z: Tensor) -> Tensor:
        by_head = z.view(len(z), *shift.shape)
        return (problem.residual(by_head * cooling) + shift).view_as(z)

    by_task = (x.reshape(len(x) // classes, -1) for x in line)
    return best_length(residual, *by_task).repeat_interleave(classes, 0)


@cache
def _points(
    classes: int, converging: bool, at_mode: bool, device: torch.device, dtype: torch.dtype
) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(cloud(classes, converging, at_mode), device=device, dtype=dtype)
