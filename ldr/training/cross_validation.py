"""Cross-validation: a model for each fold, which is made from that fold's training rows alone."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ldr import logs
from ldr.data.dataset import TaskDataset
from ldr.data.examples import Examples, distinct
from ldr.data.folds import Fold, folds_of, times_of
from ldr.data.io.reader import Source
from ldr.data.table import Table
from ldr.errors import LDRError, counted
from ldr.evaluation import comparison, report
from ldr.evaluation.baselines import Baseline, Baselines
from ldr.evaluation.comparison import Comparison
from ldr.evaluation.scores import Scores, scored_rows, summarised
from ldr.fitted.convergence import Convergence
from ldr.fitted.model import FittedModel
from ldr.progress import Progress
from ldr.settings import FoldSettings, TrainerSettings, check
from ldr.training import plain
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule

_NOT_FOR_FOLDS = {
    "holdout_rows": "The folds hold out the rows, so leave data.holdout_rows out.",
    "holdout_tasks": "Leave data.holdout_tasks out. To score tasks that are new, use by=tasks.",
    "init": "An earlier run may have seen the rows that are held out, so leave init out.",
    "monitor": "The folds have no validation loop, so leave monitor out.",
}
_DESCRIPTIONS = {
    "rows": "Each task's rows were split into {folds}, and each fold was predicted by a model "
    "that was trained on the others.",
    "tasks": "The tasks were split into {folds}, and each fold was predicted by a model that had "
    "seen no row of its tasks.",
    "time": "The rows were ordered by {time!r} and cut into {periods} periods. Each period after "
    "the first was predicted by a model that was trained on the earlier ones.",
}


@dataclass(frozen=True, repr=False)
class Validation:
    """The result of `validate`."""

    metrics: dict[str, Any]
    """The contents of metrics.json: scores such as `log_loss` over all held-out rows, the loss in
    each of the `folds`, the scores of the other `methods`, and the `verdict` in a sentence.
    """
    predictions: pd.DataFrame
    """One row for each held-out label: its `row` in the table (from 1), its `task`, `fold` and
    `label`, the columns of `FittedModel.predict`, and its `log_loss`.
    """
    comparison: Comparison
    convergence: Convergence | None
    """The check of convergence of the worst fold, or `None` if no fold could be checked."""
    _scores: Scores
    _model: FittedModel
    _table: Table
    _description: str

    def __repr__(self) -> str:
        return f"Validation(log_loss={self.metrics['log_loss']:.4g}, rows={self.metrics['rows']})"

    @property
    def tasks(self) -> pd.DataFrame:
        """The scores of each task, beside those of the baselines."""
        return self.comparison.by_task

    def report(self) -> str:
        """The report as one page of HTML. Its figures of what was learned show the last fold."""
        warning = self.convergence.warning if self.convergence else None
        folds = report.Folds(self._description, self.metrics["by"] == "tasks", warning)
        return report.render(self._model, self._table, self._scores, self.comparison, "", folds)


def validate(
    table: Source,
    module: LDRModule | None = None,
    *,
    folds: int = FoldSettings.folds,
    by: str = FoldSettings.by,
    baselines: bool = FoldSettings.baselines,
    max_steps: int | None = TrainerSettings.max_steps,
    accelerator: str = TrainerSettings.accelerator,
    **settings: Any,
) -> Validation:
    """Cross-validate the model on a table, and compare it with tuned baselines.

    Args:
        table: A data frame or a path, as for `TaskDataModule`. Rows whose split is `test` are
            left out.
        module: An `LDRModule` that has not been fitted. Each fold trains a copy of it. By default
            it has the default settings.
        folds: The number of models to train.
        by: What a fold holds out: some `rows` of every task, whole `tasks`, or the next period in
            `time`. The last needs the name of a column of times, as `time=`.
        baselines: Whether to tune and score the baselines too.
        max_steps: The training steps of each fold. By default they are chosen from the data.
        accelerator: `cpu`, `cuda`, or `auto` for CUDA when it is present.
        settings: Arguments of `TaskDataModule`, such as `task`, `label` and `seed`.
    """
    folding = FoldSettings(folds=folds, by=by, baselines=baselines)
    training = TrainerSettings(max_steps=max_steps, accelerator=accelerator)
    if module is None:
        module = LDRModule(**{key: settings[key] for key in settings.keys() & {"seed"}})
    return CrossValidation(table, settings, module, folding, training).run()


class _Result(NamedTuple):
    """Of one fold."""

    rows: pd.DataFrame
    baselines: dict[str, Baseline]
    convergence: Convergence | None


class CrossValidation:
    """The folds of a table, which is read and checked at once. The `data` are its settings."""

    def __init__(
        self,
        table: Source,
        data: dict[str, Any],
        module: LDRModule,
        folding: FoldSettings,
        training: TrainerSettings,
    ) -> None:
        _check(folding, data, module)
        check(training)
        self._module, self._folding, self._training = module, folding, training
        self._data = dict(data)
        self._time, self._warnings = self._data.pop("time", None), _FirstWarnings()
        with self._warnings.only():
            whole = TaskDataModule(table, **self._data)
        self.dataset: TaskDataset = whole.dataset
        """The whole table's, which only says what its columns are. No fold uses its encoding."""
        self._table, layout = whole.table, whole.dataset.schema.layout
        if folding.by == "tasks":
            _check_new_tasks(whole.dataset)
        examples = layout.examples(whole.table)
        self._untouched = int((examples.splits == "test").sum())
        self._examples = examples = examples.where(examples.splits != "test")
        count, by, when = self._folding.folds, self._folding.by, times_of(examples, self._time)
        self._folds = list(folds_of(examples, layout, count, by, when, whole.seed))
        self._seed, self._tuned = whole.seed, list[Baselines]()

    @property
    def description(self) -> str:
        """How the rows are held out, in a few sentences."""
        count = self._folding.folds
        words = _DESCRIPTIONS[self._folding.by]
        words = words.format(folds=counted(count, "fold"), periods=count + 1, time=self._time)
        if self._untouched:
            words += f" The file's {counted(self._untouched, 'test row')} took no part."
        return words

    def run(self, progress: Progress | None = None) -> Validation:
        """Train and score each fold."""
        results = []
        for number, fold in enumerate(self._folds):

            def in_all(done: int, total: int, number: int = number) -> None:
                if progress:
                    progress(number * total + done, len(self._folds) * total)

            where = f"In fold {number + 1} of {len(self._folds)}: "
            try:
                with self._warnings.only(where):
                    model, convergence = self._fitted(fold, in_all)
                    rows, baselines = self._scored(model, fold)
            except LDRError as error:
                raise LDRError(f"{where}{error}") from error
            results.append(_Result(rows.assign(fold=number + 1), baselines, convergence))
        return self._joined(model, results)

    def _fitted(self, fold: Fold, progress: Progress) -> tuple[FittedModel, Convergence | None]:
        """The folds agree on what a label can be, so that their losses can be added up."""
        schema, train = self.dataset.schema, self._examples.where(fold.train)
        settings: dict[str, Any] = self._data | {"decimal": None, "skip_rows": None, "split": ""}
        if split := schema.layout.split_column(self._table):
            ignored = self._table.matching(settings.get("ignore", ()), "Check data.ignore.")
            settings["ignore"] = [*ignored, split]
        if not schema.layout.exclusive:
            settings["likelihood"] = schema.likelihood.name
            settings |= {
                key: getattr(schema.likelihood, key, None) for key in ("levels", "positive")
            }
        if schema.layout.shares_rows and self._folding.by == "tasks":  # whose labels are columns
            settings["holdout_tasks"] = list(distinct(self._examples.tasks[fold.test]))
        module = copy.deepcopy(self._module)
        model = plain.fit(module, TaskDataModule(train.table, **settings), self._training, progress)
        return replace(model, schema=replace(model.schema, time=self._time)), module.convergence

    def _scored(self, model: FittedModel, fold: Fold) -> tuple[pd.DataFrame, dict[str, Baseline]]:
        """The baselines are tuned in the first fold, which is the earliest in time."""
        train, test = (self._examples.where(marks) for marks in fold)
        classes, likelihood = model.schema.layout.exclusive, model.schema.likelihood
        rows = scored_rows(model, test)
        if classes:
            test = test.where(model.example_numbers(test) >= 0)
        rows = rows.assign(row=test.table.frame.index[test.rows], as_given=_labels(test))
        if not self._folding.baselines:
            return rows, {}
        train_rows, test_rows = comparison.encoded(model, train, test)
        if not self._tuned:
            self._tuned.append(Baselines.tune(train_rows, likelihood, classes, self._seed, None))
        return rows, self._tuned[0].results(train_rows, test_rows, likelihood)

    def _joined(self, model: FittedModel, results: list[_Result]) -> Validation:
        rows = pd.concat([result.rows for result in results], ignore_index=True)
        # Intervals take the examples of one `row` together, and a new task's all share its luck.
        together = rows.assign(row=rows["task"]) if self._folding.by == "tasks" else rows
        scores = summarised(model.schema, together, "held_out", in_sample=False)
        if self._folding.baselines:
            baselines = _baselines([result.baselines for result in results])
            compared = comparison.beside(model, scores, baselines, rows["known_task"])
        else:
            compared = comparison.alone(model, scores, comparison.NO_BASELINES)
        checks = (result.convergence for result in results if result.convergence)
        convergence = max(checks, key=lambda check: check.r_hat / check.limit, default=None)
        by_fold = rows.groupby("fold").agg(rows=("row", "size"), log_loss=("log_loss", "mean"))
        metrics = scores.overall | {
            "by": self._folding.by,
            "folds": by_fold.reset_index().to_dict("records"),
            "convergence": convergence and convergence.to_json(),
            **compared.to_json(),
        }
        given = scores, model, self._table, self.description
        return Validation(metrics, _predictions(model, rows), compared, convergence, *given)


