"""The Laplace approximation of every head in a batch, by safeguarded Newton steps."""

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.line_search import best_length, trusted
from ldr.inference.precision import Precision, factorise
from ldr.inference.regression import Logits, Regression, Solution, matvec, vecmat

TOLERANCE = 1e-6  # of the gain before a step; each further step squares it
MOST_STEPS = 100


def solve(problem: Regression, steps: int | None) -> Solution:
    """The mode u, and the log evidence E = loglik(z) - |u|^2 / 2 - logdet(H) / 2.

    The gradient includes the mode's own movement, and so holds only at the mode. With
    v_j = p_j' H^-1 p_j, t_j = -v_j W_j' / 2 and q = H^-1 P't,

        dE/do_j = g_j = r_j + t_j - W_j p_j'q        dE/dp_j = g_j u + r_j q - W_j H^-1 p_j
        w_j dE/dw_j = w_j f(z_j) - W_j v_j / 2 + r_j p_j'q

    The last of the `steps` Newton steps shares its factorisation with the evidence.
    """
    likelihood, targets, _, design = problem
    earlier_steps = None if steps is None else steps - 1
    u, z = find_mode(problem, 0 if likelihood.quadratic else earlier_steps)
    unit_curvature = likelihood.curvature(z, targets)
    curvature = targets.weight * unit_curvature
    curvature_slope = targets.weight * likelihood.curvature_slope(z, targets)
    precision = factorise(design, curvature)
    # At low noise the dual system loses digits, which a second exact step restores.
    for _ in range(2 if likelihood.quadratic else 1):
        slope = vecmat(problem.residual(z), design) - u
        direction = precision.solve(slope)
        u, z = _advance(problem, u, z, direction)

    fit, unit_residual = likelihood.log_prob(z, targets), likelihood.residual(z, targets)
    residual = targets.weight * unit_residual
    solved = precision.solve_rows(design)
    variance = (solved * design).sum(-1)
    tilt = -0.5 * variance * curvature_slope
    shift = vecmat(tilt, solved)
    moved = matvec(design, shift)
    offset_gradient = residual + tilt - curvature * moved
    design_gradient = solved.mul_(-curvature.unsqueeze(-1))
    design_gradient.addcmul_(residual.unsqueeze(2), shift.unsqueeze(1))
    design_gradient.addcmul_(offset_gradient.unsqueeze(2), u.unsqueeze(1))
    penalty = (u * u).sum(-1) + precision.logdet()
    return Solution(
        mean=u,
        curvature=curvature,
        evidence=(targets.weight * fit).sum(-1) - penalty / 2,
        offset_gradient=offset_gradient,
        design_gradient=design_gradient,
        weight_gradient=fit - variance * unit_curvature / 2 + unit_residual * moved,
        residual=0.5 * (slope * direction).sum(-1),
        info=precision.info,
        logits=Logits(z, variance, moved),
    )


def find_mode(
    problem: Regression, steps: int | None
) -> tuple[Float[Tensor, "heads n"], Float[Tensor, "heads m"]]:
    """The head and its logits after `steps` Newton steps from the prior mean, or from a guess.

    A fixed number needs no host synchronisation. `None` goes on until every head has converged.
    """
    z, design = problem.offset, problem.design
    u = design.new_zeros(design.shape[::2])
    if problem.likelihood.guesses:
        u, z, _, _ = first_guess(problem)
    for _ in range(MOST_STEPS if steps is None else steps):
        slope = vecmat(problem.residual(z), design) - u
        direction = factorise(design, problem.curvature(z)).solve(slope)
        u, z = _advance(problem, u, z, direction)
        if steps is None and not ((slope * direction).sum(-1) > TOLERANCE).any():
            break
    return u, z


def first_guess(problem: Regression) -> tuple[Tensor, Tensor, Tensor, Precision]:
    """The head, logits, curvature and precision when each row is expanded around its own `guess`.

    This is how a generalised linear model is usually started.
    """
    likelihood, targets, offset, design = problem
    guess = likelihood.guess(offset, targets)
    curvature = problem.curvature(guess)
    precision = factorise(design, curvature)
    u = precision.solve(vecmat(problem.residual(guess) + curvature * (guess - offset), design))
    return u, offset + matvec(design, u), curvature, precision


def _advance(problem: Regression, u: Tensor, z: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    direction, change = trusted(problem, direction)
    if problem.likelihood.quadratic:
        return u + direction, z + change
    length = best_length(problem.residual, u, direction, z, change)
    return torch.addcmul(u, length, direction), torch.addcmul(z, length, change)
