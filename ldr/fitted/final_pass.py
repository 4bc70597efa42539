"""Solving heads to convergence, on all their rows and under every draw.

Training ends with this, and adding or updating a task is this again.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.errors import LDRError
from ldr.inference.distributed import SINGLE_PROCESS, DistributedContext
from ldr.inference.expectation_propagation import fit_in_chunks
from ldr.inference.gaussians import Heads
from ldr.inference.heads import Fit, HeadInference
from ldr.likelihoods.base import Weights
from ldr.nn.network import Network
from ldr.nn.predictor import slices
from ldr.nn.store import HeadSizes, pack
from ldr.progress import Progress
from ldr.ragged.buckets import slots_for, sweep
from ldr.ragged.tasks import Indices, Tasks

log = logging.getLogger(__name__)

EarlierHeads = Callable[[Indices], Heads]
"""Gives the posteriors that the tasks with these numbers already have."""

_BATCH_ROWS, _GPU_FACTOR = 16384, 16
_BATCH_NUMBERS, _FEWEST_ROWS = 1 << 24, 256
_UNCONVERGED = 1e-3


class Solved(NamedTuple):
    """Every task's head under every draw."""

    packed: Tensor
    """[tasks, draws, numbers], as a `HeadStore` keeps them."""
    evidence: NDArray[np.float64]
    """[tasks, draws]"""


def solve(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    earlier: EarlierHeads | None = None,
    progress: Progress | None = None,
    context: DistributedContext = SINGLE_PROCESS,
) -> Solved:
    """Runs on the weights' device. Tasks with no rows are passed over, and left as zeros.

    Any `earlier` heads are the tasks' priors. Each rank solves its share, and all get the whole.
    """
    weights, lengths = network.encoder.in_double(weights), tasks.lengths
    draws, on_cpu = len(weights["head.mean"]), weights["head.mean"].is_cpu
    packed = np.zeros((len(tasks), draws, HeadSizes.of(network).numbers), np.float32)
    evidence, residual = np.zeros((2, len(tasks), draws))
    rows = min(_BATCH_ROWS, _BATCH_NUMBERS // max(network.inputs, 1) + _FEWEST_ROWS)
    rows = max(rows // network.likelihood.outputs, min(rows, _FEWEST_ROWS))
    slots = slots_for(tasks, tasks.batch_rows(rows if on_cpu else rows * _GPU_FACTOR))
    # A job is a batch of tasks under some of the draws, so that one huge task is shared out too.
    jobs = [
        (group, some)
        for group in sweep(lengths, slots, network.latent_size // 4)
        for some in slices(draws, slots // (len(group) * int(lengths[group].max())))
    ]
    own = context.share(jobs)
    work = np.cumsum([lengths[group].sum() for group, _ in own])
    for (group, some), done in zip(own, work, strict=True):
        prior = earlier(group).under(some) if earlier else None
        fit = _fit(network, {k: w[some] for k, w in weights.items()}, tasks, group, slots, prior)
        packed[group, some] = pack(fit.heads, len(group)).cpu().numpy()
        for whole, by_head in ((evidence, fit.evidence), (residual, fit.residual)):
            whole[group, some] = network.inference.by_task(by_head).cpu().numpy().T
        if progress:
            progress(int(done), int(work[-1]))
    for result in (packed, evidence, residual):
        context.sum_(torch.from_numpy(result))
    if not np.isfinite(evidence).all():
        raise LDRError(
            "The heads cannot be solved under the trained weights. "
            "Train again with a lower hyperposterior.learning_rate."
        )
    if unconverged := int((residual > _UNCONVERGED).any(1).sum()):
        log.warning(f"The heads of {unconverged:,} tasks stopped short of convergence.")
    return Solved(torch.from_numpy(packed), evidence)


def _fit(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    group: Indices,
    slots: int,
    prior: Heads | None,
) -> Fit:
    """In one batch, unless the group is one task with more rows than `slots`."""
    count = math.ceil((tasks.offsets[group[0] + 1] - tasks.offsets[group[0]]) / slots)

    def fit_chunk(inference: HeadInference, number: int, prior: Heads | None) -> Fit:
        if count == 1:
            batch, _ = tasks.batch(group)
        else:
            batch, _ = tasks.chunk(group[0], number, count).batch(np.zeros(1, np.int64))
        batch = batch._replace(tasks=torch.from_numpy(group))
        batch = batch.to(weights["head.mean"].device, torch.float64)
        return replace(network, inference=inference).fit(weights, batch, prior)

    return fit_in_chunks(network.inference, fit_chunk, count, prior)
