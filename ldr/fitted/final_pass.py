"""Solving heads to convergence, on all their rows and under every draw.

Training ends with this, and adding or updating a task is this again.
"""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.data.batching import slots_for, sweep
from ldr.data.corpus import Corpus
from ldr.data.tasks import Indices, Tasks
from ldr.errors import LDRError
from ldr.fitted import rivals
from ldr.fitted.contents import Contents
from ldr.fitted.store import HeadStore, pack, packed_sizes
from ldr.inference.heads import HeadInference, Heads
from ldr.inference.memory import Memory
from ldr.inference.pieces import fit_in_pieces
from ldr.inference.ranks import ALONE, Ranks
from ldr.model.architecture import Weights
from ldr.model.batch import Batch
from ldr.model.prior import Prior
from ldr.progress import Progress

log = logging.getLogger(__name__)

_BATCH_ROWS, _GPU_FACTOR = 16384, 16
_BATCH_NUMBERS, _FEWEST_ROWS = 1 << 24, 256
_UNCONVERGED = 1e-3


class Solved(NamedTuple):
    packed: Tensor
    """[tasks, draws, numbers], as a `HeadStore` keeps them."""
    evidence: NDArray[np.float64]
    """[tasks, draws], of the coded labels."""


def affordable_draws(prior: Prior, megabytes: float) -> int:
    """How many draws, each with a head for every task, fit the budget. One always does."""
    heads = prior.tasks * sum(packed_sizes(prior.architecture))
    numbers = heads + prior.size + prior.architecture.head_size**2
    return max(1, int(megabytes * 1e6 // (4 * numbers)))


def solve(
    inference: HeadInference,
    weights: Weights,
    tasks: Tasks,
    start: Callable[[Indices], Heads] | None = None,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> Solved:
    """Runs on the weights' device. Tasks with no rows are passed over, and left as zeros.

    `start` gives the posteriors that the tasks with these numbers already have. Each of the `ranks`
    solves its share, and all get the whole.
    """
    architecture, lengths = inference.architecture, tasks.lengths
    exact = {name: weight.double() for name, weight in weights.items()}
    draws, device = len(weights["head.mean"]), weights["head.mean"].device
    packed = torch.zeros(len(tasks), draws, sum(packed_sizes(architecture)), dtype=torch.float32)
    evidence, residual = torch.zeros(2, len(tasks), draws, dtype=torch.float64)
    rows = min(_BATCH_ROWS, _BATCH_NUMBERS // max(architecture.inputs, 1) + _FEWEST_ROWS)
    slots = slots_for(tasks, rows * (1 if device.type == "cpu" else _GPU_FACTOR))
    # A job is a batch of tasks under some of the draws, so that one huge task is shared out too.
    jobs = []
    for group in sweep(lengths, slots, architecture.latent_size // 4):
        together = max(1, slots // (len(group) * int(lengths[group].max())))
        jobs += [(group, slice(first, first + together)) for first in range(0, draws, together)]
    own = ranks.share(jobs)
    work = np.cumsum([lengths[group].sum() for group, _ in own])
    for (group, some), done in zip(own, work, strict=True):
        earlier = start and Heads(*(part[some] for part in start(group)))
        pieces = _pieces(tasks, group, slots, device)
        fit = fit_in_pieces(inference, {k: w[some] for k, w in exact.items()}, *pieces, earlier)
        packed[group, some] = pack(fit.heads).cpu()
        evidence[group, some], residual[group, some] = fit.evidence.T.cpu(), fit.residual.T.cpu()
        if progress:
            progress(int(done), int(work[-1]))
    for result in (packed, evidence, residual):
        ranks.sum_(result)
    if not evidence.isfinite().all():
        raise LDRError(
            "The heads cannot be solved under the trained weights. "
            "Train again with a lower hyperposterior.learning_rate."
        )
    if unconverged := int((residual > _UNCONVERGED).any(1).sum()):
        log.warning(f"The heads of {unconverged:,} tasks stopped short of convergence.")
    return Solved(packed, evidence.numpy())


def _pieces(
    tasks: Tasks, group: Indices, slots: int, device: torch.device
) -> tuple[Callable[[int], Batch], int]:
    """A maker of batches, and their number: one, unless a task has more rows than `slots`."""
    count = math.ceil((tasks.offsets[group[0] + 1] - tasks.offsets[group[0]]) / slots)

    def piece(number: int) -> Batch:
        part = tasks if count == 1 else tasks.piece(group[0], number, count)
        batch, _ = part.batch(group if count == 1 else np.zeros(1, np.int64))
        return batch._replace(tasks=torch.from_numpy(group)).to(device, torch.float64)

    return piece, count


def solve_heads(
    corpus: Corpus,
    inference: HeadInference,
    weights: Weights,
    settings: dict[str, Any],
    memory: Memory,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> Contents:
    """The finished model, on the CPU."""
    schema, tasks = corpus.schema, corpus.train
    # Heads are solved under exactly the float32 weights that are saved.
    weights = {name: weight.detach().float() for name, weight in weights.items()}
    digests = tasks.digests()  # whose scratch memory would otherwise come on top of the heads'
    packed, evidence = solve(inference, weights, schema.samples(tasks), None, progress, ranks)
    summary = pd.DataFrame(
        {
            "rows": tasks.lengths,
            "evidence": evidence.mean(1) - tasks.lengths * math.log(schema.label.scale),
            "digest": digests,
        },
        index=pd.Index(corpus.task_ids, name="task"),
    )
    architecture = inference.architecture
    classes = schema.roles.layout == "classes"
    stand_ins = rivals.make(architecture, weights, tasks) if classes else None
    if architecture.backbone:
        backbone = copy.deepcopy(architecture.backbone).to("cpu", torch.float32)
        architecture = replace(architecture, backbone=backbone)
    return Contents(
        schema=schema,
        inference=replace(inference, architecture=architecture),
        weights={name: weight.cpu() for name, weight in weights.items()},
        tasks=summary,
        heads=HeadStore.holding(architecture, packed),
        submissions=np.zeros((0, 2), np.int64),
        reach=float(np.quantile(tasks.inputs.norm(dim=1).numpy(), 0.999)),
        rivals=stand_ins,
        settings=settings,
        memory=memory.copy,
    )
