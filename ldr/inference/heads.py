"""From shared weights and a batch to each task's evidence, posterior and predictions."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import solve_triangular

from ldr.errors import check_at_least, check_choice
from ldr.inference import laplace, variational
from ldr.inference.arithmetic import exact_bmm, full_precision
from ldr.inference.kernels import cpu
from ldr.inference.kernels.cuda.trial import TRIALS
from ldr.inference.precision import factorise
from ldr.inference.predictive import Mixture
from ldr.inference.regression import Regression, Solution, Solver, matvec, pose
from ldr.model.architecture import Architecture, Weights
from ldr.model.batch import Batch
from ldr.model.likelihoods import LIKELIHOODS, Likelihood
from ldr.model.network import deviation_inputs, head_inputs

SOLVERS = ("auto", "torch")

# `map` trains on the Laplace evidence: without its log-determinant, Sigma grows without bound.
POSTERIORS: dict[str, Solver] = {
    "laplace": laplace.solve,
    "variational": variational.solve,
    "map": laplace.solve,
}

_ANCHOR_STEPS = 2
_LARGEST_FUSED_HEAD, _MOST_FUSED_OVERLAP = 128, 3
_CHEAP_NETWORK = 4096  # weights, which cost the kernels less than a row of a head costs torch


class _Packed(NamedTuple):
    packed: Float[Tensor, "c tasks numbers"]
    """The mean, then the factor's lower triangle, row by row."""
    anchor: Float[Tensor, "c tasks k"]
    """Under soft sharing, the whitened head at which the LDR is linearised. Otherwise empty."""


class Heads(_Packed):
    """Whitened posteriors u ~ N(mean, (factor factor')^-1). The prior is zeros and I."""

    @classmethod
    def of(cls, mean: Tensor, factor: Tensor, anchor: Tensor) -> "Heads":
        rows, columns = torch.tril_indices(*factor.shape[-2:], device=factor.device)
        return cls(torch.cat([mean, factor[..., rows, columns]], dim=-1), anchor)

    @property
    def size(self) -> int:
        """The n for which there are n + n (n + 1) / 2 numbers."""
        return (math.isqrt(9 + 8 * self.packed.shape[-1]) - 3) // 2

    @property
    def mean(self) -> Float[Tensor, "c tasks n"]:
        return self.packed[..., : self.size].double()

    @cached_property
    def factor(self) -> Float[Tensor, "c tasks n n"]:
        size, triangle = self.size, self.packed[..., self.size :].double()
        factor = triangle.new_zeros(*triangle.shape[:-1], size, size)
        rows, columns = torch.tril_indices(size, size, device=factor.device)
        factor[..., rows, columns] = triangle
        return factor


class Fit(NamedTuple):
    heads: Heads
    evidence: Float[Tensor, "c tasks"]
    """NaN where the head could not be solved."""
    residual: Float[Tensor, "c tasks"]


