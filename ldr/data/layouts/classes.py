"""A column of classes, each of which is a binary task: is a row of this class, or of another?"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.batching import EpisodeStream
from ldr.data.examples import Examples
from ldr.data.layouts.base import Cells, Layout, Query, mean, shown
from ldr.data.names import Names
from ldr.data.table import Table
from ldr.errors import LDRError, listing
from ldr.likelihoods import AUTO, likelihood_class
from ldr.likelihoods.base import Likelihood
from ldr.likelihoods.predictive import Predictive
from ldr.nn.predictor import Predictor, slices
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks
from ldr.settings import DataSettings

log = logging.getLogger(__name__)

_TABLE_CELLS = 1 << 22
LEAST_ODDS = 1e-100


@dataclass(frozen=True)
class Classes(Layout):
    """Only the positive examples are listed. Each is a negative one of every other class."""

    keys, stream, exclusive = ("classes",), EpisodeStream, True
    origin = "the classes of data.classes, or of the images"

    @property
    def header(self) -> str:
        return self.classes or self.task

    def task_column(self, table: Table) -> str:
        name = "class" if table.images else str(self.classes)
        return table.require(name, "Name the column of classes with data.classes.")

    def check(self, settings: DataSettings, holdout: pd.Index) -> None:
        if holdout.nunique() == 1:
            raise LDRError(
                "data.holdout_tasks holds out one class, and it takes two to tell apart."
            )
        if settings.groups:
            raise LDRError(
                "data.classes sets every row against every class, so a group's effect would favour "
                "none. For classes with data.groups, use data.label with likelihood=categorical."
            )
        binary = settings.likelihood in AUTO or likelihood_class(settings.likelihood).binary
        if settings.positive is not None or settings.levels is not None or not binary:
            raise LDRError(
                "Each class is a binary task: leave out likelihood, data.positive and data.levels. "
                "For classes within each task, use data.label with likelihood=categorical."
            )

    def __post_init__(self) -> None:
        if roles := [*self.extra_columns]:
            raise LDRError(
                f"data.classes sets every row against every class, and takes no data.{roles[0]}. "
                "For weighted classes, use data.label with likelihood=categorical."
            )

    def scorable(self, splits: dict[str, Examples], trained: pd.Index) -> dict[str, Examples]:
        """A class with no training rows has no head that could be chosen."""
        if len(trained) < 2:
            raise LDRError(
                f"Every training row is of the class {trained[0]!r}; there is nothing to learn."
            )
        known = {name: part.tasks.isin(trained) for name, part in splits.items()}
        if skipped := sum(int((~mask).sum()) for mask in known.values()):
            log.warning(
                f"{skipped:,} held-out rows are of classes with no training rows, and are not "
                "scored. data.holdout_tasks=unseen measures how quickly such classes are learned."
            )
        return {name: splits[name].where(mask) for name, mask in known.items() if mask.any()}

    def samples(self, tasks: Tasks) -> Tasks:
        return tasks.against_rest()

    def describe(self, likelihood: str) -> str:
        return f"each class in {self.classes!r} is a task, against the other classes"

    @property
    def outcome(self) -> str:
        return repr(self.classes)

    @property
    def tasks_are(self) -> str:
        return "the classes"

    def predicted(self, likelihood: Likelihood) -> str:
        return "the most probable class"

    def chosen(self, known: Names, tasks: Any) -> tuple[pd.Index, Indices]:
        ids, numbers = super().chosen(known, tasks)
        if (numbers < 0).any():
            raise LDRError(
                f"The model has no examples of the classes {listing(ids[numbers < 0])}. "
                "Add some with adapt."
            )
        return ids, numbers

    def predict(
        self, predictor: Predictor, query: Query, progress: Progress | None
    ) -> dict[str, Any]:
        """The most probable class. Its uncertainty is its head's, with the other odds fixed."""
        ids, numbers = self.chosen(query.known, query.tasks)
        best = np.zeros(len(query.inputs), np.int64)
        probability, others = np.zeros((2, len(best)))
        for rows, odds in class_odds(predictor, query.inputs, numbers, progress):
            best[rows], probability[rows] = odds.argmax(0), odds.max(0) / odds.sum(0)
            np.put_along_axis(odds, best[None, rows], LEAST_ODDS, axis=0)
            others[rows] = np.log(odds.sum(0))

        def against_others(predictive: Predictive, rows: Tensor) -> list[Tensor]:
            shifted = predictive.logits.mean - torch.from_numpy(others)[rows].to(predictor.device)
            return query.summary(
                replace(predictive, logits=replace(predictive.logits, mean=shifted)), rows
            )

        _, *values = predictor.each_row(query.inputs, numbers[best], against_others)
        columns = shown(query.likelihood, (probability, *values))
        return {"task": ids[best], **columns, "known_task": True}

    def together(self, alone: np.ndarray) -> np.ndarray:
        return exactly_one(alone)

    def _own_columns(self, table: Table) -> list[str]:
        return [self.task_column(table)]

    def _cells(self, table: Table) -> Cells:
        table = table.where(table.text(self.task_column(table)) != "")
        labels = replace(table, frame=pd.DataFrame({"label": 1}, table.frame.index), arrays={})
        return Cells(table, np.arange(len(table)), self.task_ids(table), labels)


def class_odds(
    predictor: Predictor, inputs: Tensor, numbers: Indices, progress: Progress | None = None
) -> Iterator[tuple[slice, np.ndarray]]:
    """[classes, rows] for one run of rows after another."""
    for rows in slices(len(inputs), _TABLE_CELLS // len(numbers)):
        yield rows, _odds(predictor.each_pair(inputs[rows], numbers, mean)[0])
        if progress:
            progress(rows.stop, len(inputs))


def exactly_one(probabilities: np.ndarray) -> np.ndarray:
    """Which of the heads on the first axis says yes, given that exactly one does."""
    odds = _odds(probabilities)
    return odds / odds.sum(0)


def _odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.clip(LEAST_ODDS, 1 - 1e-15)
    return clipped / (1 - clipped)