def _check(folding: FoldSettings, data: dict[str, Any], module: LDRModule) -> None:
    check(folding)
    if module.has_weights:
        raise LDRError("This module may have seen the rows that are held out. Pass a new one.")
    for key, reason in _NOT_FOR_FOLDS.items():
        if data.get(key) is not None:
            raise LDRError(reason)
    if folding.by == "time" and not data.get("time"):
        raise LDRError("by=time needs the column of times. Name it with data.time.")
    if folding.by != "time" and folding.folds < 2:
        raise LDRError(f"by={folding.by} needs at least folds=2.")
    if folding.by != "time" and data.get("time") and not folding.baselines:
        raise LDRError("data.time is for by=time or for a baseline, and there is neither.")


def _check_new_tasks(dataset: TaskDataset) -> None:
    layout, likelihood = dataset.schema.layout, dataset.schema.likelihood
    remedy = "Training with data.holdout_tasks measures how quickly new ones are learned."
    if layout.exclusive:
        raise LDRError(
            f"A class with no rows cannot be chosen, so by=tasks cannot score classes. {remedy}"
        )
    if layout.shares_rows and likelihood.has_task_units:
        raise LDRError(
            f"A label column with no rows has no units, so by=tasks cannot score it. {remedy}"
        )


def _labels(examples: Examples) -> np.ndarray:
    return examples.labels.frame.iloc[:, 0].to_numpy()


