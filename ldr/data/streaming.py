"""Training rows that stay in the user's loaders, and are encoded each time that they are read."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.data.encoding.packed import PackedInput
from ldr.data.examples import Examples
from ldr.data.io.arrays import INPUTS
from ldr.data.io.loaders import LoadedRows
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.ragged.streamed import StreamedTasks
from ldr.ragged.tasks import Indices, Tasks, row_hashes

_Read = tuple[Tensor, Tensor | None]


def tasks_of(schema: Schema, examples: Examples, numbers: Indices, count: int) -> Tasks:
    """As `Schema.tasks`, but inputs that a loader may change or cannot fit in memory stay in it."""
    rows = examples.table.arrays.get(INPUTS)
    if not (isinstance(rows, LoadedRows) and rows.streamed and schema.array):
        return schema.tasks(examples, numbers, count, warn=False)
    labels, extras = schema.labels(examples)
    places = torch.arange(len(labels)).unsqueeze(1)
    tasks = Tasks.group(places, labels, numbers, count, None, extras)
    return StreamedTasks.of(tasks, _Reader(schema, examples, rows))


class _Reader:
    def __init__(self, schema: Schema, examples: Examples, rows: LoadedRows) -> None:
        assert schema.array
        self._schema, self._examples, self._rows = schema, examples, rows
        self._feature = replace(schema.array, extent=None)  # for warnings, of which there are none
        self._numbers = examples.table.frame.index.to_numpy() - 1
        self.width = self._feature.width
        self._last: tuple[object, _Read] | None = None
        self._surveyed: tuple[NDArray[np.uint64], NDArray[np.float32]] | None = None

    def read(self, rows: Indices, visit: tuple[int, ...]) -> _Read:
        """The last is kept, since the final pass asks for a batch under one draw after another."""
        key = rows.tobytes(), visit
        if not self._last or self._last[0] != key:
            self._last = None
            self._last = key, self._read(rows, visit)
        return self._last[1]

    def survey(self, rows: int) -> tuple[NDArray[np.uint64], NDArray[np.float32]]:
        if self._surveyed is None:
            count, hashes, norms = len(self._numbers), [], []
            for start in range(0, count, rows):
                inputs, _ = self._read(np.arange(start, min(start + rows, count)), ())
                hashes.append(row_hashes(inputs))
                norms.append(inputs.norm(dim=1).numpy())
            self._surveyed = np.concatenate(hashes), np.concatenate(norms)
        return self._surveyed

    def _read(self, rows: Indices, visit: tuple[int, ...]) -> _Read:
        packing = self._feature.packing if isinstance(self._feature, PackedInput) else None
        inputs, labels = self._rows.read(self._numbers[rows], visit, packing)
        if not packing:
            frame = pd.DataFrame(index=pd.RangeIndex(1, len(rows) + 1))
            table = Table(frame, "a batch of the data", arrays={INPUTS: inputs})
            self._feature.encode(table, INPUTS, inputs := np.empty((len(rows), self.width), "f4"))
        return torch.from_numpy(inputs), None if labels is None else self._encoded(rows, labels)

    def _encoded(self, rows: Indices, labels: NDArray) -> Tensor:
        """Labels that an augmentation has changed along with the inputs."""
        if self._schema.layout.exclusive:
            raise LDRError("A row's class has changed since it was first read, and must not.")
        examples = self._examples
        cells = Table(pd.DataFrame({"label": labels}, self._numbers[rows] + 1), "the data")
        fresh = Examples(
            cells, np.arange(len(rows)), examples.tasks[rows], cells, examples.splits[rows]
        )
        return self._schema.labels(fresh)[0]
