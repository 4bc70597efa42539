"""Bayesian heads on given features: their evidence, their posteriors and their predictions."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference import laplace, variational
from ldr.inference.arithmetic import exact_bmm, full_precision
from ldr.inference.gaussians import Heads
from ldr.inference.kernels import cpu
from ldr.inference.kernels.cuda.trial import TRIALS
from ldr.inference.precision import factorise
from ldr.inference.regression import Regression, Solution, Solver, pose
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.predictive import Predictive
from ldr.settings import ModelSettings, check_values

# `map` trains on the Laplace evidence: without its log-determinant, Sigma grows without bound.
POSTERIORS: dict[str, Solver] = {
    "laplace": laplace.solve,
    "variational": variational.solve,
    "map": laplace.solve,
}


class Design(NamedTuple):
    """Each row's logit as offset + matrix u, in the whitened head u whose prior is N(0, I)."""

    offset: Float[Tensor, "c tasks m"]
    matrix: Float[Tensor, "c tasks m n"]
    linearisation: Float[Tensor, "c tasks k"]
    """As in `Heads`."""

    @classmethod
    def of(cls, features: Float[Tensor, "c tasks m a"], weights: Weights) -> "Design":
        """theta = mu + L u turns features F into the offset F mu and the matrix F L."""
        mean, factor = weights["head.mean"], weights["head.factor"]
        rows = features.flatten(1, 2).to(mean.dtype)
        both = exact_bmm(rows, torch.cat([factor, mean[..., None]], -1))
        matrix, offset = both.unflatten(1, features.shape[1:3]).split([mean.shape[-1], 1], dim=-1)
        return cls(offset.squeeze(-1), matrix, mean.new_zeros(*features.shape[:2], 0))


class Fit(NamedTuple):
    """Heads that were solved to convergence."""

    heads: Heads
    evidence: Float[Tensor, "c tasks"]
    """NaN where the head could not be solved."""
    residual: Float[Tensor, "c tasks"]
    """The nats that the solver's last step had to gain."""


@dataclass(frozen=True)
class HeadInference:
    """How heads are inferred. `LDRModule` and `BayesianHead` both go through this."""

    likelihood: Likelihood
    posterior: str = ModelSettings.posterior
    solver_steps: int | None = ModelSettings.solver_steps
    solver: str = ModelSettings.solver

    def __post_init__(self) -> None:
        check_values(posterior=self.posterior, solver_steps=self.solver_steps, solver=self.solver)

    @property
    def steps(self) -> int:
        """The solver's steps in `evidence`."""
        return self.solver_steps or self.likelihood.solver_steps

    @property
    def compiles(self) -> bool:
        """Whether work on the CPU goes to the kernels, which cannot run as plain Python."""
        return self.solver == "auto" and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"

    def solver_on(self, device: torch.device) -> Solver:
        """The compiled solver for this device, or else the torch reference."""
        reference = POSTERIORS[self.posterior]
        if device.type == "cpu" and self.compiles:
            return partial(cpu.solver.solve, self.posterior, reference)
        if device.type == "cuda" and self.solver == "auto":
            return partial(TRIALS.solve, self.posterior, reference)
        return reference

    def evidence(
        self, weights: Weights, design: Design, labels: Tensor, mask: Tensor
    ) -> tuple[Float[Tensor, "c tasks"], Solution]:
        """Each task's log evidence or ELBO, differentiable in the weights and the design."""
        with full_precision(mask.device):
            problem, constant = pose(self.likelihood, *design[:2], labels, mask, weights)
            evidence, solution = log_evidence(problem, self.solver_on(mask.device), self.steps)
        return evidence.view(design.offset.shape[:2]) + constant, solution

    @torch.no_grad()
    def fit(
        self,
        weights: Weights,
        design: Design,
        labels: Tensor,
        mask: Tensor,
        prior: Heads | None = None,
    ) -> Fit:
        """Converged posteriors, from a design in float64.

        Earlier heads may be the `prior`, and the evidence is then conditional on their rows.
        """
        problem, constant = pose(self.likelihood, *design[:2], labels, mask, weights)
        problem = prior.as_prior_of(problem) if prior else problem
        solution = self.solver_on(mask.device)(problem, None)
        _, factor, info = factorise(problem.design, solution.curvature, primal=True)
        evidence = torch.where(info == 0, solution.evidence, torch.nan)
        mean, factor, evidence, residual = (
            x.unflatten(0, design.offset.shape[:2])
            for x in (solution.mean, factor, evidence, solution.residual)
        )
        heads = Heads.of(mean, factor, design.linearisation)
        return Fit(prior.updated(heads) if prior else heads, evidence + constant, residual)

    def predictive(
        self,
        weights: Weights,
        mean: Float[Tensor, "c rows"],
        variance: Float[Tensor, "c rows"],
    ) -> Predictive:
        """Of rows whose logits have these moments under each draw."""
        if self.posterior == "map":
            variance = torch.zeros_like(mean)
        mixture = cpu.predictive.CompiledMixture if self.compiles and mean.is_cpu else NormalMixture
        return Predictive(self.likelihood, mixture(mean, variance), weights)


def log_evidence(problem: Regression, solver: Solver, steps: int | None) -> tuple[Tensor, Solution]:
    """Solve outside autograd, then attach the closed-form gradient."""
    with torch.inference_mode():
        solution = solver(problem, steps)
    inputs = problem.offset, problem.design, problem.targets.weight
    return _KnownGradient.apply(*inputs, solution), solution


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, offset: Tensor, design: Tensor, weight: Tensor, solution: Solution
    ) -> Tensor:
        ctx.gradients = solution.offset_gradient, solution.design_gradient, solution.weight_gradient
        return solution.evidence.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (offset, design, weight), by_row = ctx.gradients, upstream.unsqueeze(-1)
        return offset * by_row, design * by_row.unsqueeze(-1), weight * by_row, None
