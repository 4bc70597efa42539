"""The training step: state and batch in, state and diagnostics out. It never waits for the host."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.distributed import SINGLE_PROCESS, DistributedContext
from ldr.inference.dynamics import Schedule, State, advance, move
from ldr.inference.graphs import Graphs, static
from ldr.inference.kernels import cpu
from ldr.nn.gradient import Diagnostics, evidence_gradient
from ldr.nn.laplace_prior import LaplacePrior
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch


@dataclass(frozen=True, eq=False)
class Learner:
    """What stays fixed through training."""

    prior: ModelPrior
    schedule: Schedule
    earlier: LaplacePrior | None = None
    """What tasks that are no longer at hand said about the position."""
    context: DistributedContext = SINGLE_PROCESS


def log_posterior(
    learner: Learner, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"], Diagnostics]:
    """Each chain's log posterior with the heads integrated out (eq. 43), and its gradient."""
    gradient, diagnostics = evidence_gradient(learner.prior, position, batch)
    pull = learner.prior.precision * position
    value = torch.sub(diagnostics.evidence, torch.linalg.vecdot(pull, position), alpha=0.5)
    if learner.earlier:
        evidence, slope = learner.earlier.evidence(position)
        value, gradient = value + evidence, gradient + slope
    return value, gradient - pull, diagnostics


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
    elif learner.prior.network.inference.compiles and state.position.is_cpu:
        mover = cpu.dynamics.move
    value, gradient, diagnostics = evaluate(learner, state.position, batch)
    if (context := learner.context).size > 1:
        summed = diagnostics._replace(failures=diagnostics.failures * context.size)
        gradient, value, *averages = context.mean(gradient, value, *summed)
        diagnostics = Diagnostics(*averages)
    optimisable = learner.prior.optimisable
    state = advance(state, learner.schedule, value, gradient, optimisable, generator, mover)
    return state, diagnostics
