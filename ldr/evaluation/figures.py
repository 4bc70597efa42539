"""The figures of the report and of TensorBoard. They stay readable at any number of tasks."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from ldr.errors import printable
from ldr.evaluation.diagnostics import features_in_use
from ldr.likelihoods.calibration import Curve

_OURS, _WORSE = "#1f6fb2", "#c0392b"
_BASELINES = {"base_rate": "#999999", "pooled": "#d98e04", "separate": "#2e8b57"}
_BINS, _NAMED_TASKS, _NAME_LENGTH, _MOST_BARS = 10, 12, 20, 24
_Z = 1.645


def calibration(curve: Curve) -> Figure:
    """A reliability diagram."""
    figure, axes = _figure(*curve.titles)
    axes.vlines(curve.predicted, curve.lower, curve.upper, color=_OURS, linewidth=1)
    axes.plot(curve.predicted, curve.observed, "o", color=_OURS, markersize=4)
    first = curve.predicted[0]
    axes.axline((first, first), slope=1, color="gray", linestyle="--", linewidth=1)
    return figure


def by_size(by_task: pd.DataFrame) -> Figure:
    """Means over the rows of tasks of similar size."""
    figure, axes = _figure("training rows of the task", "log loss")
    sizes, rows = by_task["training_rows"], by_task["rows"]
    bins = (sizes.rank(method="min") - 1) * _BINS // len(sizes)
    x = sizes.groupby(bins).median()
    for name, colour in {**_BASELINES, "ldr": _OURS}.items():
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
    figure, axes = _figure("first direction in which tasks differ", "second direction")
    few, marked = len(places) <= _NAMED_TASKS, places[places.index.isin(worse)]
    size = float(np.clip(4000 / len(places), 5, 36))
    axes.scatter(places[0], places[1], size, _OURS, alpha=0.6, linewidths=0)
    if len(marked):
        axes.scatter(marked[0], marked[1], max(size, 16), _WORSE, label="made worse")
        figure.legend(loc="outside upper center", frameon=False)
    for task, place in (places if few else marked.head(_NAMED_TASKS // 2)).iterrows():
        name, right = printable(str(task)).replace("\n", " "), place[0] > places[0].mean()
        axes.annotate(
            name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 3] + "...",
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
    figure, axes = _figure("independent combination of features", "variance that it adds")
    numbers, used = np.arange(1, min(len(variances), _MOST_BARS) + 1), features_in_use(variances)
    axes.bar(numbers, variances[:_MOST_BARS], color=np.where(numbers <= used, _OURS, "#bbbbbb"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0.4, len(numbers) + 0.6)
    return figure


def few_shot(curve: pd.DataFrame) -> Figure:
    """Held-out tasks' loss against their examples."""
    figure, axes = _figure("examples of a task that training never saw", "log loss")
    places = np.arange(len(curve))
    axes.errorbar(places, curve["log_loss"], _Z * curve["stderr"].fillna(0), fmt="o-", color=_OURS)
    axes.set_xticks(places, curve["examples"])
    return figure


def _figure(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure((4.8, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
