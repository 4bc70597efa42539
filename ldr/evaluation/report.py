"""The report on how well a model predicts."""

from typing import NamedTuple

import pandas as pd

from ldr import pages
from ldr.data.table import Table
from ldr.evaluation import diagnostics, figures
from ldr.evaluation.comparison import Comparison
from ldr.evaluation.scores import Scores
from ldr.fitted.state import ModelState

START = "<!DOCTYPE html>\n<!-- ldr evaluate -->"

_FEWEST_LISTED, _MOST_LISTED = 10, 25


class Folds(NamedTuple):
    """What the report says of cross-validation."""

    description: str
    by_tasks: bool
    warning: str | None


def render(
    model: ModelState,
    table: Table,
    scores: Scores,
    comparison: Comparison,
    run: str,
    folds: Folds | None = None,
) -> str:
    """The report's HTML. It is of the `run`; or of some `folds`, of which the model is the last."""
    layout, likelihood = model.schema.layout, model.schema.likelihood
    inputs = diagnostics.probe(model, layout.examples(table).table)
    by_task = comparison.by_task
    if "gain" in by_task:
        ranked = by_task.dropna(subset="gain").sort_values(
            ["worse", "gain"], ascending=[False, True]
        )
    else:
        ranked = by_task.sort_values("log_loss", ascending=False).assign(worse=False)
    worse = pd.Index(ranked["task"][ranked["worse"]])
    places = diagnostics.task_map(model, inputs, worse[:_MOST_LISTED])
    variances = diagnostics.feature_variances(model, inputs)
    return pages.render(
        "ldr.evaluation",
        START,
        run=run,
        folds=folds,
        source=table.source,
        outcome=layout.outcome,
        predicted=layout.predicted(likelihood),
        tasks_are=layout.tasks_are,
        overall=scores.overall,
        comparison=comparison,
        unit="label" if layout.shares_rows else "row",
        listed=ranked.head(min(max(len(worse), _FEWEST_LISTED), _MOST_LISTED)).to_dict("records"),
        ranked=len(ranked),
        worse=len(worse),
        behind=int((by_task["gain"] < 0).sum()) if "gain" in by_task else None,
        calibration=figures.calibration(likelihood.calibration(scores.rows)),
        by_size=figures.by_size(by_task) if by_task["training_rows"].any() else None,
        task_map=figures.task_map(places, worse),
        laid_out=(len(places), len(model.tasks)),
        patterns=figures.features(variances) if len(variances) else None,
        in_use=(diagnostics.features_in_use(variances), len(variances)),
    )
