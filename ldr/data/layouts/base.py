"""What every layout provides."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from ldr.data import values
from ldr.data.batching import BatchStream
from ldr.data.examples import SPLIT_NAMES, SPLIT_TYPE, Examples
from ldr.data.extras import read_extra
from ldr.data.names import Names
from ldr.data.table import SPLITS, Table
from ldr.errors import LDRError, check_choice
from ldr.likelihoods.base import Likelihood
from ldr.likelihoods.extras import RULES, Extras
from ldr.likelihoods.predictive import Predictive
from ldr.nn.predictor import Predictor, Statistic
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks
from ldr.settings import MISSING_TASK, DataSettings

log = logging.getLogger(__name__)

LEVEL = 0.9

_SPLIT_CODES = {word: SPLIT_NAMES.index(name) for word, name in SPLITS.items()}


def summary(predictive: Predictive, _: Tensor, level: float = LEVEL) -> list[Tensor]:
    """The likelihood's `columns`, with an interval of this probability."""
    found = [predictive.mean, predictive.std, *predictive.interval(level)]
    if len(predictive.likelihood.columns) > len(found):
        found += predictive.probabilities.T
    return found


def shown(likelihood: Likelihood, columns: Any) -> dict[str, Any]:
    """The values of a `summary` by their names, with levels in place of their numbers."""
    pairs = zip(likelihood.columns, columns, strict=True)
    return {name: likelihood.named(name, column) for name, column in pairs}


def mean(predictive: Predictive, _: Tensor) -> list[Tensor]:
    """The prediction alone."""
    return [predictive.mean]


class Cells(NamedTuple):
    """The fields of `Examples` that a layout finds."""

    table: Table
    rows: Indices
    tasks: pd.Series
    labels: Table


class Asked(NamedTuple):
    """A query's rows under each task that is to answer them, task after task."""

    tasks: Tasks
    owners: Indices
    """Each task's number in the model, or -1."""
    ids: pd.Index | None = None
    """Of the tasks, if each answers every row."""


class Query(NamedTuple):
    """Rows that a model is asked about."""

    table: Table
    inputs: Tensor
    likelihood: Likelihood
    extras: Extras
    """Of each row."""
    known: Names
    """The ids of the model's tasks."""
    tasks: Any = None
    """The ids of those that are asked for, if not all."""
    level: float = LEVEL
    """The probability of the intervals."""

    def summary(self, predictive: Predictive, rows: Tensor) -> list[Tensor]:
        """The `summary` at its level."""
        return summary(predictive, rows, self.level)

    def each_pair(
        self, predictor: Predictor, ids: pd.Index, statistic: Statistic, progress: Progress | None
    ) -> np.ndarray:
        """[statistics, tasks, rows]: these tasks on every row."""
        by_task = {name: x.unsqueeze(1) for name, x in self.likelihood.task_extras(ids).items()}
        numbers, extras = self.known.places(ids), {**self.extras, **by_task}
        return predictor.each_pair(self.inputs, numbers, statistic, progress, extras)


