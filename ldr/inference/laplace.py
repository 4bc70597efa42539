"""The Laplace approximation of every head in a batch, by safeguarded Newton steps."""

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.line_search import best_length
from ldr.inference.precision import factorise
from ldr.inference.regression import Regression, Solution, matvec, vecmat

_TOLERANCE = 1e-6  # of the gain before a step; each further step squares it
_MOST_STEPS = 100


def solve(problem: Regression, steps: int | None) -> Solution:
    """The mode u, and the log evidence E = loglik(z) - |u|^2 / 2 - logdet(H) / 2.

    The gradient includes the mode's own movement, and so holds only at the mode. With
    t_j = -(p_j' H^-1 p_j) W_j' / 2 and q = H^-1 P't,

        dE/do_j = g_j = r_j + t_j - W_j p_j'q        dE/dp_j = g_j u + r_j q - W_j H^-1 p_j

    The last of the `steps` Newton steps shares its factorisation with the evidence.
    """
    likelihood, _, design = problem
    u, z = find_mode(problem, 0 if likelihood.quadratic else steps and steps - 1)
    residual = likelihood.residual(z)
    curvature = likelihood.curvature(residual)
    precision = factorise(design, curvature)
    # At low noise the dual system loses digits, which a second exact step restores.
    for _ in range(2 if likelihood.quadratic else 1):
        slope = vecmat(residual, design) - u
        direction = precision.solve(slope)
        u, z = _advance(problem, u, z, direction)
        residual = likelihood.residual(z)

    solved = precision.solve_rows(design)
    offset_gradient = residual
    if likelihood.quadratic:
        design_gradient = solved.mul_(-curvature.unsqueeze(-1))
    else:
        tilt = -0.5 * (solved * design).sum(-1) * likelihood.curvature_slope(residual, curvature)
        shift = vecmat(tilt, solved)
        offset_gradient = torch.addcmul(residual + tilt, curvature, matvec(design, shift), value=-1)
        design_gradient = solved.mul_(-curvature.unsqueeze(-1))
        design_gradient.addcmul_(residual.unsqueeze(2), shift.unsqueeze(1))
    penalty = (u * u).sum(-1) + precision.logdet()
    return Solution(
        mean=u,
        curvature=curvature,
        evidence=torch.sub(likelihood.log_prob(z).sum(-1), penalty, alpha=0.5),
        offset_gradient=offset_gradient,
        design_gradient=design_gradient.addcmul_(offset_gradient.unsqueeze(2), u.unsqueeze(1)),
        residual=0.5 * (slope * direction).sum(-1),
        info=precision.info,
    )


def find_mode(
    problem: Regression, steps: int | None
) -> tuple[Float[Tensor, "heads n"], Float[Tensor, "heads m"]]:
    """The head and its logits after `steps` Newton steps from the prior mean.

    A fixed number needs no host synchronisation. `None` goes on until every head has converged.
    """
    likelihood, z, design = problem
    u = design.new_zeros(design.shape[::2])
    for _ in range(_MOST_STEPS if steps is None else steps):
        residual = likelihood.residual(z)
        slope = vecmat(residual, design) - u
        direction = factorise(design, likelihood.curvature(residual)).solve(slope)
        u, z = _advance(problem, u, z, direction)
        if steps is None and not ((slope * direction).sum(-1) > _TOLERANCE).any():
            break
    return u, z


def _advance(problem: Regression, u: Tensor, z: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    change = matvec(problem.design, direction)
    if problem.likelihood.quadratic:
        return u + direction, z + change
    length = best_length(problem.likelihood.residual, u, direction, z, change)
    return torch.addcmul(u, length, direction), torch.addcmul(z, length, change)
