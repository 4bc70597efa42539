"""Puts whatever the user gave the Trainer into a form that the module can step through.

Lightning would zip a dict of loaders into batches, but a head needs its task's whole sample. It
has no public hook that sees the loaders first, so this file alone touches its data sources.
"""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import Trainer
from numpy.typing import NDArray

from ldr.data.datasets import read_samples
from ldr.data.roles import Examples, Roles
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.evaluation.scores import score
from ldr.fitted.model import FittedModel
from ldr.inference.ranks import Ranks
from ldr.training import hardware
from ldr.training.datamodule import TaskDataModule

log = logging.getLogger(__name__)

_CHUNK_ROWS = 1 << 15
_SPLITS = {"validate": "val", "test": "test"}


class Rows:
    """A batch for a finished model. Lightning would pull a tuple or a dataclass apart."""

    def __init__(self, schema: Schema, table: Table, examples: Examples | None = None) -> None:
        self.schema, self.table, self.examples = schema, table, examples

    def scores(self, model: FittedModel, ranks: Ranks) -> tuple[dict[str, float], int]:
        """Means over the rows of every rank's batch, and how many those are."""
        names = ["log_loss"] + ["accuracy"] * (self.schema.label.likelihood == "bernoulli")
        totals = torch.zeros(len(names) + 1, dtype=torch.float64)
        if self.examples:
            found = score(replace(model, schema=self.schema), self.examples, "", False).overall
            totals += found["rows"] * totals.new_tensor([*(found[name] for name in names), 1])
        *sums, rows = ranks.sum_(totals).tolist()
        return {name: total / rows for name, total in zip(names, sums, strict=True)}, int(rows)


class _Chunks:
    """Read at first use, by when Lightning has restored any checkpoint, and so the schema."""

    def __init__(self, stage: str, given: Any, schema: Callable[[], Schema], ranks: Ranks) -> None:
        self.split, self.given, self.schema, self.ranks = _SPLITS.get(stage), given, schema, ranks

    def __len__(self) -> int:
        return len(self._chunks)

    def __iter__(self) -> Iterator[Rows]:
        return iter(self._chunks)

    @cached_property
    def _chunks(self) -> list[Rows]:
        schema, given = self.schema(), self.given
        if isinstance(given, TaskDataModule):
            table, splits = given.table, given.corpus.splits
            if schema.roles.layout != "wide":
                schema = schema.with_roles(given.corpus.schema.roles)
        else:
            if _is_table(given):
                table = schema.read(given)
                schema = schema.for_table(table)
            else:
                table, classes = read_samples({"test": given}), schema.roles.classes and "label"
                schema = schema.with_roles(Roles(split="", classes=classes))
            splits = schema.roles.examples(table).by_split() if self.split else {}
        if self.split is None:
            parts = _parts(np.arange(len(table)), self.ranks)
            return [Rows(schema, table.where(part)) for part in parts if part.any()]
        examples = splits.get(self.split) or splits.get("all")
        if examples is None:
            raise LDRError(f"{table.source} has no labelled rows whose split is {self.split}.")
        return [Rows(schema, table, examples.where(x)) for x in _parts(examples.rows, self.ranks)]


def _parts(rows: NDArray[np.int64], ranks: Ranks) -> Iterator[NDArray[np.bool_]]:
    """This rank's share of each chunk. Every rank has as many, even if some are empty."""
    numbers, own = rows // (_CHUNK_ROWS * ranks.size), rows % ranks.size == ranks.rank
    return (own & (numbers == number) for number in np.unique(numbers))


def for_fitting(trainer: Trainer, seed: int) -> TaskDataModule:
    sources = trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source
    train, val = map(_given, sources)
    if train is None:
        raise LDRError(
            "Give Trainer.fit a TaskDataModule, or a Dataset or DataLoader for each task."
        )
    if isinstance(train, TaskDataModule):
        return train
    if _is_table(train):
        data = TaskDataModule(train, seed=seed)
    else:
        data = TaskDataModule.from_datasets(train, val, seed=seed)
        if (
            data.corpus.schema.label.likelihood == "gaussian"
            and data.table.frame["label"].dtype.kind in "iu"
        ):
            log.warning(
                "The labels are integers with more than two values, and are taken as numbers. "
                'For classes, fit on TaskDataModule.from_datasets(..., classes="label").'
            )
    data.trainer = trainer
    sources[0].instance, sources[1].instance = data.train_dataloader(), data.val_dataloader()
    return data


def given_data(trainer: Trainer, stage: str) -> Any:
    return _given(getattr(trainer, f"{stage}_loop")._data_source)


def feed(trainer: Trainer, stage: str, given: Any, schema: Callable[[], Schema]) -> None:
    """Have `validate`, `test` or `predict` step through the rows of `given` that are its own."""
    if given is None:
        raise LDRError(f"Give Trainer.{stage} a TaskDataModule, a table, or data for each task.")
    chunks = _Chunks(stage, given, schema, hardware.ranks(trainer))
    getattr(trainer, f"{stage}_loop")._data_source.instance = chunks


def _given(source: Any) -> Any:
    """A user's own data module, or a subclass's hook, is asked for its loaders."""
    if isinstance(source.instance, TaskDataModule):
        return source.instance
    return source.dataloader() if source.is_defined() else None


def _is_table(given: Any) -> bool:
    return isinstance(given, pd.DataFrame | str | os.PathLike)
