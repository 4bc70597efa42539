"""The training step: state and batch in, state and diagnostics out. It never waits for the host."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.dynamics import Schedule, State, advance, move
from ldr.inference.gradient import evidence_gradient
from ldr.inference.graphs import Graphs, static
from ldr.inference.heads import HeadInference
from ldr.inference.kernels import cpu
from ldr.inference.memory import Recalled
from ldr.inference.ranks import ALONE, Ranks
from ldr.model.batch import Batch
from ldr.model.prior import Prior


class Diagnostics(NamedTuple):
    evidence: Float[Tensor, " c"]
    """An unbiased estimate of the log evidence (or ELBO) summed over all tasks."""
    residual: Float[Tensor, " c"]
    """The mean over the batch's heads of the nats that their solver left."""
    failures: Float[Tensor, " c"]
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
    total, gradient, *checks = evidence_gradient(learner.prior, learner.heads, position, batch)
    pull = learner.prior.precision * position
    value = torch.sub(total, torch.linalg.vecdot(pull, position), alpha=0.5)
    if learner.recalled:
        earlier, slope = learner.recalled.evidence(position)
        value, gradient = value + earlier, gradient + slope
    return value, gradient - pull, Diagnostics(total, *checks)


def step(
    learner: Learner,
    state: State,
    batch: Batch,
    generator: torch.Generator | None = None,
    graphs: Graphs | None = None,
) -> tuple[State, Diagnostics]:
    """Every rank brings its own batch and an equal generator, and all make the same move."""
    evaluate, mover = log_posterior, move
    if graphs is not None and not graphs.failed:
        evaluate, mover, batch = partial(graphs, evaluate), partial(graphs, mover), static(batch)
    elif learner.heads.compiles and state.position.is_cpu:
        mover = cpu.dynamics.move
    value, gradient, diagnostics = evaluate(learner, state.position, batch)
    if (ranks := learner.ranks).size > 1:
        summed = diagnostics._replace(failures=diagnostics.failures * ranks.size)
        gradient, value, *averages = ranks.mean(gradient, value, *summed)
        diagnostics = Diagnostics(*averages)
    optimisable = learner.prior.optimisable
    state = advance(state, learner.schedule, value, gradient, optimisable, generator, mover)
    return state, diagnostics
