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
from ldr.fitted.contents import Contents, Progress
from ldr.fitted.store import HeadStore, pack, packed_sizes
from ldr.inference.heads import HeadInference, Heads
from ldr.inference.memory import Memory
from ldr.model.architecture import Weights
from ldr.model.prior import Prior

log = logging.getLogger(__name__)

_BATCH_ROWS = 16384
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
) -> Solved:
    """Runs on the weights' device. Tasks with no rows are passed over, and left as zeros.

    `start` gives the posteriors that the tasks with these numbers already have.
    """
    architecture = inference.architecture
    exact = {name: weight.double() for name, weight in weights.items()}
    draws, device = len(weights["head.mean"]), weights["head.mean"].device
    packed = torch.zeros(len(tasks), draws, sum(packed_sizes(architecture)), dtype=torch.float32)
    evidence, unconverged = np.zeros((len(tasks), draws)), np.zeros(len(tasks), bool)
    done, total = 0, int(np.count_nonzero(tasks.lengths)) * draws
    for group in sweep(tasks.lengths, slots_for(tasks, _BATCH_ROWS), architecture.latent_size // 4):
        batch = tasks.batch(group)[0].to(device, torch.float64)
        earlier = start(group) if start else None
        together = max(1, _BATCH_ROWS // batch.mask.numel())
        for first in range(0, draws, together):
            some = slice(first, first + together)
            heads = earlier and Heads(*(part[some] for part in earlier))
            fit = inference.fit({k: w[some] for k, w in exact.items()}, batch, heads)
            if not fit.evidence.isfinite().all():
                raise LDRError(
                    "The heads cannot be solved under the trained weights. "
                    "Train again with a lower hyperposterior.learning_rate."
                )
            packed[group, some] = pack(fit.heads).cpu()
            evidence[group, some] = fit.evidence.T.cpu().numpy()
            unconverged[group] |= (fit.residual > _UNCONVERGED).any(0).cpu().numpy()
            done += fit.evidence.numel()
            if progress:
                progress(done, total)
    if unconverged.any():
        log.warning(f"The heads of {unconverged.sum():,} tasks stopped short of convergence.")
    return Solved(packed, evidence)


def solve_heads(
    corpus: Corpus,
    inference: HeadInference,
    weights: Weights,
    settings: dict[str, Any],
    memory: Memory,
    progress: Progress | None = None,
) -> Contents:
    """The finished model, on the CPU."""
    schema, tasks = corpus.schema, corpus.train
    # Heads are solved under exactly the float32 weights that are saved.
    weights = {name: weight.detach().float() for name, weight in weights.items()}
    packed, evidence = solve(inference, weights, schema.samples(tasks), progress=progress)
    summary = pd.DataFrame(
        {
            "rows": tasks.lengths,
            "evidence": evidence.mean(1) - tasks.lengths * math.log(schema.label.scale),
            "digest": tasks.digests(),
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
