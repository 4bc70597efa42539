"""Which tasks share a batch: those of similar length, so that little of it is padding."""

import math
from typing import NamedTuple

import numpy as np

from ldr.ragged.tasks import Indices, Tasks

_BUCKET_RATIO = 1.3
_MOST_SHARED_SLOTS = 1 << 16


class Bucket(NamedTuple):
    """Tasks of at most `width` rows, which fill so many `batches`."""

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
