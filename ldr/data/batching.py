"""Which tasks share a batch: those of similar length, so that little of it is padding."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ldr.data.tasks import Indices, Tasks
from ldr.inference.ranks import ALONE
from ldr.model.batch import Batch

_BUCKET_RATIO = 1.3
_SHORTEST_EPOCH = 100
_MOST_SHARED_SLOTS = 1 << 16


class Bucket(NamedTuple):
    tasks: Indices
    width: int
    batches: int


def buckets(lengths: Indices, slots: int, narrowest: int = 1) -> list[Bucket]:
    """Divide the tasks that have rows into batches of about `slots` rows, padding included.

    A task counts as at least `narrowest` rows, for callers whose cost is mostly by the task.
    """
    order = np.argsort(lengths, kind="stable")
    order = order[lengths[order] > 0]
    ordered = lengths[order]
    classes = np.ceil(np.log(ordered) / math.log(_BUCKET_RATIO))
    ends = [*(np.flatnonzero(np.diff(classes)) + 1), len(order)] if len(order) else []

    def size(start: int, end: int) -> int:
        return int(end - start) * max(int(ordered[end - 1]), narrowest)

    found, start = [], 0
    for end, following in zip(ends, [*ends[1:], None], strict=False):
        if following is not None and size(start, following) <= slots:
            continue  # the next class fits in the same batch
        count = min(math.ceil(size(start, end) / slots), int(end - start))
        found.append(Bucket(order[start:end], int(ordered[end - 1]), count))
        start = end
    return found


def sweep(lengths: Indices, slots: int, narrowest: int = 1) -> list[Indices]:
    """Every task that has rows, once, in groups that each make a batch."""
    return [
        group
        for bucket in buckets(lengths, slots, narrowest)
        for group in np.array_split(bucket.tasks, bucket.batches)
    ]


def slots_for(tasks: Tasks, rows: int) -> int:
    """Room for about this many distinct rows, since the LDR runs once on a row that tasks share."""
    if tasks.overlap == 1:
        return rows
    return max(rows, min(int(1.5 * tasks.overlap * rows), _MOST_SHARED_SLOTS))


class BatchStream:
    """Training batches, each a function of the seed and its number alone.

    A pass visits every task once, and every batch weighs the number of batches in a pass. So a
    batch is unbiased whatever its bucket, and the noise of a pass cancels, which a sampler needs.
    """

    def __init__(self, tasks: Tasks, batch_rows: int, task_rows: int, seed: int) -> None:
        self.tasks, self.seed = tasks, seed
        self.resize(batch_rows, task_rows)
        self.count = 0
        """Batches handed out so far: the only state that resuming needs."""
        self.ranks = ALONE
        """They take the batches in turn."""

    def resize(self, batch_rows: int, task_rows: int) -> None:
        self.buckets, lengths = self._buckets(batch_rows, task_rows), self.tasks.lengths
        self.per_pass = sum(bucket.batches for bucket in self.buckets)
        self._subsamples = any(lengths[b.tasks].max() > b.width for b in self.buckets)
        self._pass: tuple[int, list[tuple[Indices, int]]] = (-1, [])

    def __len__(self) -> int:
        """An epoch is whole passes, enough of them to hide the cost of starting one."""
        passes = math.ceil(_SHORTEST_EPOCH * self.ranks.size / self.per_pass)
        return math.ceil(passes * self.per_pass / self.ranks.size)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self)):
            self.count += 1
            yield self.batch((self.count - 1) * self.ranks.size + self.ranks.rank)

    def batch(self, number: int) -> Batch:
        current, position = divmod(number, self.per_pass)
        if self._pass[0] != current:
            self._pass = (current, self._shuffle(current))
        group, width = self._pass[1][position]
        rng = np.random.default_rng([self.seed, 1, number]) if self._subsamples else None
        return self._assemble(group, width, rng)

    def _buckets(self, batch_rows: int, task_rows: int) -> list[Bucket]:
        if self.tasks.overlap > 1:  # all the tasks on some rows, and not one task on them all
            task_rows = min(task_rows, batch_rows)
        lengths = np.minimum(self.tasks.lengths, task_rows)
        return buckets(lengths, slots_for(self.tasks, batch_rows))

    def _assemble(self, group: Indices, width: int, rng: np.random.Generator | None) -> Batch:
        return self.tasks.batch(group, width, self.per_pass, rng)[0]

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

    @property
    def ways(self) -> float:
        """Classes in a batch."""
        return len(self.tasks) / self.per_pass

    def _buckets(self, batch_rows: int, task_rows: int) -> list[Bucket]:
        classes = len(self.tasks)
        batches = max(1, min(math.ceil(classes * task_rows / batch_rows), classes // 2))
        return [Bucket(np.arange(classes), max(task_rows, batch_rows // classes), batches)]

    def _assemble(self, group: Indices, width: int, rng: np.random.Generator | None) -> Batch:
        own = super()._assemble(group, min(width, int(self.tasks.lengths[group].max())), rng)
        rows = torch.arange(len(own.inputs), device=own.index.device)
        first = own.index[:, :1]
        labels = ((rows >= first) & (rows < first + own.mask.sum(1, keepdim=True))).to(own.mask)
        index, mask = rows.expand_as(labels), torch.ones_like(labels)
        return own._replace(index=index, labels=labels, mask=mask)
