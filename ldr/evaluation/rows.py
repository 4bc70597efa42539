"""Examples as the baselines take them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ldr.likelihoods.extras import Extras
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
    def shape(self) -> tuple[int]:
        """By which scikit-learn knows an array."""
        return (len(self),)

    @property
    def inputs(self) -> Array:
        """With a column of ones."""
        inputs = self.tasks.inputs.numpy()[self.tasks.rows_of(self.examples)]
        return np.c_[inputs, np.ones(len(inputs))]

    @property
    def extras(self) -> Extras:
        """Of these examples."""
        return {name: extra[self.examples] for name, extra in self.tasks.extras.items()}

    @property
    def weights(self) -> Array:
        """Ones, if the rows have none."""
        return np.asarray(self.extras.get("weight", np.ones(len(self))))

    def affordable(self, cells: int) -> int:
        """How many rows have about so many inputs in all."""
        return max(cells // max(self.tasks.inputs.shape[1], _NARROWEST), _FEWEST_TUNING_ROWS)
