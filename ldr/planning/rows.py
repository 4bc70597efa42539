"""The real rows whose inputs a forecast imitates, and on which it is checked."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted.state import ModelState
from ldr.ragged.tasks import Indices, Tasks

ENOUGH, NEARLY_ALL = 0.5, 0.9
"""Shares of the rows that a model learned from."""


def known_tasks(model: ModelState, table: Table) -> Tasks:
    """The table's training rows of the model's tasks."""
    examples = model.examples(table)
    examples = examples.where(examples.for_training)
    if len(examples):
        examples = examples.where(model.example_numbers(examples) >= 0)
    if not len(examples):
        raise LDRError(
            f"{table.source} has no training rows of this run's tasks. "
            "Set data.path to the table that it was trained on."
        )
    return model.schema.tasks(examples, model.example_numbers(examples), len(model.tasks))


def share(model: ModelState, tasks: Tasks) -> float:
    """How much of what the model learned from these rows could be."""
    rows = model.tasks["rows"].to_numpy()
    return float(np.minimum(tasks.lengths, rows).sum() / rows.sum())


def topped_up(model: ModelState, tasks: Tasks, more: Tasks) -> Tasks:
    """With as many of `more` as each task lacks."""
    more = more.first((model.tasks["rows"].to_numpy() - tasks.lengths).clip(0))
    inputs = torch.cat([tasks.inputs, more.inputs[more.rows_of(more.order)]])
    rows = np.r_[tasks.rows_of(tasks.order), len(tasks.inputs) + np.arange(len(more.order))]
    owners, both = np.r_[tasks.owners, more.owners], (tasks, more)
    labels = torch.cat([each.labels[each.order] for each in both])
    # Only the weights can be in one table and not in another.
    extras = {
        name: torch.cat(
            [each.extras.get(name, torch.ones_like(each.labels))[each.order] for each in both]
        )
        for name in {**tasks.extras, **more.extras}
    }
    pooled = Tasks.group(inputs, labels, owners, len(tasks), rows, extras)
    return pooled if tasks.rows is not None else replace(pooled, inputs=inputs[rows], rows=None)


def part(tasks: Tasks, chosen: NDArray[np.bool_]) -> tuple[Tasks, Indices]:
    """A copy of the examples that a mask over `order` marks, and the numbers that its tasks had.

    Tasks that have none of them are left out.
    """
    examples = tasks.order[chosen]
    numbers, owners = np.unique(tasks.owners[chosen], return_inverse=True)
    used, rows = examples, None
    if tasks.rows is not None:
        used, rows = np.unique(tasks.rows[examples], return_inverse=True)
    inputs, labels = tasks.inputs[used], tasks.labels[examples]
    extras = {name: extra[examples] for name, extra in tasks.extras.items()}
    return Tasks.group(inputs, labels, owners, len(numbers), rows, extras), numbers
