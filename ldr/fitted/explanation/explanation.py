"""An explanation as its user sees it."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ldr.data import values
from ldr.data.examples import Examples
from ldr.data.table import Table
from ldr.errors import LDRError, check_seed, counted, listing
from ldr.fitted.convergence import convergence
from ldr.fitted.explanation import coefficients, report
from ldr.fitted.explanation.coefficients import MixedModel
from ldr.fitted.explanation.collinearity import collinear
from ldr.fitted.explanation.columns import Column, columns_of
from ldr.fitted.explanation.contributions import contributions
from ldr.fitted.explanation.features import FeatureEffects, affordable_rows, feature_effects
from ldr.fitted.explanation.tasks import task_effects, variances
from ldr.fitted.explanation.typical import TypicalTask
from ldr.fitted.state import ModelState
from ldr.likelihoods.levels import Levels
from ldr.progress import Progress
from ldr.ragged.tasks import Tasks

log = logging.getLogger(__name__)

_FEWEST_ROWS, _MOST_ROWS, _INPUT_NUMBERS = 10, 4096, 1 << 24
_MOST_ROWS_OF_A_BACKBONE = 256
_TRAINING_NUMBERS, _FEWEST_INPUTS = 1 << 23, 128


class Explanation:
    """What a model has learned about its features and tasks, as `FittedModel.explain` gives it.

    Each table is computed when it is first read. The tables show associations, and not causes.

    An `effect` is a change measured in `unit`, and `lower` and `upper` are the ends of its 90%
    posterior interval. Where the unit is a logarithm, `ratio`, `ratio_lower` and `ratio_upper` give
    the same figures as an odds ratio, a rate ratio or a ratio of medians. With `categorical` the
    tables have a row for each `class`, which is compared with the commonest class.
    """

    def __init__(
        self, model: ModelState, table: Table, seed: int = 0, progress: Progress | None = None
    ) -> None:
        check_seed(seed)
        model.network.sharing.require_shared("An explanation")
        if model.schema.layout.exclusive:
            raise LDRError(
                "With data.classes each class is a task, so there is no outcome for features and "
                "tasks to raise or lower. Train with data.label and likelihood=categorical."
            )
        self.model, self.table, self._seed, self._progress = model, table, seed, progress
        self.typical = TypicalTask(model, lambda: self._training_rows)

    def __repr__(self) -> str:
        return f"Explanation(outcome={self.model.schema.layout.outcome}, unit={self.unit!r})"

    @property
    def unit(self) -> str:
        """The unit of every `effect`, such as log odds."""
        if self.typical.standardised:
            return "standard deviations of each label"
        return self.model.schema.likelihood.logit_name

    @cached_property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures. They are also logged when the first effect is computed."""
        model, likelihood, found = self.model, self.model.schema.likelihood, list[str]()
        check = self._training_rows and convergence(model, self._training_rows)
        if check and check.warning:
            found.append(check.warning)
        if not self.typical.sampled:
            found.append(
                "As with any point estimate, the intervals take the model's variances and any "
                "network as known. With few tasks, or with a network, they may be too narrow."
            )
        if model.schema.matrix and (likelihood.binary or isinstance(likelihood, Levels)):
            found.append("A classifier names each class by its position in classes_, from '0'.")
        if self.typical.standardised:
            found.append(
                "Each label column has its own centre and scale, so the tasks' effects and ranks "
                "mean nothing. The features' effects are in each column's standard deviations."
            )
        elif own := getattr(likelihood, "own", None):
            found.append(
                f"The labels of {listing(own)} have their own centre and scale, so the effects of "
                "these tasks cannot be compared with those of others."
            )
        return found

    @cached_property
    def features(self) -> pd.DataFrame:
        """One row for each `feature`, the most important first.

        `importance` is the standard deviation by which the feature moves a row's logit, over all
        tasks and with all its interactions. `effect` is the effect in a typical task of the change
        that `contrast` names, such as "per 10". `between_task_sd` is the standard deviation of that
        effect between tasks.
        """
        return self._with_ratios(self._effects.features)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The `effect` of each `feature` at some of its values, relative to its mean effect."""
        return self._with_ratios(self._effects.curves)

    @cached_property
    def correlated(self) -> pd.DataFrame:
        """Each `feature` of whose variance the other features explain over 80%.

        `r_squared` is that share, and `closest` is the feature that is most like it.
        """
        return collinear(self._columns, self.inputs)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """The `effect` of each `task` relative to the average task, if all had the same rows.

        The highest effect has the `rank` 1. `rank_lower` and `rank_upper` are a 90% interval.
        """
        return self._with_ratios(task_effects(self.typical, self._common_rows, self._seed))

    @cached_property
    def variance(self) -> pd.DataFrame:
        """The `sd` and the `variance` that each `source` adds to the logits.

        The sources are the tasks, each further grouping, the features in a typical task, the
        differences between tasks in the features' effects, and any noise.
        """
        return variances(self.typical, self._common_rows)

    @cached_property
    def mixed_model(self) -> MixedModel | None:
        """The coefficients and variance components of a linear model. For any other, `None`."""
        linear = coefficients.is_linear(self.model.network)
        return coefficients.mixed_model(self.typical) if linear else None

    def contributions(self, row: int | None = None, task: Any = None) -> pd.DataFrame:
        """Split the logit of one row into parts, whose `effect`s add up to it.

        The `kind` of a part is `start` (a typical task at the mean inputs), `feature`, `task` or
        `group`.

        Args:
            row: The row's position in the frame, from 0. By default it is the first labelled row.
            task: The id of the task that predicts the row. By default it is the row's own task, or
                the first task of a wide table.
        """
        one, name, number = self.one_row(row, task)
        return self._with_ratios(contributions(self.typical, one, name, number))

    def report(self, row: int | None = None, task: Any = None) -> str:
        """The report as one page of HTML. `row` and `task` choose its `contributions`."""
        return report.render(self, row, task)

    def one_row(self, row: int | None, task: Any = None) -> tuple[Table, str, int]:
        """The row at this position as a table; and its task's id and number, or -1 if it is new."""
        if row is None:
            row = int(self.table.frame.index.get_indexer(self._finished.frame.index[:1])[0])
        if not -len(self.table) <= row < len(self.table):
            rows = counted(len(self.table), "row")
            raise LDRError(f"{self.table.source} has {rows}, so that row is not among them.")
        one = self.table.where(np.arange(len(self.table)) == row % len(self.table))
        layout, known = self.model.schema.layout, self.model.ledger.ids
        if not (given := task is not None):
            task = known[0] if layout.shares_rows else layout.task_ids(one).iloc[0]
        ids, numbers = layout.chosen(known, values.spell(task))
        if given and numbers[0] < 0:
            tasks = listing(known.index)
            raise LDRError(f"The model has no task {ids[0]!r}. Its tasks are {tasks}.")
        return one, str(ids[0]), int(numbers[0])

    @cached_property
    def inputs(self) -> Tensor:
        """Those of the rows that effects are averaged over."""
        return self.model.schema.inputs(self._sample)

    @cached_property
    def _examples(self) -> Examples | None:
        labelled = self.model.schema.layout.has_labels(self.table)
        return (self.model.examples(self.table) or None) if labelled else None

    @property
    def _finished(self) -> Table:
        """The rows that have labels, if any have, since the others may lack more than that."""
        return self._examples.table if self._examples else self.table

    @cached_property
    def _training_rows(self) -> Tasks | None:
        """Those of the model's tasks: all of each, but of a sample of tasks if there are many."""
        if not (examples := self._examples):
            return None
        numbers, count = self.model.example_numbers(examples), len(self.model.tasks)
        if not (known := examples.for_training & (numbers >= 0)).any():
            return None
        places = np.random.default_rng(self._seed).permutation(count)[numbers]
        most = _TRAINING_NUMBERS // max(self.model.network.inputs, _FEWEST_INPUTS)
        kept = known & (places <= np.searchsorted(np.bincount(places[known]).cumsum(), most))
        return self.model.schema.tasks(examples.where(kept), numbers[kept], count, warn=False)

    @cached_property
    def _sample(self) -> Table:
        table = self._finished
        if len(table) < min(_FEWEST_ROWS, self.model.tasks["rows"].sum()):
            raise LDRError(
                f"Effects are averaged over rows, and {table.source} has only {len(table)}. Give "
                "the rows that the model was trained on. One row has only its contributions."
            )
        for warning in self.warnings:
            log.warning(warning)
        affordable = _INPUT_NUMBERS // max(self.model.network.inputs, 1)
        most = np.clip(affordable, _FEWEST_ROWS, _MOST_ROWS)
        return table.where(np.random.default_rng(self._seed).permutation(len(table)) < most)

    @cached_property
    def _common_rows(self) -> Tensor:
        """In a random order."""
        most = max(affordable_rows(self.typical) // 16, _FEWEST_ROWS)
        most = most if self.model.network.encoder.pure else min(most, _MOST_ROWS_OF_A_BACKBONE)
        return self.inputs[np.random.default_rng(self._seed).permutation(len(self.inputs))[:most]]

    @cached_property
    def _columns(self) -> list[Column]:
        return list(columns_of(self.model.schema, self._sample))

    @cached_property
    def _effects(self) -> FeatureEffects:
        return feature_effects(self.typical, self._columns, self.inputs, self._progress)

    def _with_ratios(self, frame: pd.DataFrame) -> pd.DataFrame:
        if not self.model.schema.likelihood.ratio_name:
            return frame
        names = {"ratio": "effect", "ratio_lower": "lower", "ratio_upper": "upper"}
        return frame.assign(**{k: np.exp(frame[x].astype(float)) for k, x in names.items()})
