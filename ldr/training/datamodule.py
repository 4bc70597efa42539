"""A table of tasks as a LightningDataModule."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from lightning import LightningDataModule

from ldr.data.arrays import INPUTS
from ldr.data.batching import BatchStream, EpisodeStream
from ldr.data.corpus import prepare
from ldr.data.datasets import Samples, read_samples
from ldr.data.holdout import Holdout
from ldr.data.reader import Source, read_table
from ldr.data.roles import Roles
from ldr.errors import LDRError, check_at_least, check_choice
from ldr.evaluation import few_shot
from ldr.fitted.model import FittedModel, load
from ldr.model.architecture import Architecture
from ldr.model.batch import Batch
from ldr.progress import Progress
from ldr.training import continuation, defaults, validation


class TaskDataModule(LightningDataModule):
    """The tasks' data, which is read and checked at once.

    Args:
        table: A data frame, a dict of arrays, or the path of a CSV, Excel, Parquet, .npz or .npy
            file or of a folder of .npy files or images.
        task: The column of task ids.
        label: The column to predict.
        labels: Instead of those two, a wide table's label columns, each of which is a task.
        classes: Or a column of classes, each of which becomes a binary task.
        split: The column of train, val and test. By default `split`, if there is one.
        features: The feature columns and arrays. By default all the others.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories even if they hold numbers.
        likelihood: `bernoulli`, `gaussian`, or `auto` to choose by the labels.
        positive: Which of two labels counts as 1.
        decimal: The decimal mark of a text file, where its cells leave that in doubt.
        scale_arrays: Whether arrays are standardised, or reach the LDR as they are.
        image_size: The longer side that images are scaled to. For files, by default at most 64.
        holdout_tasks: Tasks to keep out of training, for `holdout_curve`: a share, a count, a
            list of ids, or `unseen` for those that have no training rows.
        init: An earlier model or run folder to go on from. Its coding of the columns is kept,
            and `LDRModule` takes its sizes and weights.
        batch_rows: Rows in a batch, padding included. By default it follows the data's size
            and, once fitting begins, the device.
        task_rows: The most rows of one task in a step: by default 4,096, or 4 of a class.
        monitor: The split that the validation loop scores.
        seed: Fixes the order of the batches, and which tasks are held out.
    """

    def __init__(
        self,
        table: Source,
        *,
        task: str = "task",
        label: str = "label",
        labels: Sequence[str] | None = None,
        classes: str | None = None,
        split: str | None = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        likelihood: str = "auto",
        positive: str | None = None,
        decimal: str | None = None,
        scale_arrays: bool = True,
        image_size: int | None = None,
        holdout_tasks: Holdout = None,
        init: FittedModel | str | Path | None = None,
        batch_rows: int | None = None,
        task_rows: int | None = None,
        monitor: str = "val",
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_at_least("batch_rows", batch_rows, 1)
        check_at_least("task_rows", task_rows, 1)
        check_at_least("image_size", image_size, 1)
        check_at_least("seed", seed, 0)
        check_choice("monitor", monitor, ("val", "test"))
        roles, schema = Roles(task, label, split, labels, classes), None
        coding: dict[str, Any] = {
            "features": features,
            "ignore": ignore,
            "categorical": categorical,
        }
        coding |= {
            "likelihood": likelihood,
            "positive": None if positive is None else str(positive),
        }
        self.init = load(init) if isinstance(init, str | Path) else init
        if self.init is None:
            self.table = read_table(table, roles.header, decimal, image_size=image_size)
        else:
            self.table = self.init.schema.read(table, decimal)
            schema = continuation.schema(self.init, self.table, roles)
            continuation.check_coding(schema, self.table, **coding)
        self.corpus = prepare(
            self.table,
            roles,
            **coding,
            scale_arrays=scale_arrays,
            image_size=image_size,
            holdout_tasks=holdout_tasks,
            seed=seed,
            schema=schema,
            seen=() if self.init is None else list(self.init.tasks.index),
        )
        if self.init is not None:
            continuation.warn_of_lost_heads(self.init, self.corpus)
        self.monitor, self.seed = monitor, seed
        self._given_batch_rows = batch_rows
        self.batch_rows = batch_rows or defaults.batch_rows(self.corpus)
        self.task_rows = task_rows or defaults.task_rows(self.corpus)
        stream = EpisodeStream if self.corpus.schema.roles.layout == "classes" else BatchStream
        self.stream = stream(self.corpus.train, self.batch_rows, self.task_rows, seed)

    @classmethod
    def from_datasets(  # type: ignore[override]  # the base's knows nothing of tasks
        cls,
        train: Samples,
        val: Samples | None = None,
        test: Samples | None = None,
        **settings: Any,
    ) -> Self:
        """From a `Dataset` or `DataLoader` of (inputs, label) for each task, in a dict by task id.

        Each stands for its task's whole sample, and is read once. Its inputs are not scaled.
        If the labels are classes, pass `classes="label"`.
        """
        table = read_samples({"train": train, "val": val, "test": test})
        settings = {"scale_arrays": False, "features": [INPUTS], **settings}
        return cls(table, **settings)

    @property
    def intercept(self) -> float:
        """The centre of the prior on intercepts: the logit that fits a batch's labels best."""
        if self.init is not None:
            return float(self.init.memory()["intercept"])
        if isinstance(self.stream, EpisodeStream):
            return -math.log(self.stream.ways - 1)
        return self.corpus.base_logit

    def size_batches(self, device_type: str, architecture: Architecture, ranks: int = 1) -> None:
        """Takes the default `batch_rows` of a `cpu` or `cuda` device, unless one was given."""
        if self._given_batch_rows:
            return
        rows = defaults.batch_rows(self.corpus)
        if device_type == "cuda":
            rows = defaults.gpu_batch_rows(self.corpus, architecture, ranks)
        if rows != self.batch_rows:
            self.batch_rows = rows
            self.stream.resize(rows, self.task_rows)

    def holdout_curve(self, model: FittedModel, progress: Progress | None = None) -> pd.DataFrame:
        """The held-out tasks' `log_loss` after 0, 1, 2, 4, ... `examples`, with its `stderr`."""
        if not len(self.corpus.holdout):
            raise LDRError("No tasks were held out. Set holdout_tasks.")
        return few_shot.curve(model, self.corpus.holdout, self.seed, progress)

    def train_dataloader(self) -> BatchStream:
        """The rows move to the GPU if they fit easily; otherwise each batch is sent there."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        tasks = self.stream.tasks = self.corpus.train
        needed = tasks.inputs.nbytes + tasks.labels.nbytes + tasks.order.nbytes
        if device.type == "cuda" and 2 * needed < torch.cuda.mem_get_info(device)[0]:
            self.stream.tasks = tasks.to(device)
        return self.stream

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning is slow to see that a batch is already in place.
        if isinstance(batch, Batch) and batch.inputs.device == device:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def val_dataloader(self) -> validation.Batches:
        return validation.held_out(self.corpus, self.monitor)
