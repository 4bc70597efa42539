"""Examples as the baselines take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ldr.likelihoods.extras import Extras, group_keys
from ldr.nn.predictor import slices
from ldr.ragged.tasks import Indices, Tasks

Array = NDArray[np.float64]

TUNING_CELLS, FITTING_CELLS = 1 << 19, 1 << 24
"""Rows times inputs: in a sample to tune on, and in any one fit."""

_NARROWEST, _FEWEST_TUNING_ROWS = 16, 2000


@dataclass(frozen=True)
class Rows:
    """Examples of `tasks`, which index like an array. Their inputs are fetched only when needed."""

    tasks: Tasks
    examples: Indices
    owners: Indices
    labels: Array
    times: Array | None = None

    @classmethod
    def of(cls, tasks: Tasks, classes: bool, times: Array | None = None) -> "Rows":
        """All the examples, with any times. Among `classes`, the label is the class's number."""
        owners = np.empty(len(tasks.order), np.int64)
        owners[tasks.order] = tasks.owners
        labels = owners if classes else tasks.labels.numpy()
        return cls(tasks, np.arange(len(owners)), owners, labels.astype(float), times)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: Any) -> "Rows":
        times = None if self.times is None else self.times[key]
        return Rows(self.tasks, self.examples[key], self.owners[key], self.labels[key], times)

    @property
    def width(self) -> int:
        """How many inputs a row has."""
        return self.tasks.inputs.shape[1]

    @property
    def inputs(self) -> Array:
        """With a column of ones."""
        inputs = self.tasks.inputs.numpy()[self.tasks.rows_of(self.examples)]
        return np.c_[inputs, np.ones(len(inputs))]

    def columns(self, chosen: Indices) -> Array:
        """Only these inputs."""
        cells = np.ix_(self.tasks.rows_of(self.examples), chosen)
        return self.tasks.inputs.numpy()[cells].astype(float)

    @property
    def groups(self) -> list[Indices]:
        """The rows' levels in each further grouping. An unknown one is -1."""
        extras = self.tasks.extras
        return [extras[key].numpy()[self.examples].astype(np.int64) for key in group_keys(extras)]

    @property
    def extras(self) -> Extras:
        """Of these examples."""
        return {name: extra[self.examples] for name, extra in self.tasks.extras.items()}

    @property
    def weights(self) -> Array:
        """Ones, if the rows have none."""
        weights = self.tasks.extras.get("weight")
        return np.ones(len(self)) if weights is None else weights.numpy()[self.examples]

    def affordable(self, cells: int) -> int:
        """How many rows have about so many inputs in all."""
        return max(cells // max(self.width, _NARROWEST), _FEWEST_TUNING_ROWS)

    def whole_tasks(self, cells: int, most: int, fewest: int = 1) -> "Rows":
        """About so many cells, or the `fewest` tasks. They are cut short only beyond the `most`."""
        ranks = np.random.default_rng(0).permutation(len(self.tasks))[self.owners]
        last = int(np.searchsorted(np.bincount(ranks).cumsum(), self.affordable(cells)))
        return self[ranks <= max(last, fewest - 1)][: self.affordable(most)]

    def in_parts(self, answer: Callable[["Rows"], Array], axis: int = 0) -> Array:
        """The answers for a few rows at a time, joined along that axis."""
        parts = slices(len(self), self.affordable(TUNING_CELLS))
        return np.concatenate([answer(self[part]) for part in parts], axis)


def places(known: Indices, levels: Indices) -> Indices:
    """Of the levels among the sorted `known` ones. All others get the place after the last."""
    return np.where(np.isin(levels, known), np.searchsorted(known, levels), len(known))
