"""Bayesian heads on given features: their evidence, their posteriors and their predictions."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference import laplace, robust, softmax, variational
from ldr.inference.arithmetic import exact_bmm, full_precision
from ldr.inference.gaussians import Heads
from ldr.inference.kernels import cpu
from ldr.inference.kernels.cuda.trial import TRIALS
from ldr.inference.precision import factorise
from ldr.inference.regression import Logits, Regression, Solution, Solver, pose
from ldr.inference.surrogate import learns_extras, surrogate
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras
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
    """Each row's logit as offset + matrix u, in the whitened head u whose prior is N(0, I).

    A task has one head, or one for each class.
    """

    offset: Float[Tensor, "c heads m"]
    matrix: Float[Tensor, "c heads m n"]
    linearisation: Float[Tensor, "c heads k"]
    """As in `Heads`."""

    @classmethod
    def of(cls, features: Float[Tensor, "c tasks m a"], weights: Weights) -> "Design":
        """theta = mu + L u turns features F into the offset F mu and the matrix F L."""
        mean, factor = weights["head.mean"], weights["head.factor"]
        (chains, tasks, rows, size), flat = features.shape, features.flatten(1, 2).to(mean.dtype)
        means = mean.reshape(chains, -1, size).mT
        both = exact_bmm(flat, torch.cat([factor, means], -1)).unflatten(1, (tasks, rows))
        matrix, offset = both.split([size, means.shape[-1]], dim=-1)
        matrix = matrix.unsqueeze(2).expand(-1, -1, means.shape[-1], -1, -1).flatten(1, 2)
        return cls(offset.mT.flatten(1, 2), matrix, mean.new_zeros(*matrix.shape[:2], 0))


class Fit(NamedTuple):
    """Heads that were solved to convergence."""

    heads: Heads
    evidence: Float[Tensor, "c heads"]
    """NaN where the head could not be solved. A task's is the sum over its heads."""
    residual: Float[Tensor, "c heads"]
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

    @property
    def reference(self) -> Solver:
        """The torch solver."""
        if self.likelihood.task_noise:  # whose head is Gaussian under every posterior
            return robust.solve
        if self.likelihood.outputs > 1:
            return partial(softmax.solve, laplace=self.posterior != "variational")
        return POSTERIORS[self.posterior]

    def solver_on(self, device: torch.device) -> Solver:
        """The compiled solver for this device, or else the torch reference."""
        reference = self.reference
        if device.type == "cpu" and self.compiles:
            return partial(cpu.solver.solve, self.posterior, reference)
        if device.type == "cuda" and self.solver == "auto":
            return partial(TRIALS.solve, self.posterior, reference)
        return reference

    def evidence(
        self,
        weights: Weights,
        design: Design,
        labels: Tensor,
        mask: Tensor,
        extras: Extras = NO_EXTRAS,
    ) -> tuple[Float[Tensor, "c tasks"], Solution]:
        """Each task's log evidence or ELBO, differentiable in the weights and the design.

        The `mask` is each row's weight.
        """
        likelihood = self.likelihood
        with full_precision(mask.device):
            problem, constant = pose(likelihood, *design[:2], labels, mask, weights, extras)
            evidence, solution = log_evidence(problem, self.solver_on(mask.device), self.steps)
            if learns_extras(likelihood):
                assert solution.logits
                # Autograd cannot keep tensors that were made in inference mode.
                logits = Logits(*(x.clone() for x in solution.logits))
                noise = None if solution.noise is None else solution.noise.clone()
                term = surrogate(likelihood, self.posterior, problem.targets, logits, noise)
                evidence = evidence + (term - term.detach())
        return self.by_task(evidence.view(design.offset.shape[:2]) + constant), solution

    def by_task(self, by_head: Float[Tensor, "c heads"]) -> Float[Tensor, "c tasks"]:
        """The sums over each task's heads."""
        outputs = self.likelihood.outputs
        return by_head if outputs == 1 else by_head.unflatten(1, (-1, outputs)).sum(-1)

    def apart(self, heads: Heads) -> tuple[Heads, Extras]:
        """The heads' weights, and any noise levels."""
        return heads.without_noise() if self.likelihood.task_noise else (heads, NO_EXTRAS)

    @torch.no_grad()
    def fit(
        self,
        weights: Weights,
        design: Design,
        labels: Tensor,
        mask: Tensor,
        prior: Heads | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Fit:
        """Converged posteriors, from a design in float64.

        Earlier heads may be the `prior`, and the evidence is then conditional on their rows.
        """
        start, noise = self.apart(prior) if prior else (None, NO_EXTRAS)
        extras = {**extras, **noise}
        problem, constant = pose(self.likelihood, *design[:2], labels, mask, weights, extras)
        problem = start.as_prior_of(problem) if start else problem
        solution = self.solver_on(mask.device)(problem, None)
        _, factor, info = factorise(problem.design, solution.curvature, primal=True)
        evidence = torch.where(info == 0, solution.evidence, torch.nan)
        mean, factor, evidence, residual = (
            x.unflatten(0, design.offset.shape[:2])
            for x in (solution.mean, factor, evidence, solution.residual)
        )
        heads = Heads.of(mean, factor, design.linearisation)
        if solution.noise is not None:
            heads = heads.with_noise(solution.noise.unflatten(0, design.offset.shape[:2]))
        return Fit(prior.updated(heads) if prior else heads, evidence + constant, residual)

    def predictive(
        self,
        weights: Weights,
        mean: Float[Tensor, "c *rows"],
        variance: Float[Tensor, "c *rows"],
        extras: Extras = NO_EXTRAS,
        mixture: type[NormalMixture] | None = None,
    ) -> Predictive:
        """Of rows whose logits have these moments under each draw."""
        if self.posterior == "map":
            variance = torch.zeros_like(mean)
        compiled = mixture is None and self.compiles and mean.is_cpu
        mixture = cpu.predictive.CompiledMixture if compiled else mixture or NormalMixture
        return Predictive(self.likelihood, mixture(mean, variance), weights, extras=extras)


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
