"""One pass over the tasks, for what their rows say of the effects."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.final_pass import EarlierHeads
from ldr.inference.distributed import DistributedContext
from ldr.inference.gaussians import Heads
from ldr.inference.precision import factorise
from ldr.inference.regression import pose, vecmat
from ldr.likelihoods.base import Weights
from ldr.nn.effects import VALUES
from ldr.nn.network import Network
from ldr.nn.predictor import slices
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import slots_for, sweep
from ldr.ragged.tasks import Indices, Tasks

_BATCH_ROWS, _BATCH_NUMBERS, _FEWEST_ROWS = 16384, 1 << 22, 256


class Slopes(NamedTuple):
    """Of the evidence. All but the first are means over the draws."""

    gradient: Float[Tensor, "c slots outputs"]
    curvature: Float[Tensor, "examples outputs"]
    absorbed: Float[Tensor, "tasks outputs"]
    """How much of its rows' total curvature a task's head takes from a shift of them all."""


def slopes_at(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    earlier: EarlierHeads | None,
    context: DistributedContext,
) -> Slopes:
    """With every head solved under these weights, which are in float64."""
    values = weights[VALUES]
    draws, _, outputs = values.shape
    gradient = torch.zeros_like(values)
    curvature, absorbed = (values.new_zeros(n, outputs) for n in (len(tasks.labels), len(tasks)))
    most = min(_BATCH_ROWS, _BATCH_NUMBERS // max(network.inputs, network.latent_size))
    slots = slots_for(tasks, max(most // outputs, _FEWEST_ROWS))
    for group in context.share(sweep(tasks.lengths, slots)):
        for batch, examples, parts in _batches(tasks, group, slots):
            batch = batch.to(values.device, torch.float64)
            real, levels = batch.mask.bool(), network.effects.level_slots(batch)
            for some in slices(draws, slots // batch.mask.numel()):
                own = {name: weight[some] for name, weight in weights.items()}
                prior = earlier(group).under(some) if earlier else None
                slope, bend, taken = _by_row(network, own, batch, prior, parts)
                for slot in levels:
                    seen = real & (slot >= 0)
                    gradient[some].index_add_(1, slot[seen], slope[:, seen])
                curvature[examples] += bend.sum(0)[real] / draws
                absorbed[group] += taken.sum(0) / draws
    return Slopes(*(context.sum_(x).cpu() for x in (gradient, curvature, absorbed)))


def _batches(tasks: Tasks, group: Indices, slots: int) -> Iterator[tuple[Batch, Tensor, int]]:
    """With their examples, and the number of parts: one, unless the group is one long task."""
    parts = math.ceil((tasks.offsets[group[0] + 1] - tasks.offsets[group[0]]) / slots)
    if parts == 1:
        yield *tasks.batch(group), 1
        return
    for number in range(parts):
        yield *tasks.chunk(group[0], number, parts).batch(np.zeros(1, np.int64)), parts


@torch.no_grad()
def _by_row(
    network: Network, weights: Weights, batch: Batch, prior: Heads | None, parts: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The evidence's slope and the curvature [c, tasks, m, outputs]; and `Slopes.absorbed`."""
    inference, design = network.inference, network.design(weights, batch, prior)
    start, noise = inference.apart(prior) if prior else (None, {})
    given = batch.labels, batch.row_weights, weights, {**batch.extras, **noise}
    problem, _ = pose(network.likelihood, design.offset, design.matrix, *given)
    problem = start.as_prior_of(problem) if start else problem
    # Each part of a long task has a head of its own, and its share of the prior's precision.
    problem = problem._replace(design=problem.design * math.sqrt(parts))
    solution = inference.solver_on(batch.mask.device)(problem, None)
    pull = vecmat(solution.curvature, problem.design)
    taken = (pull * factorise(problem.design, solution.curvature).solve(pull)).sum(-1)
    shape = len(design.offset), len(batch.mask), -1
    slope, bend = (x.unflatten(0, shape).mT for x in (solution.offset_gradient, solution.curvature))
    return slope, bend, taken.view(shape)
