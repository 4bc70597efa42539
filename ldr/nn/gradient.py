"""A batch's evidence as a function of the position, and its gradient."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.arithmetic import tf32
from ldr.inference.kernels import cpu
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch


class Diagnostics(NamedTuple):
    """What a batch says of each chain."""

    evidence: Float[Tensor, " c"]
    """The sum of the tasks' log evidences, each times its weight. NaN if a head failed."""
    residual: Float[Tensor, " c"]
    """The mean over the heads of the nats that their solver left."""
    failures: Float[Tensor, " c"]
    """Cholesky factorisations that failed."""


def evidence_gradient(
    prior: ModelPrior, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, "c p"], Diagnostics]:
    """By the fused kernels where they apply, and otherwise by autograd around the head solver."""
    network, inference = prior.network, prior.network.inference
    if network.fuses(batch):
        method = inference.posterior, inference.likelihood, inference.steps
        gradient, *found = cpu.fused.gradient(prior, position, batch, *method)
        return gradient, Diagnostics(*found)
    # A user's module may read torch's older precision switches, which raise while ours is set.
    with torch.enable_grad(), nullcontext() if network.encoder.custom else tf32():
        leaf = position.detach().requires_grad_()
        total, diagnostics = weighted_evidence(prior, leaf, batch)
        (gradient,) = torch.autograd.grad(total.sum(), leaf)
    return gradient, diagnostics


def weighted_evidence(
    prior: ModelPrior, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, " c"], Diagnostics]:
    """The sum of the tasks' log evidences, each times its weight, for autograd to differentiate."""
    evidence, solution = prior.network.evidence(prior.weights(position), batch)
    total = (evidence * batch.weight).sum(-1)
    failures = solution.info.view(len(evidence), -1).count_nonzero(-1)
    return total, Diagnostics(
        evidence=torch.where(failures == 0, total.detach().to(position.dtype), torch.nan),
        residual=solution.residual.view(len(evidence), -1).sum(-1) / batch.weight.count_nonzero(),
        failures=failures.float(),
    )
