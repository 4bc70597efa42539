"""A table of tasks as a LightningDataModule."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule

from ldr.data.batching import BatchStream, sweep
from ldr.data.corpus import prepare
from ldr.data.reader import Source, read_table
from ldr.data.schema import Roles
from ldr.data.tasks import Indices, Tasks
from ldr.errors import check_at_least, check_choice
from ldr.model.batch import Batch
from ldr.training import defaults

_MONITORED_TASKS = 200
_MONITORED_ROWS = 50_000


class TaskDataModule(LightningDataModule):
    """One table, with a row for each example of each task. It is read and checked at once.

    Args:
        table: A data frame, or the path of a CSV or Parquet file.
        task: The column of task ids.
        label: The column to predict.
        split: The column of train, val and test. By default `split`, if there is one.
        features: The feature columns. By default all the others.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories even if they hold numbers.
        likelihood: `bernoulli`, `gaussian`, or `auto` to choose by the labels.
        positive: Which of two labels counts as 1.
        decimal: The decimal mark of a text file, where its cells leave that in doubt.
        batch_rows: Rows in a batch, padding included. By default it follows the data's size.
        task_rows: The most rows of one task in a step. Saved heads use all rows.
        monitor: The split that the validation loop scores.
        seed: Fixes the order of the batches.
    """

    def __init__(
        self,
        table: Source,
        *,
        task: str = "task",
        label: str = "label",
        split: str | None = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        likelihood: str = "auto",
        positive: str | None = None,
        decimal: str | None = None,
        batch_rows: int | None = None,
        task_rows: int = 4096,
        monitor: str = "val",
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_at_least("batch_rows", batch_rows, 1)
        check_at_least("task_rows", task_rows, 1)
        check_at_least("seed", seed, 0)
        check_choice("monitor", monitor, ("val", "test"))
        self.corpus = prepare(
            read_table(table, task, decimal),
            Roles(task, label, split),
            features,
            ignore,
            categorical,
            likelihood,
            None if positive is None else str(positive),
        )
        self.monitor = monitor
        self.batch_rows = batch_rows or defaults.batch_rows(len(self.corpus.train.labels))
        self.stream = BatchStream(self.corpus.train, self.batch_rows, task_rows, seed)

    def train_dataloader(self) -> BatchStream:
        """The rows move to the GPU if they fit easily; otherwise each batch is sent there."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        tasks = self.corpus.train
        if device.type == "cuda" and 2 * tasks.inputs.nbytes < torch.cuda.mem_get_info(device)[0]:
            self.stream.tasks = tasks.to(device)
        return self.stream

    def val_dataloader(self) -> "HeldOutBatches | list[Batch]":
        """While fitting, a fixed sample of the tasks, so that its cost does not grow with them."""
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return self._held_out(self.monitor, sample=fitting)

    def test_dataloader(self) -> "HeldOutBatches | list[Batch]":
        return self._held_out("test", sample=False)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.stream.count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stream.count = state_dict["batches"]

    def _held_out(self, split: str, sample: bool) -> "HeldOutBatches | list[Batch]":
        train, scored = self.corpus.train, self.corpus.held_out.get(split)
        if scored is None or not len(scored.labels):
            return []
        lengths = np.where(scored.lengths > 0, np.maximum(train.lengths, scored.lengths), 0)
        if sample:
            order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
            enough = np.searchsorted(lengths[order].cumsum(), _MONITORED_ROWS) + 1
            lengths[order[min(enough, _MONITORED_TASKS) :]] = 0
        return HeldOutBatches(train, scored, sweep(lengths, self.batch_rows))


class HeldOutBatches:
    """Pairs of batches over the same tasks: their training rows, and the rows to score."""

    def __init__(self, train: Tasks, scored: Tasks, groups: list[Indices]) -> None:
        self.train, self.scored, self.groups = train, scored, groups

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[tuple[Batch, Batch]]:
        for group in self.groups:
            yield self.train.batch(group)[0], self.scored.batch(group)[0]
