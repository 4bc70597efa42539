"""The final pass: solve every task's head under every draw, on all its rows, to convergence."""

import logging
import math

import numpy as np
import pandas as pd
import torch

from ldr.data.batching import sweep
from ldr.data.corpus import Corpus
from ldr.errors import LDRError
from ldr.fitted.model import FittedModel, Progress
from ldr.fitted.store import HeadStore, pack, packed_sizes
from ldr.inference.heads import HeadInference
from ldr.model.architecture import Weights
from ldr.model.prior import Prior

log = logging.getLogger(__name__)

_BATCH_ROWS = 16384
_UNCONVERGED = 1e-3


def affordable_draws(prior: Prior, megabytes: float) -> int:
    """How many draws, each with a head for every task, fit the budget. One always does."""
    heads = prior.tasks * sum(packed_sizes(prior.architecture))
    numbers = heads + prior.size + prior.architecture.head_size**2
    return max(1, int(megabytes * 1e6 // (4 * numbers)))


def solve_heads(
    corpus: Corpus, inference: HeadInference, weights: Weights, progress: Progress | None = None
) -> FittedModel:
    """Runs on the weights' device, and returns a model on the CPU."""
    architecture, tasks = inference.architecture, corpus.train
    # Heads are solved under exactly the float32 weights that are saved.
    weights = {name: weight.detach().float() for name, weight in weights.items()}
    exact = {name: weight.double() for name, weight in weights.items()}
    draws, device = len(weights["head.mean"]), weights["head.mean"].device
    packed = torch.empty(len(tasks), draws, sum(packed_sizes(architecture)))
    evidence, unconverged = np.zeros(len(tasks)), np.zeros(len(tasks), bool)
    done = 0
    for group in sweep(tasks.lengths, _BATCH_ROWS, architecture.latent_size // 4):
        batch = tasks.batch(group)[0].to(device, torch.float64)
        together = max(1, _BATCH_ROWS // batch.mask.numel())
        for start in range(0, draws, together):
            some = slice(start, start + together)
            fit = inference.fit({k: w[some] for k, w in exact.items()}, batch)
            if not fit.evidence.isfinite().all():
                raise LDRError(
                    "The heads cannot be solved under the trained weights. "
                    "Train again with a lower hyperposterior.learning_rate."
                )
            packed[group, some] = pack(fit.heads).cpu()
            evidence[group] += fit.evidence.sum(0).cpu().numpy() / draws
            unconverged[group] |= (fit.residual > _UNCONVERGED).any(0).cpu().numpy()
            done += fit.evidence.numel()
            if progress:
                progress(done, len(tasks) * draws)
    if unconverged.any():
        log.warning(f"The heads of {unconverged.sum():,} tasks stopped short of convergence.")
    evidence -= tasks.lengths * math.log(corpus.schema.label.scale)  # in the label's own units
    summary = pd.DataFrame(
        {"rows": tasks.lengths, "evidence": evidence, "digest": tasks.digests()},
        index=pd.Index(corpus.task_ids, name="task"),
    )
    weights = {name: weight.cpu() for name, weight in weights.items()}
    store = HeadStore.holding(architecture, packed)
    return FittedModel(corpus.schema, inference, weights, summary, store)
