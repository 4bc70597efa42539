"""Puts whatever the user gave the Trainer into a form that the module can step through.

Lightning would zip a dict of loaders into batches, but a head needs its task's whole sample.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from lightning import Trainer
from numpy.typing import NDArray

from ldr.data.batching import BatchStream, FollowsTheStep
from ldr.data.examples import Examples
from ldr.data.io.loaders import read_samples
from ldr.data.io.reader import is_table
from ldr.data.layouts import layout_of
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.evaluation.scores import score
from ldr.fitted.model import FittedModel
from ldr.inference.distributed import DistributedContext
from ldr.ragged.batch import Batch
from ldr.training import hardware, private, scoring
from ldr.training.datamodule import TaskDataModule

log = logging.getLogger(__name__)

_CHUNK_ROWS, _CHUNK_NUMBERS = 1 << 15, 1 << 22
_SPLITS = {"validate": "val", "test": "test"}


class Rows:
    """A batch to predict. Lightning would pull a tuple or a dataclass apart."""

    def __init__(self, schema: Schema, table: Table) -> None:
        self.schema, self.table = schema, table


class Scored:
    """This rank's examples to score. They are one batch, since an AUC is no mean of parts."""

    def __init__(self, schema: Schema, examples: Examples, context: DistributedContext) -> None:
        self.schema, self.examples, self.context = schema, examples, context

    def scores(self, model: FittedModel) -> tuple[dict[str, float], int]:
        """Over the rows of every rank, and how many those are."""
        model = replace(model, schema=self.schema)
        masks = _parts(self.examples.rows, self.schema, self.context)
        parts = [score(model, self.examples.where(x), "", False).rows for x in masks if x.any()]
        metric = self.schema.likelihood.metric
        if self.schema.layout.exclusive:  # where a row's label is whether its class was found
            metric, parts = "accuracy", [part.assign(prediction=1.0) for part in parts]
        return scoring.over_ranks(parts, metric, self.context)


class _Chunks:
    """Read at first use, by when Lightning has restored any checkpoint, and so the schema."""

    def __init__(
        self, stage: str, given: Any, schema: Callable[[], Schema], context: DistributedContext
    ) -> None:
        self.split = _SPLITS.get(stage)
        self.given, self.schema, self.context = given, schema, context

    def __len__(self) -> int:
        return len(self._chunks)

    def __iter__(self) -> Iterator[Rows | Scored]:
        return iter(self._chunks)

    @cached_property
    def _chunks(self) -> list[Rows] | list[Scored]:
        schema, given = self.schema(), self.given
        if isinstance(given, TaskDataModule):
            table, splits = given.table, given.dataset.splits
            if not schema.layout.shares_rows:  # whose label columns are the model's tasks
                schema = schema.with_layout(given.dataset.schema.layout)
        else:
            if is_table(given):
                table = schema.read(given)
                schema = schema.for_table(table)
            else:
                table, classes = read_samples({"test": given}), schema.layout.classes and "label"
                schema = schema.with_layout(layout_of(split="", classes=classes))
            splits = schema.examples(table).by_split() if self.split else {}
        if self.split is None:
            parts = _parts(np.arange(len(table)), schema, self.context)
            return [Rows(schema, table.where(part)) for part in parts if part.any()]
        examples = splits.get(self.split) or splits.get("all")
        if examples is None:
            raise LDRError(f"{table.source} has no labelled rows whose split is {self.split}.")
        return [Scored(schema, examples, self.context)]


def _parts(
    rows: NDArray[np.int64], schema: Schema, context: DistributedContext
) -> Iterator[NDArray[np.bool_]]:
    """This rank's share of each chunk."""
    most = min(_CHUNK_ROWS, _CHUNK_NUMBERS // max(len(schema.owners), 1) + 1)
    numbers, own = rows // (most * context.size), rows % context.size == context.rank
    return (own & (numbers == number) for number in np.unique(numbers))


class _Stream(FollowsTheStep):
    """The batches of a data module that the Trainer was not given, and so does not ask for them."""

    def __init__(self, data: TaskDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    @cached_property
    def _batches(self) -> BatchStream:
        return self.data.train_dataloader()


class _Validation(_Stream):
    """Made at first use too, since a checkpoint may yet change how the labels are encoded."""

    @cached_property
    def _batches(self) -> Any:
        return self.data.val_dataloader()


def training_data(trainer: Trainer, seed: int) -> TaskDataModule:
    """What `Trainer.fit` was given, as a data module. Anything else is converted once."""
    sources = private.data_source(trainer, "fit"), private.data_source(trainer, "fit.validate")
    train = _given(sources[0])
    if isinstance(train, TaskDataModule | _Stream):
        return train.data if isinstance(train, _Stream) else train
    if train is None:
        raise LDRError(
            "Give Trainer.fit a TaskDataModule, or a Dataset or DataLoader for each task."
        )
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        raise LDRError(
            "The tasks and their numbers of rows stay the same through a run, so the loaders "
            "cannot be reloaded. They are read afresh in every pass anyway."
        )
    if is_table(train):
        data = TaskDataModule(train, seed=seed)
    else:
        data = TaskDataModule.from_datasets(train, _given(sources[1]), seed=seed)
        integers = data.table.frame["label"].dtype.kind in "iu"
        if integers and not data.dataset.schema.likelihood.binary:
            log.warning(
                "The labels are integers with more than two values, and are taken as numbers. "
                'For classes, fit on TaskDataModule.from_datasets(..., classes="label"). '
                "For counts, ratings, or classes within each task, give that a likelihood."
            )
    data.trainer = trainer
    sources[0].instance, sources[1].instance = _Stream(data), _Validation(data)
    return data


def given_data(trainer: Trainer, stage: str) -> Any:
    """Whatever `validate`, `test` or `predict` was given."""
    return _given(private.data_source(trainer, stage))


def feed(trainer: Trainer, stage: str, given: Any, schema: Callable[[], Schema]) -> None:
    """Have `validate`, `test` or `predict` step through the rows of `given` that are its own."""
    if given is None:
        raise LDRError(f"Give Trainer.{stage} a TaskDataModule, a table, or data for each task.")
    chunks = _Chunks(stage, given, schema, hardware.context(trainer))
    private.data_source(trainer, stage).instance = chunks


def _given(source: Any) -> Any:
    """A user's own data module, or a subclass's hook, is asked for its loaders."""
    if isinstance(source.instance, TaskDataModule):
        return source.instance
    return source.dataloader() if source.is_defined() else None
