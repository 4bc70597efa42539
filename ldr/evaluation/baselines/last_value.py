"""Each task's latest training label, as the one input of a row."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ldr.evaluation.baselines.formulas import Formulas
from ldr.evaluation.baselines.rows import TUNING_CELLS, Array, Rows
from ldr.ragged.tasks import Indices

_MOST_STEPS, _SETTLED = 40, 1e-3


class History:
    """The training labels by task and time, as logits that are `spread` about the base rate's.

    A logit lets exposures, trials and censoring count as they should. Labels that tie in time have
    one, which under a wide spread is that of their mean.
    """

    def __init__(self, formulas: Formulas, train: Rows, spread: float) -> None:
        assert train.times is not None
        self.times = np.unique(train.times)
        self.keys, moments = np.unique(self._keys(train), return_inverse=True)
        self.logits = _most_probable(formulas, train, moments, spread * formulas.unit(train))

    def before(self, rows: Rows) -> tuple[NDArray[np.bool_], Rows]:
        """Which rows follow a label of their task; and those, with its logits as their inputs."""
        latest = np.searchsorted(self.keys, self._keys(rows)) - 1
        found = (latest >= 0) & (self.keys[latest] // (len(self.times) + 1) == rows.owners)
        inputs = np.zeros((len(rows.tasks.labels), self.logits.shape[1]))
        inputs[rows.examples] = self.logits[latest]
        tasks = replace(rows.tasks, inputs=torch.from_numpy(inputs), rows=None)
        return found, replace(rows, tasks=tasks)[found]

    def _keys(self, rows: Rows) -> Indices:
        """They sort by task, and then by how many training times are earlier."""
        assert rows.times is not None
        return rows.owners * (len(self.times) + 1) + np.searchsorted(self.times, rows.times)


def _most_probable(formulas: Formulas, rows: Rows, moments: Indices, spread: float) -> Array:
    """[moments, outputs]: what each adds to the base rate's logits, by Newton's method."""
    base, some = formulas.base(rows), rows[: rows.affordable(TUNING_CELLS)]
    nuisance = formulas.nuisance(some, np.tile(base, (len(some), 1)))
    logits = np.zeros((moments.max() + 1, len(base)))
    share = 1 if len(base) == 1 else 0.5  # all classes step at once
    for _ in range(_MOST_STEPS):
        rise, bend = (
            np.column_stack([np.bincount(moments, column) for column in slopes.T])
            for slopes in formulas.slopes(rows, base + logits[moments], nuisance)
        )
        step = share * (rise - logits / spread**2) / (bend + 1 / spread**2)
        reach = 1 + np.abs(logits) / 2
        logits += step.clip(-reach, reach)
        if np.abs(step).max() < _SETTLED:
            break
    return logits
