"""An explanation as a page, and its main findings in words."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ldr import pages
from ldr.errors import counted
from ldr.fitted.explanation import figures
from ldr.fitted.explanation.estimates import Z
from ldr.wording import like, number

if TYPE_CHECKING:
    from ldr.fitted.explanation.explanation import Explanation

START = "<!DOCTYPE html>\n<!-- ldr explain -->"
ASSOCIATIONS = (
    "These are associations in this table, and not causes: changing a feature need not change the "
    "outcome, and tasks may differ by things that the table does not record."
)

_LISTED_FEATURES, _CURVES, _TASKS_AT_AN_END, _LISTED_PARTS = 20, 9, 8, 10
_CLASSES, _CURVES_OF_A_CLASS = 4, 3
_SLIGHT = 0.05  # a logarithm whose ratio needs a third decimal


@dataclass(frozen=True)
class Effects:
    """Writes effects in the label's terms: as ratios where it has them, and else with a sign."""

    title: str
    ratios: bool

    @classmethod
    def of(cls, found: Explanation) -> Effects:
        """For this model's likelihood."""
        ratio = found.model.schema.likelihood.ratio_name
        return cls(
            ratio or ("difference in s.d." if found.typical.standardised else "difference"),
            bool(ratio),
        )

    def one(self, effect: float, beside: float) -> str:
        """With the decimals that suit an interval of about that size."""
        if not self.ratios:
            return like(effect, beside, signed=True)
        ratio = float(np.exp(min(effect, 700)))
        if not 0.1 <= ratio < 10:
            return number(ratio, 2)
        return f"{ratio:.{3 if beside < _SLIGHT else 2}f}"

    def span(self, lower: float, upper: float) -> str:
        """An interval."""
        size = max(abs(lower), abs(upper))
        return f"{self.one(lower, size)} to {self.one(upper, size)}"

    def centre(self, row: Any) -> str:
        """The `effect` of a table's row."""
        return self.one(row["effect"], max(abs(row["lower"]), abs(row["upper"])))

    def over_tasks(self, row: Any) -> str:
        """The range of a feature's effect in nine tasks of ten."""
        reach = Z * row["between_task_sd"]
        return self.span(row["effect"] - reach, row["effect"] + reach)


def on_tasks(tasks: pd.DataFrame) -> str:
    """How many of these rows of `Explanation.tasks` stand out."""
    above, below = int((tasks["lower"] > 0).sum()), int((tasks["upper"] < 0).sum())
    if not above + below:
        return f"Of {counted(len(tasks), 'task')}, none is clearly above or below the average."
    higher, lower = (f"{n:,} are" if n > 1 else f"{n or 'none'} is" for n in (above, below))
    return (
        f"Of {counted(len(tasks), 'task')}, {higher} clearly above the average and {lower} clearly "
        "below it."
    )


def by_class(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """The rows of one class, if the table has classes."""
    return frame[frame["class"] == name] if "class" in frame else frame


def render(found: Explanation, row: int | None, task: Any) -> str:
    """The report's HTML."""
    model, effects, classes = found.model, Effects.of(found), found.typical.classes
    layout, likelihood = model.schema.layout, model.schema.likelihood
    one, name, _ = found.one_row(row, task)
    parts = found.contributions(row, task)
    query = model.schema.query(one, model.ledger.ids)
    prediction = layout.predict_tasks(model.predictor, query, pd.Index([name]))[0, 0]
    curves = _CURVES if len(classes) == 1 else _CURVES_OF_A_CLASS
    return pages.render(
        "ldr.fitted.explanation",
        START,
        found=found,
        source=PurePath(found.table.source).name,
        effects=effects,
        associations=ASSOCIATIONS,
        outcome=layout.outcome,
        tasks_are=layout.tasks_are,
        likelihood=likelihood,
        sections=[_section(found, effects, parts, x, curves) for x in classes[:_CLASSES]],
        classes=len(classes),
        drawn_tasks=figures.DRAWN_TASKS,
        row=int(one.frame.index[0]),
        prediction=prediction if isinstance(prediction, str) else number(prediction, 4),
    )


def _section(
    found: Explanation, effects: Effects, parts: pd.DataFrame, name: str, curves: int
) -> dict[str, Any]:
    features, tasks = by_class(found.features, name), by_class(found.tasks, name)
    features = features.sort_values("importance", ascending=False, kind="stable")
    ends = [tasks]
    if len(tasks) > 3 * _TASKS_AT_AN_END:
        ends = [tasks.head(_TASKS_AT_AN_END), tasks.tail(_TASKS_AT_AN_END)]
    parts = by_class(parts, name)
    own = parts[parts["kind"] == "feature"]
    rest = own.iloc[_LISTED_PARTS:]
    return {
        "name": name,
        "features": features.head(_LISTED_FEATURES).to_dict("records"),
        "feature_count": len(features),
        "curves": _curves(by_class(found.curves, name), features, effects, curves),
        "on_tasks": on_tasks(tasks),
        "task_count": len(tasks),
        "caterpillar": figures.caterpillar(
            tasks, f"{effects.title}, against the average task", effects.ratios
        ),
        "ends": [end.to_dict("records") for end in ends],
        "parts": parts.drop(rest.index).to_dict("records"),
        "rest": (len(rest), float(rest["effect"].sum())),
        "total": float(parts["effect"].sum()),
    }


def _curves(
    curves: pd.DataFrame, features: pd.DataFrame, effects: Effects, most: int
) -> list[tuple[str, Figure]]:
    """All on one scale, so that a weak feature's curve looks flat."""
    names = features["feature"][features["feature"].isin(curves["feature"])].head(most)
    curves = curves[curves["feature"].isin(names)]
    by_tasks = curves["effect"].abs() + Z * curves["between_task_sd"]
    reach = 1.05 * max(by_tasks.max(), curves["upper"].max(), -curves["lower"].min()) or 1.0
    return [
        (
            name,
            figures.curve(curves[curves["feature"] == name], effects.title, effects.ratios, reach),
        )
        for name in names
    ]
