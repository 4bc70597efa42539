"""Whether the rows that a task is given include some that it has seen, which are not kept.

A task's marks are its few lowest row hashes: a random sample of its rows that does not depend on
their order. Rows with few distinct values recur by chance, so only unlikely matches count.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ldr.fitted.state import ModelState
from ldr.patched import PatchedArray
from ldr.ragged.tasks import Indices, Tasks

Marks = NDArray[np.int32]
"""[tasks, _MARKS], each task's in ascending order."""

_MARKS, _NO_MARK = 8, np.iinfo(np.int32).max
_FALSE_ALARMS = 1e-3  # of submissions, however many tasks they have
_PRIOR_TWINS = 0.2  # so that a few rows which all differ do not prove that all rows do
_SURVEYED_TASKS = 10_000
_MOST_SUMS, _MOST_SEARCHES = 6_000_000, 1000


def marks_of(tasks: Tasks, digests: Indices) -> Marks:
    """From the tasks' `example_digests`."""
    keys, marks = _keys(tasks.owners, _shortened(digests)), _unmarked(len(tasks))
    keys.sort()
    owners, places = np.nonzero(np.arange(_MARKS) < tasks.lengths[:, None])
    marks[owners, places] = keys[tasks.offsets[owners] + places] - _keys(owners, 0)
    return marks


def marks_after(
    model: ModelState, numbers: Indices, given: Marks, continued: NDArray[np.bool_]
) -> PatchedArray:
    """Once the tasks with these numbers have rows with these marks, and the `continued` more."""
    saved = _saved(model)
    marks = np.where(continued[:, None], saved.take(numbers), _NO_MARK)
    return saved.updated(numbers, np.sort(np.hstack([marks, given]))[:, :_MARKS])


def overlapping(
    model: ModelState, given: Tasks, digests: Indices, numbers: Indices
) -> NDArray[np.bool_]:
    """Marks the tasks whose `given` rows, which have these `example_digests`, include earlier ones.

    Any that has rows must be known.
    """
    found, chosen = np.zeros(len(given), bool), np.flatnonzero(given.lengths)
    if not len(chosen):
        return found
    if len(chosen) < len(given):
        given = replace(given, offsets=np.unique(given.offsets))
    saved = _saved(model)
    hashes, marks = _shortened(digests), saved.take(numbers[chosen])
    recurring = np.isin(_keys(np.arange(len(given))[:, None], marks), _keys(given.owners, hashes))
    matches, tried = recurring.sum(1), (marks != _NO_MARK).sum(1)

    # A task from before there were marks has only the sum of its rows' digests.
    totals = model.ledger.totals_of(numbers[chosen])
    rows, sums = totals["rows"], totals["digest"]
    unmarked = np.flatnonzero((tried < rows.clip(max=_MARKS)) & (rows < given.lengths))
    if len(unmarked):
        whole = _containing(digests, given.offsets, unmarked, rows, sums)
        matches[whole] = tried[whole] = rows[whole]

    if matches.any():
        chance = -np.expm1(-given.lengths * _coincidence(model, saved, given, hashes))
        # At most this likely by chance: the ways to choose the matches, times the chance of each.
        tail = np.vectorize(math.comb)(tried, matches) * chance**matches
        found[chosen] = tail < _FALSE_ALARMS / len(given)
    return found


def _coincidence(model: ModelState, saved: PatchedArray, given: Tasks, hashes: Marks) -> NDArray:
    """For each task, the chance that two different rows are equal, from how often others are."""
    surveyed = np.arange(min(len(saved), _SURVEYED_TASKS))
    marks, rows = saved.take(surveyed), model.ledger.totals_of(surveyed)["rows"]
    owners, places = np.nonzero(marks != _NO_MARK)
    samples = [
        (owners, marks[owners, places], rows * (marks[:, 0] != _NO_MARK)),
        (given.owners, hashes, given.lengths),
    ]
    # A task's rows can be more alike than those of different tasks.
    twins = sum(_twins(_keys(tasks, values)).sum() for tasks, values, _ in samples)
    pairs = sum((sizes[tasks] - 1.0).sum() for tasks, _, sizes in samples)
    usual = twins / (1 + pairs)
    if not model.schema.layout.shares_rows:  # in a wide table all tasks have the same rows
        twins = sum(_twins(values).sum() for _, values, _ in samples)
        pairs = sum(len(tasks) * (sizes.sum() - 1.0) for tasks, _, sizes in samples)
    usual = max(usual, (_PRIOR_TWINS + twins) / (1 + pairs))
    own = np.bincount(given.owners, _twins(_keys(given.owners, hashes)))
    return np.maximum(usual, own / (given.lengths * (given.lengths - 1)).clip(1))


def _twins(keys: Indices | Marks) -> Indices:
    """How many others each one equals."""
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[places] - 1


def _containing(
    digests: Indices, offsets: Indices, tasks: Indices, rows: Indices, sums: Indices
) -> list[int]:
    """Those of the `tasks` of which some `rows` digests have this sum, as far as time allows."""
    found, allowed, lengths = [], _MOST_SUMS, np.diff(offsets)
    fewer = np.minimum(rows, lengths - rows)  # the earlier rows, or the added ones
    for task in tasks[np.lexsort((lengths[tasks], fewer[tasks]))][:_MOST_SEARCHES].tolist():
        own, count = digests[offsets[task] : offsets[task + 1]], int(fewer[task])
        if (allowed := allowed - math.comb(len(own), (count + 1) // 2)) < 0:
            break
        target = sums[[task]] if count == rows[task] else own.sum() - sums[[task]]
        # Meeting in the middle takes the square root of the work.
        first, second = _sums(own, (count + 1) // 2), target - _sums(own, count // 2)
        first.sort()
        second.sort()
        if (first.take(first.searchsorted(second), mode="clip") == second).any():
            found.append(task)
    return found


def _sums(values: Indices, count: int) -> Indices:
    """Of every choice of so many values, with those that end sooner first."""
    sums = np.zeros(1, np.int64)
    for size in range(count):
        sums = np.concatenate([sums[: math.comb(i, size)] + x for i, x in enumerate(values)])
    return sums


def _shortened(digests: Indices) -> Marks:
    return (digests >> 32).astype(np.int32)


def _keys(tasks: Indices, hashes: Marks | int) -> Indices:
    """Which sort by task, and then by hash."""
    return (tasks << 32) + hashes


def _saved(model: ModelState) -> PatchedArray:
    return model.marks() if model.marks else PatchedArray(_unmarked(len(model.ledger.ids)))


def _unmarked(tasks: int) -> Marks:
    return np.full((tasks, _MARKS), _NO_MARK, np.int32)
