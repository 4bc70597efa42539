"""The numbers that `predict` gives for a block of rows, in each of the three layouts."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.layouts import classes
from ldr.data.schema import Schema
from ldr.export.columns import Columns
from ldr.export.recorder import variable
from ldr.export.special import RecordedMixture
from ldr.likelihoods.extras import Extras
from ldr.likelihoods.levels import Levels
from ldr.likelihoods.predictive import Predictive
from ldr.nn.traceable import TraceablePredictor


class Output(NamedTuple):
    """One of the columns of `predict`."""

    name: str
    levels: np.ndarray | None = None
    """What is shown in its place, if it is the number of a level or a class."""
    flag: bool = False
    """Whether it says that an id is known, and so is none of the numbers that are computed."""


class Answers(ABC):
    """A function from cells [rows, cells] to [rows, numbers]."""

    def __init__(self, schema: Schema, tasks: pd.Index, level: float) -> None:
        self.schema, self.tasks, self.level = schema, tasks, level

    @staticmethod
    def of(schema: Schema, tasks: pd.Index, level: float) -> "Answers":
        """The kind that suits the schema's layout."""
        layout = schema.layout
        kind = (
            _OfClasses if layout.exclusive else _OfEveryTask if layout.shares_rows else _OfOwnTask
        )
        return kind(schema, tasks, level)

    @property
    def heads(self) -> int:
        """The tasks that answer for one row."""
        return len(self.tasks)

    @property
    def outputs(self) -> list[Output]:
        """Those that are not flags are the result's columns."""
        likelihood, found = self.schema.likelihood, []
        numbers = np.arange(len(likelihood.levels) if isinstance(likelihood, Levels) else 0.0)
        for column in likelihood.columns:
            shown = likelihood.named(column, numbers)
            found.append(Output(column, None if shown is numbers else shown))
        return [*found, Output("known_task", flag=True)]

    def connect(self, columns: Columns, predictor: TraceablePredictor) -> None:
        """Declare the inputs that it needs."""
        self._predictor, self._inputs, self._extras = predictor, columns.inputs(), columns.extras()

    @abstractmethod
    def __call__(self, cells: Tensor) -> Tensor: ...

    def _summary(self, predictive: Predictive) -> Tensor:
        """[rows, columns]"""
        logits = RecordedMixture(predictive.logits.mean, predictive.logits.variance)
        predictive = replace(predictive, logits=logits)
        numbers = predictive.mean, predictive.std, *predictive.interval(self.level)
        return torch.cat([torch.stack(numbers, 1), predictive.probabilities], 1)

    def _each_pair(self, cells: Tensor) -> Predictive:
        """Of every task on every row, task after task."""
        index = torch.arange(len(cells)).expand(len(self.tasks), -1)
        own = {k: x.unsqueeze(1) for k, x in self.schema.likelihood.task_extras(self.tasks).items()}
        extras: Extras = {
            k: x.expand(index.shape) for k, x in {**self._extras(cells), **own}.items()
        }
        numbers = variable(torch.arange(len(self.tasks)))
        return self._predictor(self._inputs(cells), index, numbers, extras)


class _OfOwnTask(Answers):
    @property
    def heads(self) -> int:
        return 1

    def connect(self, columns: Columns, predictor: TraceablePredictor) -> None:
        self._task = columns.task(self.tasks)
        self._by_task = self.schema.likelihood.task_extras(self.tasks.insert(0, ""))
        super().connect(columns, predictor)

    def __call__(self, cells: Tensor) -> Tensor:
        task = variable(self._task(cells))
        own = {name: x.index_select(0, task + 1) for name, x in self._by_task.items()}
        extras = {**self._extras(cells), **own}
        return self._summary(self._predictor.each_row(self._inputs(cells), task, extras))


class _OfEveryTask(Answers):
    @property
    def outputs(self) -> list[Output]:
        each = super().outputs
        return [x._replace(name=f"{x.name}_{task}") for task in self.tasks for x in each]

    def __call__(self, cells: Tensor) -> Tensor:
        by_task = self._summary(self._each_pair(cells)).unflatten(0, (len(self.tasks), -1))
        return by_task.transpose(0, 1).flatten(1)


class _OfClasses(Answers):
    @property
    def outputs(self) -> list[Output]:
        return [Output("task", self.tasks.to_numpy(object)), *super().outputs]

    def __call__(self, cells: Tensor) -> Tensor:
        """As `Classes.predict`: the uncertainty is the best head's, with the other odds fixed."""
        every, least = self._each_pair(cells), classes.LEAST_ODDS
        chance = every.mean.view(len(self.tasks), -1).clamp(least, 1 - 1e-15)
        odds = chance / (1 - chance)
        best = odds.argmax(0)
        others = odds.where(torch.arange(len(odds)).unsqueeze(1) != best, least).sum(0)
        chosen = best * len(cells) + torch.arange(len(cells))
        mean, variance = (x[:, chosen] for x in (every.logits.mean, every.logits.variance))
        own = replace(every, logits=RecordedMixture(mean - others.log(), variance))
        first = torch.stack([best.double(), odds.amax(0) / odds.sum(0)], 1)
        return torch.cat([first, self._summary(own)[:, 1:]], 1)