def _baselines(by_fold: list[dict[str, Baseline]]) -> dict[str, Baseline]:
    """Those that every fold has, with the folds' rows end to end."""
    return {
        name: Baseline(
            last.description,
            np.concatenate([found[name].losses for found in by_fold]),
            np.concatenate([found[name].predictions for found in by_fold]),
        )
        for name, last in by_fold[-1].items()
        if all(name in found for found in by_fold)
    }


def _predictions(model: FittedModel, rows: pd.DataFrame) -> pd.DataFrame:
    """In the table's order. For classes, the prediction is the likeliest one's probability."""
    likelihood, rows = model.schema.likelihood, rows.sort_values("row", kind="stable")
    columns: dict[str, Any] = {name: rows[name].array for name in ("row", "task", "fold")}
    if model.schema.layout.exclusive:
        columns |= {"correct": rows["label"].to_numpy(bool), "prediction": rows["prediction"].array}
    else:
        columns["label"] = rows["as_given"].array
        columns |= {x: likelihood.named(x, rows[x].to_numpy()) for x in likelihood.columns}
    return pd.DataFrame(columns | {name: rows[name].array for name in ("known_task", "log_loss")})


class _FirstWarnings:
    """Keeps each fold from repeating what the whole table, or an earlier fold, was warned of."""

    def __init__(self) -> None:
        self._prefix = ""
        self._earlier, self._current = set[tuple[str, int]](), set[tuple[str, int]]()

    def _passes(self, record: logging.LogRecord) -> bool:
        record.msg = f"{self._prefix}{record.msg}"
        self._current.add(place := (record.pathname, record.lineno))
        return place not in self._earlier

    @contextmanager
    def only(self, prefix: str = "") -> Iterator[None]:
        """For one stage of the work, whose warnings get the prefix."""
        self._prefix = prefix
        try:
            with logs.filtered(self._passes):
                yield
        finally:
            self._earlier |= self._current
