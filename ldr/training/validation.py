"""Held-out loss during training, under the current weights alone.

It is taken on a fixed sample of the tasks and rows, so that its cost does not grow with them.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ldr.data.dataset import TaskDataset
from ldr.inference.distributed import DistributedContext
from ldr.likelihoods.base import Weights
from ldr.nn.network import Network
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import slots_for, sweep
from ldr.ragged.tasks import Indices, Tasks

_MOST_TASKS, _MOST_ROWS = 200, 50_000
_BATCH_ROWS = 8192


class HeldOut:
    """Some tasks' training rows, and their rows to score. Lightning would pull a tuple apart."""

    def __init__(self, train: Tasks, scored: Tasks, group: Indices, split: str) -> None:
        self.train, self.scored, self.group, self.split = train, scored, group, split

    def log_loss(
        self, network: Network, weights: Weights, context: DistributedContext
    ) -> tuple[float, int]:
        """The mean, and the rows that it is over. Each task is scored by one of the ranks."""
        totals = torch.zeros(2, dtype=torch.float64)
        if len(own := self.group[context.rank :: context.size]):
            weights = network.encoder.in_double(weights)
            train, scored = (_capped(x, own, context.device) for x in (self.train, self.scored))
            predictive = network.predict(weights, scored, network.fit(weights, train).heads)
            labels = scored.labels[scored.mask.bool()]
            totals[0], totals[1] = -float(predictive.log_density(labels).sum()), len(labels)
        loss, rows = context.sum_(totals).tolist()
        return loss / rows, int(rows)


class Batches:
    """Lightning would take the items of a list for loaders."""

    def __init__(self, batches: list[HeldOut]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[HeldOut]:
        return iter(self.batches)


def held_out(dataset: TaskDataset, split: str) -> Batches:
    """The validation loop's batches of this split, which may be none."""
    if split not in dataset.held_out or not len(dataset.held_out[split].order):
        return Batches([])
    train, scored = map(dataset.schema.layout.samples, (dataset.train, dataset.held_out[split]))
    lengths = np.maximum(train.lengths, scored.lengths).clip(max=_BATCH_ROWS) * (scored.lengths > 0)
    order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
    enough = np.searchsorted(lengths[order].cumsum(), _MOST_ROWS) + 1
    lengths[order[min(enough, _MOST_TASKS) :]] = 0
    groups = sweep(lengths, slots_for(train, _BATCH_ROWS))
    return Batches([HeldOut(train, scored, group, split) for group in groups])


def _capped(tasks: Tasks, group: Indices, device: torch.device) -> Batch:
    width = min(int(tasks.lengths[group].max()), _BATCH_ROWS)
    return tasks.batch(group, width, rng=np.random.default_rng(0))[0].to(device, torch.float64)
