"""Held-out loss during training, under the current weights alone.

It is taken on a fixed sample of the tasks and rows, so that its cost does not grow with them.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ldr.data.batching import slots_for, sweep
from ldr.data.corpus import Corpus
from ldr.data.tasks import Indices, Tasks
from ldr.inference import predictive
from ldr.inference.heads import HeadInference
from ldr.inference.ranks import Ranks
from ldr.model.architecture import Weights
from ldr.model.batch import Batch

_MOST_TASKS, _MOST_ROWS = 200, 50_000
_BATCH_ROWS = 8192


class HeldOut:
    """Some tasks' training rows, and their rows to score. Lightning would pull a tuple apart."""

    def __init__(self, train: Tasks, scored: Tasks, group: Indices, label_scale: float) -> None:
        self.train, self.scored, self.group, self.label_scale = train, scored, group, label_scale

    def log_loss(
        self, inference: HeadInference, weights: Weights, ranks: Ranks
    ) -> tuple[float, int]:
        """The mean, and the rows that it is over. Each task is scored by one of the ranks."""
        totals = torch.zeros(2, dtype=torch.float64)
        if len(own := self.group[ranks.rank :: ranks.size]):
            exact = {name: weight.detach().double() for name, weight in weights.items()}
            train, scored = (_capped(part, own, ranks.device) for part in (self.train, self.scored))
            mixture = inference.predict(exact, scored, inference.fit(exact, train).heads)
            losses = -predictive.log_density(mixture, scored.labels[scored.mask.bool()])
            totals[0], totals[1] = float(losses.sum()), len(losses)
        loss, rows = ranks.sum_(totals).tolist()
        return loss / rows + math.log(self.label_scale), int(rows)


class Batches:
    """Lightning would take the items of a list for loaders."""

    def __init__(self, batches: list[HeldOut]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[HeldOut]:
        return iter(self.batches)


def held_out(corpus: Corpus, split: str) -> Batches:
    if split not in corpus.held_out or not len(corpus.held_out[split].order):
        return Batches([])
    train, scored = map(corpus.schema.samples, (corpus.train, corpus.held_out[split]))
    lengths = np.maximum(train.lengths, scored.lengths).clip(max=_BATCH_ROWS) * (scored.lengths > 0)
    order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
    enough = np.searchsorted(lengths[order].cumsum(), _MOST_ROWS) + 1
    lengths[order[min(enough, _MOST_TASKS) :]] = 0
    groups = sweep(lengths, slots_for(train, _BATCH_ROWS))
    return Batches([HeldOut(train, scored, group, corpus.schema.label.scale) for group in groups])


def _capped(tasks: Tasks, group: Indices, device: torch.device) -> Batch:
    width = min(int(tasks.lengths[group].max()), _BATCH_ROWS)
    return tasks.batch(group, width, rng=np.random.default_rng(0))[0].to(device, torch.float64)
