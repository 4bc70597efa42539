"""The training step: state and batch in, state and diagnostics out. It never waits for the host."""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.arithmetic import tf32
from ldr.inference.dynamics import Schedule, State, advance
from ldr.inference.graphs import Graphs, static
from ldr.inference.heads import HeadInference
from ldr.inference.memory import Recalled
from ldr.inference.ranks import ALONE, Ranks
from ldr.model.batch import Batch
from ldr.model.prior import Prior


class Diagnostics(NamedTuple):
    evidence: Float[Tensor, ""]
    """An unbiased estimate of the log evidence (or ELBO) summed over all tasks."""
    residual: Float[Tensor, ""]
    """The mean over the batch's heads of the nats that their solver left."""
    failures: Float[Tensor, ""]
    """Cholesky factorisations that failed."""


@dataclass(frozen=True, eq=False)
class Learner:
    """What stays fixed through training."""

    prior: Prior
    heads: HeadInference
    schedule: Schedule
    recalled: Recalled | None = None
    """What tasks that are no longer at hand said about the position."""
    ranks: Ranks = ALONE


def log_posterior(
    learner: Learner, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"], Diagnostics]:
    """Each chain's log posterior with the heads integrated out (eq. 43), and its gradient."""
    # A user's module may read torch's older precision switches, which raise while ours is set.
    backbone = learner.heads.architecture.backbone
    with torch.enable_grad(), nullcontext() if backbone and backbone.kind == "custom" else tf32():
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
    residual = solution.residual.view_as(evidence).sum(-1) / batch.weight.count_nonzero()
    return (
        value,
        gradient - pull,
        Diagnostics(total.mean(), residual.mean(), failures.sum().float()),
    )


def step(
    learner: Learner,
    state: State,
    batch: Batch,
    generator: torch.Generator | None = None,
    graphs: Graphs | None = None,
) -> tuple[State, Diagnostics]:
    """Every rank brings its own batch and an equal generator, and all make the same move."""
    launch: Callable[..., Any] = operator.call
    if graphs is not None and not graphs.failed:
        launch, batch = graphs, static(batch)
    value, gradient, (evidence, residual, failures) = launch(
        log_posterior, learner, state.position, batch
    )
    gradient, value, *diagnostics = learner.ranks.mean(
        gradient, value, evidence, residual, failures * learner.ranks.size
    )
    optimisable = learner.prior.optimisable
    state = advance(state, learner.schedule, value, gradient, optimisable, generator, launch)
    return state, Diagnostics(*diagnostics)
