"""The endless stream of training batches."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ldr.inference.distributed import SINGLE_PROCESS
from ldr.likelihoods.base import Likelihood
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import Bucket, buckets, slots_for
from ldr.ragged.tasks import Indices, Tasks

_SHORTEST_EPOCH = 100


class FollowsTheStep:
    """Tells Lightning that a loader resumes exactly. The run counts its batches for it."""

    def state_dict(self) -> dict[str, Any]:
        """Nothing."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to load."""


class BatchStream(FollowsTheStep):
    """Training batches, each a function of the seed and its number alone.

    A pass visits every task once, and every batch weighs the number of batches in a pass. So a
    batch is unbiased whatever its bucket, and the noise of a pass cancels, which a sampler needs.
    """

    default_task_rows = 4096

    def __init__(self, tasks: Tasks, batch_rows: int, task_rows: int, seed: int) -> None:
        self.tasks, self.seed = tasks, seed
        self.resize(batch_rows, task_rows)
        self.count = 0
        """Batches handed out so far: the only state that resuming needs."""
        self.context = SINGLE_PROCESS
        """Its ranks take the batches in turn."""

    def resize(self, batch_rows: int, task_rows: int) -> None:
        """Lay out a pass for batches of this size."""
        self.buckets, lengths = self._buckets(batch_rows, task_rows), self.tasks.lengths
        self.per_pass = sum(bucket.batches for bucket in self.buckets)
        self._subsamples = any(lengths[b.tasks].max() > b.width for b in self.buckets)
        self._pass: tuple[int, list[tuple[Indices, int]]] = (-1, [])

    def __len__(self) -> int:
        """An epoch is whole passes, enough of them to hide the cost of starting one."""
        passes = math.ceil(_SHORTEST_EPOCH * self.context.size / self.per_pass)
        return math.ceil(passes * self.per_pass / self.context.size)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self)):
            self.count += 1
            yield self.batch((self.count - 1) * self.context.size + self.context.rank)

    def batch(self, number: int) -> Batch:
        """The batch at this place in the stream."""
        current, position = divmod(number, self.per_pass)
        if self._pass[0] != current:
            self._pass = (current, self._shuffle(current))
        group, width = self._pass[1][position]
        rng = np.random.default_rng([self.seed, 1, number]) if self._subsamples else None
        return self._assemble(self.tasks.visited(self.seed, current), group, width, rng)

    def base_logit(self, likelihood: Likelihood) -> float:
        """The one logit that fits the batches' labels best."""
        extras = {name: extra.cpu() for name, extra in self.tasks.extras.items()}
        return likelihood.base_logit(self.tasks.labels.cpu().numpy(), extras)

    def _buckets(self, batch_rows: int, task_rows: int) -> list[Bucket]:
        if self.tasks.overlap > 1:  # all the tasks on some rows, and not one task on them all
            task_rows = min(task_rows, batch_rows)
        lengths = np.minimum(self.tasks.lengths, task_rows)
        return buckets(lengths, slots_for(self.tasks, batch_rows))

    def _assemble(
        self, tasks: Tasks, group: Indices, width: int, rng: np.random.Generator | None
    ) -> Batch:
        return tasks.batch(group, width, self.per_pass, rng)[0]

    def _shuffle(self, number: int) -> list[tuple[Indices, int]]:
        rng = np.random.default_rng([self.seed, 0, number])
        groups = [
            (group, bucket.width)
            for bucket in self.buckets
            for group in np.array_split(rng.permutation(bucket.tasks), bucket.batches)
        ]
        return [groups[i] for i in rng.permutation(len(groups))]


class EpisodeStream(BatchStream):
    """Batches of class-labelled rows: a few rows of some classes, each class against the rest.

    Its `task_rows` are those that a class brings; more, if all the classes leave room.
    """

    default_task_rows = 4

    def base_logit(self, likelihood: Likelihood) -> float:
        classes_in_a_batch = len(self.tasks) / self.per_pass
        return -math.log(classes_in_a_batch - 1)

    def _buckets(self, batch_rows: int, task_rows: int) -> list[Bucket]:
        classes = len(self.tasks)
        batches = max(1, min(math.ceil(classes * task_rows / batch_rows), classes // 2))
        return [Bucket(np.arange(classes), max(task_rows, batch_rows // classes), batches)]

    def _assemble(
        self, tasks: Tasks, group: Indices, width: int, rng: np.random.Generator | None
    ) -> Batch:
        own = super()._assemble(tasks, group, min(width, int(tasks.lengths[group].max())), rng)
        rows = torch.arange(len(own.inputs), device=own.index.device)
        first = own.index[:, :1]
        labels = ((rows >= first) & (rows < first + own.mask.sum(1, keepdim=True))).to(own.mask)
        index, mask = rows.expand_as(labels), torch.ones_like(labels)
        return own._replace(index=index, labels=labels, mask=mask)
