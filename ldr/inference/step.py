"""The training step: state and batch in, state and diagnostics out. It never waits for the host."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.dynamics import Schedule, State, advance
from ldr.inference.heads import HeadInference
from ldr.inference.memory import Recalled
from ldr.model.batch import Batch
from ldr.model.prior import Prior


class Diagnostics(NamedTuple):
    evidence: Float[Tensor, ""]
    """An unbiased estimate of the log evidence (or ELBO) summed over all tasks."""
    residual: Float[Tensor, ""]
    """The mean over the batch's heads of the nats that their solver left."""
    failures: Float[Tensor, ""]
    """Cholesky factorisations that failed."""


@dataclass(frozen=True)
class Learner:
    """What stays fixed through training."""

    prior: Prior
    heads: HeadInference
    schedule: Schedule
    recalled: Recalled | None = None
    """What tasks that are no longer at hand said about the position."""


def log_posterior(
    learner: Learner, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"], Diagnostics]:
    """Each chain's log posterior with the heads integrated out (eq. 43), and its gradient."""
    with torch.enable_grad():
        leaf = position.detach().requires_grad_()
        evidence, solution = learner.heads.evidence(learner.prior.weights(leaf), batch)
        total = (evidence * batch.weight).sum(-1)
        (gradient,) = torch.autograd.grad(total.sum(), leaf)
    total, pull = total.detach().to(position.dtype), learner.prior.precision * position
    failures = solution.info.view_as(evidence).count_nonzero(-1)
    value = torch.where(failures == 0, total - 0.5 * (pull * position).sum(-1), torch.nan)
    if learner.recalled:
        earlier, slope = learner.recalled.evidence(position)
        value, gradient = value + earlier, gradient + slope
    diagnostics = Diagnostics(total.mean(), solution.residual.mean(), failures.sum().float())
    return value, gradient - pull, diagnostics


def step(
    learner: Learner, state: State, batch: Batch, generator: torch.Generator | None = None
) -> tuple[State, Diagnostics]:
    value, gradient, diagnostics = log_posterior(learner, state.position, batch)
    state = advance(state, learner.schedule, value, gradient, learner.prior.optimisable, generator)
    return state, diagnostics
