"""A trained model and its predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.batching import sweep
from ldr.data.reader import Source
from ldr.data.table import Table
from ldr.data.tasks import Indices, Tasks
from ldr.files import expand
from ldr.fitted.format import Contents, read_model, write_model
from ldr.inference import predictive

Progress = Callable[[int, int], None]
"""Told the work done and the work in all."""

_BATCH_CELLS = 1 << 15
_LONGEST_PIECE = 512


@dataclass(frozen=True, repr=False)
class FittedModel(Contents):
    """Draws of the shared weights, and under each a posterior for every task's head."""

    def __repr__(self) -> str:
        return (
            f"FittedModel(tasks={len(self.tasks)}, draws={self.heads.draws}, "
            f"likelihood={self.schema.label.likelihood!r}, posterior={self.inference.posterior!r})"
        )

    def predict(self, frame: Source) -> pd.DataFrame:
        """One row for each row of a data frame or file, in order; a frame keeps its index.

        The columns are `task`, `prediction`, `std`, `lower` and `upper` (a 90% interval), and
        `known_task`, which is false where the learned prior had to answer.
        """
        predictions = self.predict_table(self.schema.read(frame))
        if isinstance(frame, pd.DataFrame):
            return predictions.set_axis(frame.index)
        return predictions.reset_index(drop=True)

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory/model`, replacing any there only once it is whole."""
        write_model(self, expand(directory))

    def predict_table(
        self, table: Table, scored: bool = False, progress: Progress | None = None
    ) -> pd.DataFrame:
        """Predictions; if `scored`, with each row's coded `label` and its `log_loss`."""
        numbers = self.task_numbers(table)
        labels = self.schema.labels(table) if scored else torch.zeros(len(table))
        results = torch.zeros(5, len(table), dtype=torch.float64)
        done = 0
        for rows, mixture in self._mixtures(self.schema.inputs(table), numbers):
            summary = [*predictive.moments(mixture), *predictive.interval(mixture)]
            results[:4, rows] = torch.stack(summary)
            if scored:
                results[4, rows] = -predictive.log_density(mixture, labels[rows].double())
            done += len(rows)
            if progress:
                progress(done, len(table))

        mean, std, lower, upper, loss = results.numpy()
        centre, scale = self.schema.label.centre, self.schema.label.scale
        columns = {
            "task": table.frame[self.schema.roles.task_column(table)],
            "prediction": centre + scale * mean,
            "std": scale * std,
            "lower": centre + scale * lower,
            "upper": centre + scale * upper,
            "known_task": numbers >= 0,
        }
        if scored:
            columns["label"] = centre + scale * labels.double().numpy()
            columns["log_loss"] = loss + np.log(scale)
        return pd.DataFrame(columns, index=table.frame.index)

    def task_numbers(self, table: Table) -> Indices:
        """Each row's position in `tasks`, or -1."""
        ids = pd.Index(self.schema.roles.task_ids(table))
        numbers = self.tasks.index.get_indexer(ids)
        if table.frame[self.schema.roles.task_column(table)].dtype.kind == "f":
            # A float cannot say whether it was typed as 7 or as 7.0.
            numbers = np.where(numbers < 0, self.tasks.index.get_indexer(ids + ".0"), numbers)
        return numbers.astype(np.int64)

    def _mixtures(
        self, inputs: Tensor, numbers: Indices
    ) -> Iterator[tuple[Indices, predictive.Mixture]]:
        """In float64, so that a row's answer does not depend on the rows beside it."""
        architecture = self.inference.architecture
        weights = {name: weight.double() for name, weight in self.weights.items()}
        tasks = Tasks.group(inputs, torch.zeros(len(inputs)), numbers + 1, len(self.tasks) + 1)
        # Rows are independent given their head, so a long task can be cut anywhere.
        cuts = np.union1d(tasks.offsets, np.arange(0, len(inputs), _LONGEST_PIECE))
        pieces, owners = replace(tasks, offsets=cuts), numbers[tasks.order[cuts[:-1]]]
        slots = _BATCH_CELLS // self.heads.draws
        for group in sweep(pieces.lengths, slots, architecture.latent_size // 4):
            batch, rows = pieces.batch(group)
            networks = torch.from_numpy(owners[group] % (len(self.tasks) + 1))
            batch = batch._replace(tasks=networks).to("cpu", torch.float64)
            yield rows, self.inference.predict(weights, batch, self.heads.select(owners[group]))


def load(directory: str | Path) -> FittedModel:
    """Open a run folder, or a folder written by `FittedModel.save`. Nothing in it is executed."""
    return FittedModel(**vars(read_model(expand(directory))))
