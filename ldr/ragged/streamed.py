"""Tasks whose inputs are not held, but read whenever a batch needs them."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.ragged.batch import Batch
from ldr.ragged.tasks import Indices, Tasks

_BATCH_NUMBERS, _FEWEST_ROWS = 1 << 22, 64


class Reader(Protocol):
    """Where the rows come from."""

    width: int

    def read(self, rows: Indices, visit: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Their inputs; and their labels, if those have changed. `visit` seeds any augmentation."""

    def survey(self, rows: int) -> tuple[NDArray[np.uint64], NDArray[np.float32]]:
        """Every row's hash and norm, read so many at a time."""


@dataclass(frozen=True)
class StreamedTasks(Tasks):
    """Its `inputs` are one column of row numbers, which batches replace with what is read."""

    reader: Reader = field(kw_only=True)
    visit: tuple[int, ...] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, tasks: Tasks, reader: Reader) -> "StreamedTasks":
        """From tasks whose inputs are already row numbers."""
        return cls(**vars(tasks), reader=reader)

    def to(self, device: torch.device) -> Tasks:
        """Its batches are made on the host."""
        return self

    def visited(self, *visit: int) -> Tasks:
        return replace(self, visit=visit)

    def batch_rows(self, usual: int) -> int:
        return min(usual, max(_BATCH_NUMBERS // self.reader.width, _FEWEST_ROWS))

    def inputs_of(self, rows: Indices) -> Tensor:
        return self.reader.read(rows, self.visit)[0]

    def batch(self, *args: Any, **kwargs: Any) -> tuple[Batch, Tensor]:
        batch, examples = super().batch(*args, **kwargs)
        inputs, labels = self.reader.read(batch.inputs.numpy()[:, 0], self.visit)
        labels = batch.labels if labels is None else labels[batch.index] * batch.mask
        return batch._replace(inputs=inputs, labels=labels), examples

    def input_hashes(self) -> NDArray[np.uint64]:
        return self.reader.survey(self.batch_rows(len(self.inputs)))[0]

    def input_norms(self) -> NDArray[np.float32]:
        return self.reader.survey(self.batch_rows(len(self.inputs)))[1]