@dataclass(frozen=True)
class HeadInference:
    """One interface to the three posteriors and the three kinds of sharing."""

    architecture: Architecture
    posterior: str = "variational"
    steps: int = 3
    """Solver steps in training. Saved heads are solved to convergence."""
    solver: str = "auto"
    """`auto` uses the compiled kernels, and `torch` the reference that they are tested against."""

    def __post_init__(self) -> None:
        check_choice("posterior", self.posterior, POSTERIORS)
        check_choice("solver", self.solver, SOLVERS)
        check_at_least("solver steps", self.steps, 1)

    @property
    def likelihood(self) -> Likelihood:
        return LIKELIHOODS[self.architecture.likelihood]

    @property
    def compiles(self) -> bool:
        """Whether work on the CPU goes to the kernels, which cannot run as plain Python."""
        return self.solver == "auto" and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"

    def solver_on(self, device: torch.device) -> Solver:
        reference = POSTERIORS[self.posterior]
        if device.type == "cpu" and self.compiles:
            return partial(cpu.solver.solve, self.posterior, reference)
        if device.type == "cuda" and self.solver == "auto":
            return partial(TRIALS.solve, self.posterior, reference)
        return reference

    @property
    def fusible(self) -> bool:
        """Whether the CPU kernels can run the network as well as the heads."""
        shape = self.architecture
        usual = shape.sharing == "hard" and not shape.backbone
        return self.compiles and usual and shape.head_size <= _LARGEST_FUSED_HEAD

    def fuses(self, batch: Batch) -> bool:
        """Whether they do on this batch. They repeat it for each task that shares a row."""
        if not (self.fusible and batch.inputs.is_cpu) or torch.is_autocast_enabled("cpu"):
            return False
        shape = self.architecture
        if (shape.inputs + shape.features) * shape.hidden <= _CHEAP_NETWORK:
            return True
        return int(batch.mask.count_nonzero()) <= _MOST_FUSED_OVERLAP * len(batch.inputs)

    def evidence(self, weights: Weights, batch: Batch) -> tuple[Float[Tensor, "c tasks"], Solution]:
        """Each task's log evidence or ELBO, differentiable in the weights."""
        features = head_inputs(self.architecture, weights, batch, training=True)
        with full_precision(features.device):
            problem, constant, _ = self._pose(weights, batch, features)
            evidence, solution = log_evidence(problem, self.solver_on(features.device), self.steps)
        return evidence.view(features.shape[:2]) + constant, solution

    @torch.no_grad()
    def fit(self, weights: Weights, batch: Batch, start: Heads | None = None) -> Fit:
        """Converged posteriors. Give it float64 weights and inputs.

        Heads to `start` from stand in for the prior, so the evidence is conditional on their rows.
        """
        fit = (self._fit_fused if self.fuses(batch) else self._fit)(weights, batch, start)
        return fit if start is None else fit._replace(heads=_compose(start, fit.heads))

    def _fit_fused(self, weights: Weights, batch: Batch, start: Heads | None) -> Fit:
        earlier = None if start is None else start.packed
        packed, *results = cpu.fused.fit(weights, batch, earlier, self.posterior, self.likelihood)
        return Fit(Heads(packed, packed[..., :0]), *results)

    def _fit(self, weights: Weights, batch: Batch, start: Heads | None) -> Fit:
        features = head_inputs(self.architecture, weights, batch)
        anchor = None if start is None else start.anchor
        problem, constant, anchor = self._pose(weights, batch, features, anchor)
        if start is not None:
            problem = _given(problem, start)
        solution = self.solver_on(features.device)(problem, None)
        _, factor, info = factorise(problem.design, solution.curvature, primal=True)
        evidence = torch.where(info == 0, solution.evidence, torch.nan)
        mean, factor, evidence, residual = (
            x.unflatten(0, features.shape[:2])
            for x in (solution.mean, factor, evidence, solution.residual)
        )
        return Fit(Heads.of(mean, factor, anchor), evidence + constant, residual)

    @torch.no_grad()
    def predict(self, weights: Weights, batch: Batch, heads: Heads) -> Mixture:
        """The predictive distribution of each row that is not padding, task after task."""
        if self.fuses(batch):
            mean, variance = cpu.fused.logits(weights, batch, heads.packed).unbind(-1)
        else:
            mean, variance = self._logits(weights, batch, heads)
        if self.posterior == "map":
            variance = torch.zeros_like(mean)
        if "noise" in weights:
            variance = variance + weights["noise"].square().view(-1, 1, 1)
        mean, variance = mean.flatten(1), variance.flatten(1)
        if not (real := batch.mask.flatten().bool()).all():
            mean, variance = mean[:, real], variance[:, real]
        return Mixture(self.architecture.likelihood, mean, variance, self.compiles and mean.is_cpu)

    def _logits(self, weights: Weights, batch: Batch, heads: Heads) -> tuple[Tensor, Tensor]:
        """The mean and variance of each row's logit."""
        offset, design = _whiten(weights, head_inputs(self.architecture, weights, batch))
        design = self._with_deviation(weights, batch, design, heads.anchor)
        half = solve_triangular(heads.factor, design.mT, upper=False)
        return offset + (design @ heads.mean.unsqueeze(-1)).squeeze(-1), half.square().sum(-2)

    def _pose(
        self, weights: Weights, batch: Batch, features: Tensor, anchor: Tensor | None = None
    ) -> tuple[Regression, Tensor, Tensor]:
        """The regression, the constant that its evidence lacks, and the anchor."""
        likelihood, (offset, design) = self.likelihood, _whiten(weights, features)

        def posed(anchor: Tensor | None) -> tuple[Regression, Tensor]:
            full = (
                design if anchor is None else self._with_deviation(weights, batch, design, anchor)
            )
            noise = weights.get("noise")
            return pose(likelihood, offset, full, batch.labels, batch.mask, noise)

        @torch.no_grad()
        def head_at(anchor: Tensor | None) -> Tensor:
            solver = replace(self, posterior="laplace").solver_on(offset.device)
            mode = solver(posed(anchor)[0], _ANCHOR_STEPS).mean
            return mode[:, : design.shape[-1]].unflatten(0, offset.shape[:2]).to(offset.dtype)

        if self.architecture.sharing != "soft":
            return *posed(None), offset.new_zeros(*offset.shape[:2], 0)
        # The rigid model's head takes credit for what the deviation explains, and sigma_Pi then
        # runs away. So solve once more, linearised there.
        anchor = head_at(head_at(None)) if anchor is None else anchor
        return *posed(anchor), anchor

    def _with_deviation(
        self, weights: Weights, batch: Batch, design: Tensor, anchor: Tensor
    ) -> Tensor:
        if self.architecture.sharing != "soft":
            return design
        head = weights["head.mean"].unsqueeze(1) + anchor @ weights["head.factor"].mT
        head = head[..., : self.architecture.features]
        columns = deviation_inputs(self.architecture, weights, batch, head)
        return torch.cat([design, columns * weights["deviation"].view(-1, 1, 1, 1)], dim=-1)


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


def _whiten(weights: Weights, features: Tensor) -> tuple[Tensor, Tensor]:
    """theta = mu + L u turns features F into the offset F mu and the design F L."""
    mean, factor = weights["head.mean"], weights["head.factor"]
    both = exact_bmm(
        features.flatten(1, 2).to(mean.dtype), torch.cat([factor, mean[..., None]], -1)
    )
    design, offset = both.unflatten(1, features.shape[1:3]).split([mean.shape[-1], 1], dim=-1)
    return offset.squeeze(-1), design


def _given(problem: Regression, start: Heads) -> Regression:
    """The same regression in v, where u = mean + factor^-T v, so that `start` is N(0, I)."""
    mean, factor = start.mean.flatten(0, 1), start.factor.flatten(0, 1)
    design = solve_triangular(factor.mT, problem.design, upper=True, left=False)
    return problem._replace(offset=problem.offset + matvec(problem.design, mean), design=design)


def _compose(start: Heads, update: Heads) -> Heads:
    """From a posterior of the v of `_given` back to one of u."""
    step = solve_triangular(start.factor.mT, update.mean.unsqueeze(-1), upper=True)
    return Heads.of(start.mean + step.squeeze(-1), start.factor @ update.factor, update.anchor)