@dataclass(frozen=True)
class Layout(ABC):
    """The names of the columns that are not features. A saved model has them all in any layout."""

    task: str
    label: str
    split: str | None = None
    """`None` means the column `split` if there is one, and an empty name means no split."""
    labels: list[str] | None = None
    classes: str | None = None
    missing_task: str = DataSettings.missing_task
    weight: str | None = None
    trials: str | None = None
    exposure: str | None = None
    event: str | None = None

    keys: ClassVar[tuple[str, ...]]
    """Those of the fields that this layout uses, besides `split` and the extras."""
    origin: ClassVar[str]
    """Where its tasks come from, as a message words it."""
    stream: ClassVar[type[BatchStream]] = BatchStream
    exclusive: ClassVar[bool] = False
    """Whether the tasks are classes, of which each row has exactly one."""
    shares_rows: ClassVar[bool] = False
    """Whether a row can be an example of several tasks."""

    @property
    def header(self) -> str:
        """A name by which to find a labelled file's header."""
        return self.task

    def header_to_predict(self, features: list[str]) -> str:
        """The same for a file that may have only features."""
        return features[0] if features else self.task

    def resolved(self, table: Table) -> "Layout":
        """With whatever the settings left to the training table filled in."""
        idle = (key for key in ("task", "label", "missing_task") if key not in self.keys)
        if given := [key for key in idle if getattr(self, key) != getattr(DataSettings, key)]:
            raise LDRError(
                f"data.{given[0]} cannot take effect, because the tasks are {self.origin}. Leave "
                "it out, and list any column of ids in data.ignore. For classes within each task, "
                "use data.task and data.label with likelihood=categorical."
            )
        return self

    def renamed(self, table: Table, **names: Any) -> Self:
        """With its columns named as a later table names them. `None` changes nothing."""
        names = {role: name for role, name in names.items() if name is not None}
        if unused := [x for x in names if x in RULES and x != "weight" and not getattr(self, x)]:
            raise LDRError(f"This model was trained without data.{unused[0]}, so that is no use.")
        if wrong := [role for role in names if role not in ("split", *self.keys, *RULES)]:
            raise LDRError(f"This model's tasks are {self.origin}, so data.{wrong[0]} is no use.")
        check_choice("data.missing_task", names.get("missing_task", "skip"), MISSING_TASK)
        for role in filter(names.get, RULES):
            table.require(names[role], f"Check data.{role}.")
        if self.split and table.find(self.split) is None:  # new rows need not have a split
            names.setdefault("split", None)
        if self.weight and table.find(self.weight) is None:  # nor weights
            names.setdefault("weight", None)
        return replace(self, **names)

    @property
    def extra_columns(self) -> dict[str, str]:
        """By role, the names of the weight, trials, exposure and event, as far as there are any."""
        return {role: name for role in RULES if (name := getattr(self, role))}

    def extras(self, table: Table) -> Extras:
        """Of labelled rows."""
        return {role: read_extra(table, role, name) for role, name in self.extra_columns.items()}

    def extras_to_predict(self, table: Table) -> Extras:
        """A count needs its exposure. Without trials, what is predicted is the probability."""
        if self.exposure:
            return {"exposure": read_extra(table, "exposure", self.exposure)}
        if self.trials and table.find(self.trials):
            return {"trials": read_extra(table, "trials", self.trials, if_none=math.inf)}
        if self.trials:
            log.warning(
                f"{table.source} has no column {self.trials!r}, so the intervals are for the "
                "probability, and not for a share of trials."
            )
        return {}

    def with_tasks(self, ids: Any) -> Self:
        """For a model that has these tasks."""
        return self

    def task_column(self, table: Table) -> str:
        """Its name as the table spells it."""
        others = "For a label column for each task use data.labels, and for classes data.classes."
        return table.require(self.task, f"Name the column of task ids with data.task. {others}")

    def split_column(self, table: Table) -> str | None:
        """Its name as the table spells it, if there is one."""
        if self.split is None:
            return table.find("split")
        remedy = "Name the train/val/test column with data.split."
        return table.require(self.split, remedy) if self.split else None

    def reserved(self, table: Table) -> list[str]:
        """The columns that are not features."""
        names = [*self._own_columns(table), *filter(None, [self.split_column(table)])]
        if len(set(names)) < len(names):
            raise LDRError("The columns of tasks, labels and splits must be different columns.")
        for role, name in self.extra_columns.items():
            if (column := table.require(name, f"Check data.{role}.")) in names:
                raise LDRError(f"data.{role} is {name!r}, and that column has another role too.")
            names.append(column)
        return names

    def task_ids(self, table: Table) -> pd.Series:
        """Ids are text as typed: 007 is not 7, and NA can be a site."""
        ids = table.text(self.task_column(table))
        self._refuse_nameless(table, values.blank(ids))
        return ids

    def _refuse_nameless(self, table: Table, nameless: NDArray[np.bool_]) -> None:
        if nameless.any() and self.missing_task != "skip":
            remedy = "Fill it in, or set data.missing_task=skip to skip and count such rows."
            table.refuse(self.task_column(table), nameless, f"is no task id. {remedy}")

    def named_tasks(self, table: Table) -> list[str]:
        """The tasks that a table mentions, with labels or without."""
        return [*filter(None, table.factorised_text(self.task_column(table))[1])]

    def has_labels(self, table: Table) -> bool:
        """Whether it has the columns that `examples` needs."""
        return bool(table.find(self.task) and table.find(self.label))

    def examples(self, table: Table) -> Examples:
        """The table's labelled cells, apart from those that count for nothing."""
        table, rows, tasks, cells = self._cells(table)
        column = self.split_column(table)
        codes = np.zeros(len(table), np.int8)
        if column is not None:
            places, words = table.factorised_text(column)
            known = [_SPLIT_CODES.get(word.lower(), -1) for word in words]
            codes = np.array(known, np.int8)[places]
            if (unknown := codes < 0).any():
                table.refuse(column, unknown, "is not a split. Use train, val or test.")
        splits: Any = pd.Categorical.from_codes(codes[rows], dtype=SPLIT_TYPE, validate=False)
        idle = np.zeros(len(rows), bool)
        if self.weight and (column := table.find(self.weight)):
            idle |= table.numbers(column)[0][rows] == 0
        if self.trials and (column := table.find(self.trials)):
            idle |= (table.numbers(column)[0][rows] == 0) & (cells.numbers(cells.names[0])[0] == 0)
        return Examples(table, rows, pd.Index(tasks), cells, splits).where(~idle)

    def check(self, settings: DataSettings, holdout: pd.Index) -> None:  # noqa: B027
        """Refuse settings or held-out tasks that do not suit this layout."""

    def scorable(self, splits: dict[str, Examples], trained: pd.Index) -> dict[str, Examples]:
        """The examples that a model of the `trained` tasks can score."""
        return splits

    def samples(self, tasks: Tasks) -> Tasks:
        """What the heads are fitted to."""
        return tasks

    def describe(self, likelihood: str) -> str:
        """A phrase for the summary of a run, from that of its likelihood."""
        return f"{self.label!r} is {likelihood}"

    @property
    def outcome(self) -> str:
        """What is predicted, by the names that the table gives it."""
        return repr(self.label)

    @property
    def tasks_are(self) -> str:
        """What the tasks are, as a report words it."""
        return f"the values of {self.task!r}"

    def predicted(self, likelihood: Likelihood) -> str:
        """What a prediction is, as a report words it."""
        return likelihood.prediction

    def chosen(self, known: Names, tasks: Any) -> tuple[pd.Index, Indices]:
        """The ids of the `tasks`, by default all, and their places among the `known` or -1."""
        if tasks is None:
            return known.index.rename("task"), np.arange(len(known))
        names = tasks if pd.api.types.is_list_like(tasks) else [tasks]
        ids = pd.Index([known.spelling(self._spelt(values.spell(x))) for x in names]).unique()
        if not len(ids):
            raise LDRError("tasks is empty. Name at least one, or leave it out for all.")
        return ids, known.places(ids)

    @abstractmethod
    def predict(
        self, predictor: Predictor, query: Query, progress: Progress | None
    ) -> dict[str, Any]:
        """The columns of `FittedModel.predict`."""

    def predict_tasks(self, predictor: Predictor, query: Query, ids: pd.Index) -> np.ndarray:
        """[tasks, rows]: the prediction of each of these tasks for every row."""
        alone = query.each_pair(predictor, ids, mean, None)[0]
        return query.likelihood.named("prediction", self.together(alone))

    def asked(self, query: Query) -> Asked:
        """The tasks that answer these rows."""
        ids, owners = self.chosen(query.known, query.tasks)
        task, rows = np.indices((len(ids), len(query.inputs))).reshape(2, -1)
        extras = {name: extra[rows] for name, extra in query.extras.items()}
        extras |= {name: x[task] for name, x in query.likelihood.task_extras(ids).items()}
        return Asked(Tasks.unlabelled(query.inputs, task, len(ids), rows, extras), owners, ids)

    def together(self, alone: np.ndarray) -> np.ndarray:
        """From each task's own prediction, along the first axis, to theirs as a whole."""
        return alone

    @abstractmethod
    def _own_columns(self, table: Table) -> list[str]: ...

    @abstractmethod
    def _cells(self, table: Table) -> Cells: ...

    def _spelt(self, task: str) -> str:
        return task


def has_label(table: Table, columns: list[str]) -> NDArray[np.bool_]:
    """[columns, rows]. Words such as "none" and "-" mean no label only among numbers."""
    numbers = []
    for found, unparseable in map(table.numbers, columns):
        if unparseable.any():
            break
        numbers.append(~np.isnan(found))
    if len(numbers) == len(columns) and np.any(numbers):
        return np.stack(numbers)
    return np.stack([(table.words(column) != "").to_numpy(bool) for column in columns])
