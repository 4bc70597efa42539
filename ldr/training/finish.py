"""From the draws that training kept to a model that can predict, adapt and be trained further."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ldr.fitted.backfitting import Backfit, LevelPrior, backfit
from ldr.fitted.final_pass import solve
from ldr.fitted.ledger import Ledger
from ldr.fitted.model import FittedModel
from ldr.fitted.negatives import SyntheticNegatives
from ldr.fitted.overlap import marks_of
from ldr.inference.distributed import DistributedContext
from ldr.likelihoods.base import Weights
from ldr.nn.effects import LOG_SPREADS, SCALES
from ldr.nn.laplace_prior import LaplacePrior, SavedLaplacePrior, empirical_fisher
from ldr.nn.prior import ModelPrior
from ldr.nn.store import HeadStore
from ldr.nn.tuned_prior import tuned_fisher
from ldr.patched import PatchedArray
from ldr.progress import Progress
from ldr.ragged.batch import Batch
from ldr.ragged.tasks import Indices, Tasks
from ldr.settings import ModuleSettings
from ldr.training import continuation
from ldr.training.datamodule import TaskDataModule

_BATCHES = 16
_STEPS_FOR_A_BATCH = 16


@torch.no_grad()
def finish(
    data: TaskDataModule,
    prior: ModelPrior,
    draws: list[Tensor],
    steps: int,
    settings: ModuleSettings,
    context: DistributedContext,
    progress: Progress | None,
) -> FittedModel:
    """The finished model, on the CPU. Each of the `draws` has a position for every chain."""
    schema, tasks, last = data.dataset.schema, data.dataset.train, draws[-1]

    def batches() -> Iterator[Batch]:
        return (data.stream.batch(i).to(last.device, last.dtype) for i in range(_BATCHES))

    shares = prior.network.sharing.shares
    laplace_prior = _laplace_prior(data, prior, draws, steps, batches()) if shares else {}
    encoder, weights = prior.network.encoder.settled()
    network, weights = (
        replace(prior.network, encoder=encoder),
        weights | prior.weights(torch.cat(draws)),
    )
    weights |= encoder.statistics(weights, (batch.inputs for batch in batches()))
    # Heads are solved under exactly the float32 weights that are saved.
    weights = {name: weight.float() for name, weight in weights.items()}
    if network.effects.levels:
        level_prior = _level_prior(data, prior, last, weights)
        levels = backfit(network, weights, tasks, level_prior, None, context)
        weights, laplace_prior = levels.weights, laplace_prior | _of_levels(data, prior, levels)
    # First, or their scratch memory would come on top of the heads'.
    digests, marks = _fingerprints(tasks)
    packed, evidence = solve(
        network, weights, schema.layout.samples(tasks), None, progress, context
    )
    summary = {"rows": tasks.lengths, "evidence": evidence.mean(1), "digest": digests}
    classes = schema.layout.exclusive
    saved = [entry.name for entry in fields(settings) if entry.metadata.get("saved")]
    plain = {name: np.asarray(getattr(settings, name)).item() for name in saved}
    return FittedModel(
        schema=schema,
        network=replace(network, encoder=copy.deepcopy(encoder).to("cpu", torch.float32)),
        weights={name: weight.cpu() for name, weight in weights.items()},
        ledger=Ledger.of(list(data.dataset.task_ids), summary),
        heads=HeadStore.holding(network, packed),
        input_norm_quantile=float(np.quantile(tasks.input_norms(), 0.999)),
        negatives=SyntheticNegatives.imitating(network, weights, tasks) if classes else None,
        settings=plain | {"chains": len(last), "solver_steps": network.inference.steps},
        laplace_prior=laplace_prior.copy,
        marks=lambda: marks,
    )


def _fingerprints(tasks: Tasks) -> tuple[Indices, PatchedArray]:
    """Each task's digest and marks."""
    digests = tasks.example_digests()
    return tasks.sums(digests), PatchedArray(marks_of(tasks, digests))


def _level_prior(
    data: TaskDataModule, prior: ModelPrior, position: Tensor, weights: Weights
) -> LevelPrior:
    """With what an earlier run's absent rows said of each level."""
    effects = prior.network.effects
    levels = torch.arange(sum(effects.sizes)) >= effects.group_spans[0].start
    if not (earlier := continuation.laplace_prior(data.init, data.dataset, prior, position)):
        return LevelPrior(levels, fixed_scales=False)
    centre, slope, information = (
        torch.cat([prior.split(x)[name][0] for name in effects.names]).cpu() for x in earlier
    )
    # The rows spoke of the effects themselves, so that must hold under today's scales.
    now, then = (effects.slot_scales(x) for x in (weights, prior.weights(earlier.position)))
    ratio = (now.square().mean(0).sqrt() / then[0]).cpu()
    return LevelPrior(levels, 1 + information * ratio**2, (slope + information * centre) * ratio)


def _of_levels(data: TaskDataModule, prior: ModelPrior, levels: Backfit) -> SavedLaplacePrior:
    """With the absent rows among each level's, and the scales that its effect is in units of."""
    saved = levels.saved(prior.network.effects)
    absent = continuation.absent_levels(data.init, data.dataset, prior) if data.init else {}
    for name, (rows, share) in absent.items():
        saved[f"rows.{name}"] += rows * share
    return saved | {f"value.{SCALES}": levels.weights[SCALES].log().mean(0, keepdim=True).cpu()}


def _laplace_prior(
    data: TaskDataModule,
    prior: ModelPrior,
    draws: list[Tensor],
    steps: int,
    batches: Iterable[Batch],
) -> SavedLaplacePrior:
    """What this run's tasks, and any earlier run's, said of the shared weights."""
    position, train = draws[-1], data.dataset.train
    # At a mode, and on average over a posterior, the evidence and the prior pull equally hard.
    slope = prior.precision * torch.stack(draws).mean(0)
    rows, backbone = float(len(train.labels)), {}
    if tuned := continuation.tuned_prior(data.init, data.dataset, prior.network.encoder):
        # Each batch costs a step, and a large backbone may have been tuned for only a few.
        batches = islice(batches, max(steps // _STEPS_FOR_A_BATCH, 1))
        information, own = tuned_fisher(prior, tuned.encoder, position, batches)
        backbone = tuned.saved(own)
    else:
        information = empirical_fisher(prior, position, batches)
    if data.init and (
        earlier := continuation.laplace_prior(data.init, data.dataset, prior, position)
    ):
        information += earlier.information
        rows += continuation.absent_rows(data.init, data.dataset)
    saved = LaplacePrior(position, slope, information).saved(prior)
    return {name: x for name, x in saved.items() if not name.endswith(LOG_SPREADS)} | {
        **backbone,
        "rows": torch.tensor(rows, dtype=torch.float64),
        "intercept": torch.tensor(prior.head.intercept, dtype=torch.float64),
        "task_rows": torch.from_numpy(train.lengths),
    }
