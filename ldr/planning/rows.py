"""The real rows whose inputs a forecast imitates."""

import numpy as np
import torch

from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted.state import ModelState
from ldr.ragged.tasks import Tasks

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
    """With as many of `more` as each task lacks. Only the inputs are kept."""
    more = more.first((model.tasks["rows"].to_numpy() - tasks.lengths).clip(0))
    inputs = torch.cat([tasks.inputs, more.inputs[more.rows_of(more.order)]])
    rows = np.r_[tasks.rows_of(tasks.order), len(tasks.inputs) + np.arange(len(more.order))]
    owners = np.r_[tasks.owners, more.owners]
    return Tasks.group(inputs, torch.zeros(len(rows)), owners, len(tasks), rows)
