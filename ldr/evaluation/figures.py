"""The figures of the report and of TensorBoard. They stay readable at any number of tasks."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from ldr.evaluation.diagnostics import features_in_use
from ldr.likelihoods.calibration import Curve
from ldr.pages import BLUE, GREY, RED, blank, label

_BASELINES = {
    "base_rate": GREY,
    "pooled": "#d98e04",
    "separate": "#2e8b57",
    "mixed": "#8e5bb5",
    "trees": "#8c564b",
    "last_value": "#e377c2",
}
_BINS, _NAMED_TASKS, _MOST_BARS = 10, 12, 24
_Z = 1.645


def calibration(curve: Curve) -> Figure:
    """A reliability diagram."""
    figure, axes = blank(*curve.titles)
    axes.vlines(curve.predicted, curve.lower, curve.upper, color=BLUE, linewidth=1)
    axes.plot(curve.predicted, curve.observed, "o", color=BLUE, markersize=4)
    first = curve.predicted[0]
    axes.axline((first, first), slope=1, color="gray", linestyle="--", linewidth=1)
    return figure


def by_size(by_task: pd.DataFrame) -> Figure:
    """Means over the rows of tasks of similar size."""
    figure, axes = blank("training rows of the task", "log loss")
    sizes, rows = by_task["training_rows"], by_task["rows"]
    bins = (sizes.rank(method="min") - 1) * _BINS // len(sizes)
    x = sizes.groupby(bins).median()
    for name, colour in {**_BASELINES, "ldr": BLUE}.items():
        if (column := "log_loss" if name == "ldr" else f"{name}_log_loss") in by_task:
            mean = (by_task[column] * rows).groupby(bins).sum() / rows.groupby(bins).sum()
            axes.plot(x, mean, "o-", color=colour, markersize=4, label=name.replace("_", " "))
    if x.max() > 20 * max(x.min(), 1):
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif len(x) == 1:
        axes.set_xticks(x)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.legend(loc="outside upper center", ncols=4, frameon=False, columnspacing=1)
    return figure


def task_map(places: pd.DataFrame, worse: pd.Index) -> Figure:
    """Tasks on their first two principal components, with those made `worse` marked."""
    figure, axes = blank("first direction in which tasks differ", "second direction")
    few, marked = len(places) <= _NAMED_TASKS, places[places.index.isin(worse)]
    size = float(np.clip(4000 / len(places), 5, 36))
    axes.scatter(places[0], places[1], size, BLUE, alpha=0.6, linewidths=0)
    if len(marked):
        axes.scatter(marked[0], marked[1], max(size, 16), RED, label="predicted better alone")
        figure.legend(loc="outside upper center", frameon=False)
    for task, place in (places if few else marked.head(_NAMED_TASKS // 2)).iterrows():
        right = place[0] > places[0].mean()
        axes.annotate(
            label(task),
            (place[0], place[1]),
            xytext=(-4 if right else 4, 4),
            textcoords="offset points",
            horizontalalignment="right" if right else "left",
            fontsize=8,
            parse_math=False,
        )
    axes.margins(0.08)
    axes.set_aspect("equal", "datalim")
    return figure


def features(variances: NDArray[np.float64]) -> Figure:
    """The variance that each combination of features adds."""
    figure, axes = blank("pattern, strongest first", "variance that it adds")
    numbers, used = np.arange(1, min(len(variances), _MOST_BARS) + 1), features_in_use(variances)
    axes.bar(numbers, variances[:_MOST_BARS], color=np.where(numbers <= used, BLUE, "#bbbbbb"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0.4, len(numbers) + 0.6)
    return figure


def few_shot(curve: pd.DataFrame) -> Figure:
    """Held-out tasks' loss against their examples."""
    figure, axes = blank("examples of a task that training never saw", "log loss")
    places = np.arange(len(curve))
    axes.errorbar(places, curve["log_loss"], _Z * curve["stderr"].fillna(0), fmt="o-", color=BLUE)
    axes.set_xticks(places, curve["examples"])
    return figure
