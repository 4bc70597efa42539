"""A batch's evidence as a function of the position, and its gradient."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.arithmetic import tf32
from ldr.inference.heads import HeadInference
from ldr.inference.kernels import cpu
from ldr.model.batch import Batch
from ldr.model.prior import Prior


class EvidenceGradient(NamedTuple):
    total: Float[Tensor, " c"]
    """The sum of the tasks' log evidences, each times its weight. NaN if a head failed."""
    gradient: Float[Tensor, "c p"]
    residual: Float[Tensor, " c"]
    """The mean over the heads of the nats that their solver left."""
    failures: Float[Tensor, " c"]
    """Cholesky factorisations that failed."""


def evidence_gradient(
    prior: Prior, heads: HeadInference, position: Float[Tensor, "c p"], batch: Batch
) -> EvidenceGradient:
    if heads.fuses(batch):
        method = heads.posterior, heads.likelihood, heads.steps
        return EvidenceGradient(*cpu.fused.gradient(prior, position, batch, *method))
    # A user's module may read torch's older precision switches, which raise while ours is set.
    backbone = heads.architecture.backbone
    with torch.enable_grad(), nullcontext() if backbone and backbone.kind == "custom" else tf32():
        leaf = position.detach().requires_grad_()
        evidence, solution = heads.evidence(prior.weights(leaf), batch)
        total = (evidence * batch.weight).sum(-1)
        (gradient,) = torch.autograd.grad(total.sum(), leaf)
    failures = solution.info.view_as(evidence).count_nonzero(-1)
    return EvidenceGradient(
        total=torch.where(failures == 0, total.detach().to(position.dtype), torch.nan),
        gradient=gradient,
        residual=solution.residual.view_as(evidence).sum(-1) / batch.weight.count_nonzero(),
        failures=failures.float(),
    )
