"""A model like a trained one, learned afresh from some rows that are already encoded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from lightning import LightningDataModule

from ldr.data.dataset import TaskDataset
from ldr.data.examples import Examples
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.fitted.model import FittedModel
from ldr.fitted.state import ModelState
from ldr.progress import Progress
from ldr.ragged.tasks import Tasks
from ldr.settings import BatchSettings, TrainerSettings
from ldr.training import defaults, plain
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule


class _Encoded(TaskDataModule):
    """With no table behind it, so that its rows may come from several."""

    def __init__(self, schema: Schema, tasks: Tasks, batches: BatchSettings, seed: int) -> None:
        LightningDataModule.__init__(self)
        self.init, self.table = None, Table(pd.DataFrame(), "a subsample")
        names = pd.Index([], dtype=str)
        none = Examples(self.table, np.zeros(0, int), names, self.table, pd.Categorical(names))
        ids = [str(number) for number in range(len(tasks))]
        self.dataset = TaskDataset(schema, ids, tasks, {}, {}, none, {}, 0)
        self.monitor, self.seed = "val", seed
        self._given_batch_rows, self._given_task_rows = batches.batch_rows, batches.task_rows
        self.batch_rows, self.task_rows = self._sizes(defaults.batch_rows(self.dataset), int)
        self.stream = schema.layout.stream(tasks, self.batch_rows, self.task_rows, seed)


def refit(
    model: ModelState,
    tasks: Tasks,
    trainer: TrainerSettings,
    batches: BatchSettings,
    seed: int = 0,
    progress: Progress | None = None,
) -> FittedModel:
    """With the model's encoding, sizes and settings, but none of its weights.

    Every task must have rows, and keeps its number. Grids and direct inputs are chosen anew, so
    that rows which were left out have no say in them.
    """
    network, encoder = model.network, model.network.encoder
    with _silence():
        module = LDRModule(
            **model.settings,
            backbone=encoder.user_module() if encoder.custom else encoder.kind,
            hidden=None if encoder.custom else encoder.hidden or None,
            features=encoder.features,
            direct_inputs=network.direct,
            grids=len(network.effects.grids) + len(network.effects.inner),
            solver=network.inference.solver,
            seed=seed,
        )
        return plain.fit(module, _Encoded(model.schema, tasks, batches, seed), trainer, progress)


@contextmanager
def _silence() -> Iterator[None]:
    """A warning about a subsample would be taken for one about the user's run."""
    logger = logging.getLogger("ldr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
