"""A trained model as its user sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from ldr.data.reader import Source
from ldr.data.table import Table, name_key
from ldr.data.tasks import Indices
from ldr.errors import LDRError, listing
from ldr.files import expand
from ldr.fitted import adaptation, predictions
from ldr.fitted.contents import Contents
from ldr.fitted.format import read_model, write_model
from ldr.progress import Progress


@dataclass(frozen=True, repr=False, eq=False)
class FittedModel(Contents):
    """Draws of the shared weights, and under each a posterior for every task's head.

    Wherever a method takes a `frame`, it also takes a path, an array, or a dict of arrays.
    """

    report: pd.DataFrame | None = None
    """What the `adapt` that made this model did to each task."""

    def __repr__(self) -> str:
        return (
            f"FittedModel(tasks={len(self.tasks)}, draws={self.heads.draws}, "
            f"likelihood={self.schema.label.likelihood!r}, posterior={self.inference.posterior!r})"
        )

    def predict(self, frame: Source, tasks: Sequence[str] | None = None) -> pd.DataFrame:
        """One row for each row of a frame, in order; a data frame keeps its index.

        The columns are `task`, `prediction`, `std`, `lower` and `upper` (a 90% interval), and
        `known_task`, which is false where the learned prior had to answer.

        For classes, `task` is the most probable of `tasks`, by default of all. For a wide table
        there is no `task`, and each of `tasks` has its own `prediction_<task>` and so on.
        """
        return _indexed_like(self.predict_table(self.schema.read(frame), tasks), frame)

    def predict_tasks(self, frame: Source, tasks: Sequence[str] | None = None) -> pd.DataFrame:
        """Every task's prediction for every row, with a column for each of `tasks`.

        For classes these are the probabilities that a row is of each, given that it is of one.
        """
        table, (ids, numbers) = self.schema.read(frame), self._chosen(tasks)
        means = predictions.each_pair(self, self.schema.inputs(table), numbers, predictions.mean)
        values = predictions.in_label_units(self, means)["prediction"]
        if self.schema.roles.layout == "classes":
            values = predictions.exactly_one(values)
        return _indexed_like(pd.DataFrame(values.T, columns=ids), frame)

    def adapt(
        self,
        frame: Source,
        mode: str = "update",
        *,
        labels: Sequence[str] | None = None,
        progress: Progress | None = None,
    ) -> "FittedModel":
        """A new model that has also learned from these rows. This one is left as it is.

        Tasks that the rows do not mention keep their predictions exactly. The new model's
        `report` has each task's evidence under the learned prior, and any warning about it.

        Args:
            mode: `update` adds the rows to what a task has seen; `replace` forgets the rest.
            labels: A wide table's label columns, if any of them is a new task.
        """
        table = self.schema.read(frame)
        reading = self.schema.for_table(table, labels=labels)
        contents, report = adaptation.adapt(self, table, reading, mode, progress)
        return replace(FittedModel(**vars(contents)), report=report)

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory/model`, replacing any there only once it is whole."""
        write_model(self, expand(directory))

    def predict_table(
        self, table: Table, tasks: Sequence[str] | None = None, progress: Progress | None = None
    ) -> pd.DataFrame:
        roles = self.schema.roles
        if roles.layout == "long":
            if tasks is not None:
                raise LDRError("Each row names its own task, so there are no tasks to choose.")
            numbers, ids = self.task_numbers(table), table.frame[roles.task_column(table)]
            values = predictions.each_row(self, self.schema.inputs(table), numbers, progress)
            columns = {"task": ids, **self._described(values, numbers >= 0)}
        else:
            answer = self._wide if roles.layout == "wide" else self._most_probable
            columns = answer(table, *self._chosen(tasks), progress)
        files = {"file": table.frame["file"]} if table.images else {}
        return pd.DataFrame(files | columns, index=table.frame.index, copy=False)

    def _wide(
        self, table: Table, ids: pd.Index, numbers: Indices, progress: Progress | None
    ) -> dict[str, object]:
        inputs = self.schema.inputs(table)
        values = predictions.each_pair(self, inputs, numbers, predictions.summary, progress)
        return {
            f"{name}_{task}": column
            for i, task in enumerate(ids)
            for name, column in self._described(values[:, i], numbers[i] >= 0).items()
        }

    def _most_probable(
        self, table: Table, ids: pd.Index, numbers: Indices, progress: Progress | None
    ) -> dict[str, object]:
        inputs, best = self.schema.inputs(table), np.zeros(len(table), np.int64)
        chance, against = np.zeros((2, len(table)))
        for rows, odds in predictions.class_odds(self, inputs, numbers, progress):
            best[rows], chance[rows] = odds.argmax(0), odds.max(0) / odds.sum(0)
            np.put_along_axis(odds, best[None, rows], 1e-100, axis=0)
            against[rows] = np.log(odds.sum(0))
        # The uncertainty is that of the chosen head, with the others' odds held fixed.
        values = predictions.each_row(self, inputs, numbers[best], against=against)
        return {"task": ids[best], **self._described(values, True), "prediction": chance}

    def _described(self, values: np.ndarray, known: object) -> dict[str, object]:
        return {**predictions.in_label_units(self, values), "known_task": known}

    def _chosen(self, tasks: Sequence[str] | None) -> tuple[pd.Index, Indices]:
        if tasks is None:
            return self.tasks.index, np.arange(len(self.tasks))
        spelling = {name_key(task): task for task in self.schema.roles.labels or ()}
        names = map(str, tasks if pd.api.types.is_list_like(tasks) else [tasks])
        ids = pd.Index([spelling.get(name_key(name), name) for name in names]).unique()
        if not len(ids):
            raise LDRError("tasks is empty. Name at least one, or leave it out for all.")
        numbers = self.tasks.index.get_indexer(ids).astype(np.int64)
        if self.schema.roles.layout == "classes" and (numbers < 0).any():
            raise LDRError(
                f"The model has no examples of the classes {listing(ids[numbers < 0])}. "
                "Add some with adapt."
            )
        return ids, numbers


def load(
    directory: str | Path, backbone: nn.Module | None = None, solver: str = "auto"
) -> FittedModel:
    """Open a run folder, or a folder written by `FittedModel.save`. Nothing in it is executed.

    If the LDR was a custom module, pass one of the same structure. Its weights do not matter.
    With `solver="torch"` the model predicts and adapts without the compiled kernels.
    """
    return with_solver(read_model(expand(directory), backbone), solver)


def with_solver(contents: Contents, solver: str) -> FittedModel:
    """The solver is a choice of the process, and so is never saved."""
    inference = replace(contents.inference, solver=solver)
    return FittedModel(**vars(replace(contents, inference=inference)))


def _indexed_like(answers: pd.DataFrame, frame: Source) -> pd.DataFrame:
    if isinstance(frame, pd.DataFrame):
        return answers.set_axis(frame.index)
    return answers.reset_index(drop=True)
