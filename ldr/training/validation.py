"""Held-out scores during training, under the current weights alone.

They are taken on a fixed sample of the tasks and rows, so that their cost does not grow with them.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from ldr.data.dataset import TaskDataset
from ldr.inference.distributed import DistributedContext
from ldr.likelihoods.base import Weights
from ldr.nn.network import Network
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import slots_for, sweep
from ldr.ragged.tasks import Indices, Tasks
from ldr.training import scoring

_MOST_TASKS, _MOST_ROWS = 200, 50_000
_BATCH_ROWS = 8192


class HeldOut:
    """Some tasks' training rows, and their rows to score. Lightning would pull a tuple apart."""

    def __init__(self, train: Tasks, scored: Tasks, groups: list[Indices], split: str) -> None:
        self.train, self.scored, self.groups, self.split = train, scored, groups, split

    def scores(
        self, network: Network, weights: Weights, context: DistributedContext
    ) -> tuple[dict[str, float], int]:
        """And the rows that they are over. Each task is scored by one of the ranks."""
        weights, parts = network.encoder.in_double(weights), []
        for own in filter(len, (group[context.rank :: context.size] for group in self.groups)):
            train, scored = (_capped(x, own, context.device) for x in (self.train, self.scored))
            predictive = network.predict(weights, scored, network.fit(weights, train).heads)
            labels, extras = scored.labels[scored.mask.bool()], predictive.extras
            columns = {
                "label": network.likelihood.observed(labels, extras),
                "prediction": predictive.mean,
                "log_loss": -predictive.log_density(labels),
                **{name: extras[name] for name in extras.keys() & scoring.COLUMNS},
            }
            parts.append(pd.DataFrame({name: x.cpu().numpy() for name, x in columns.items()}))
        return scoring.over_ranks(parts, network.likelihood.metric, context)


class Batches:
    """Lightning would take the items of a list for loaders."""

    def __init__(self, batches: list[HeldOut]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[HeldOut]:
        return iter(self.batches)


def held_out(dataset: TaskDataset, split: str) -> Batches:
    """One batch, since an AUC is no mean of parts; or none, if the split has no rows."""
    if split not in dataset.held_out or not len(dataset.held_out[split].order):
        return Batches([])
    train, scored = map(dataset.schema.layout.samples, (dataset.train, dataset.held_out[split]))
    rows = train.batch_rows(_BATCH_ROWS)
    lengths = np.maximum(train.lengths, scored.lengths).clip(max=rows) * (scored.lengths > 0)
    order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
    enough = np.searchsorted(lengths[order].cumsum(), _MOST_ROWS) + 1
    lengths[order[min(enough, _MOST_TASKS) :]] = 0
    groups = sweep(lengths, slots_for(train, rows))
    return Batches([HeldOut(train, scored, groups, split)])


def _capped(tasks: Tasks, group: Indices, device: torch.device) -> Batch:
    width = min(int(tasks.lengths[group].max()), tasks.batch_rows(_BATCH_ROWS))
    return tasks.batch(group, width, rng=np.random.default_rng(0))[0].to(device, torch.float64)
