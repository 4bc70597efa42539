"""The two halves of a training step, a gradient and a move. Neither waits for the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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


def with_prior(
    learner: Learner, position: Float[Tensor, "c p"], evidence: Float[Tensor, " c"]
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"]]:
    """The log posterior for this evidence, and the pull that the prior takes off its gradient."""
    pull = learner.prior.precision * position
    value = torch.sub(evidence, torch.linalg.vecdot(pull, position), alpha=0.5)
    if learner.earlier:
        earlier, slope = learner.earlier.evidence(position)
        value, pull = value + earlier, pull - slope
    return value, pull


def log_posterior(
    learner: Learner, position: Float[Tensor, "c p"], batch: Batch
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"], Diagnostics]:
    """Each chain's log posterior with the heads integrated out (eq. 43), and its gradient."""
    gradient, diagnostics = evidence_gradient(learner.prior, position, batch)
    value, pull = with_prior(learner, position, diagnostics.evidence)
    return value, gradient - pull, diagnostics


def evaluate(
    learner: Learner, position: Float[Tensor, "c p"], batch: Batch, graphs: Graphs | None = None
) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"], Diagnostics]:
    """`log_posterior`, through a graph if there are any."""
    if graphs is None or graphs.failed:
        return log_posterior(learner, position, batch)
    return graphs(log_posterior, learner, position, static(batch))


def averaged(context: DistributedContext, *results: Any) -> tuple[Any, ...]:
    """Some tensors and then `Diagnostics`, over the ranks, each of which had its own batch."""
    if context.size == 1:
        return results
    *tensors, diagnostics = results
    summed = diagnostics._replace(failures=diagnostics.failures * context.size)
    means = context.mean(*tensors, *summed)
    return *means[: len(tensors)], Diagnostics(*means[len(tensors) :])


def moved(
    prior: ModelPrior,
    schedule: Schedule,
    state: State,
    value: Float[Tensor, " c"],
    gradient: Float[Tensor, "c p"],
    generator: torch.Generator | None = None,
    graphs: Graphs | None = None,
) -> State:
    """Ranks that bring equal gradients and generators all make the same move."""
    mover: Callable[..., State] = move
    if graphs is not None and not graphs.failed:
        mover = partial(graphs, move)
    elif prior.network.inference.compiles and state.position.is_cpu:
        mover = cpu.dynamics.move
    return advance(state, schedule, value, gradient, prior.optimisable, generator, mover)
