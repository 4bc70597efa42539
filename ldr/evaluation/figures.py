"""The figures of the report and of TensorBoard. They stay readable at any number of tasks."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray
from scipy import stats

from ldr.errors import printable
from ldr.evaluation.anatomy import features_in_use

_OURS, _WORSE = "#1f6fb2", "#c0392b"
_RIVALS = {"base_rate": "#999999", "pooled": "#d98e04", "separate": "#2e8b57"}
_BINS, _NAMED_TASKS, _NAME_LENGTH, _MOST_BARS = 10, 12, 20, 24
_Z = 1.645


def calibration(rows: pd.DataFrame, likelihood: str) -> Figure:
    """`rows` are those of `Scores`."""
    figure, axes = _figure("predicted probability", "observed rate")
    if "chance" in rows:
        chances, hits = rows["chance"], rows["prediction"] == rows["label"]
    else:
        chances, hits = rows["prediction"], rows["label"]
    if likelihood == "bernoulli":
        bins = (chances.rank(method="min") - 1) * min(_BINS, len(rows) // 20 + 1) // len(rows)
        promised, seen = (
            chances.groupby(bins).mean().to_numpy(),
            hits.groupby(bins).mean().to_numpy(),
        )
        counts = bins.groupby(bins).size().to_numpy()
    else:
        promised, counts = np.linspace(0.1, 0.9, 9), np.array(len(rows))
        scores = ((hits - chances) / rows["std"]).abs().to_numpy()
        seen = np.array([np.mean(scores < edge) for edge in stats.norm.ppf(0.5 + promised / 2)])
        axes.set(xlabel="level of the predictive interval", ylabel="share of labels inside it")
    jeffreys = stats.beta(seen * counts + 0.5, (1 - seen) * counts + 0.5)
    axes.vlines(promised, jeffreys.ppf(0.05), jeffreys.ppf(0.95), color=_OURS, linewidth=1)
    axes.plot(promised, seen, "o", color=_OURS, markersize=4)
    axes.axline((promised[0], promised[0]), slope=1, color="gray", linestyle="--", linewidth=1)
    return figure


def by_size(by_task: pd.DataFrame) -> Figure:
    """Means over the rows of tasks of similar size."""
    figure, axes = _figure("training rows of the task", "log loss")
    sizes, rows = by_task["training_rows"], by_task["rows"]
    bins = (sizes.rank(method="min") - 1) * _BINS // len(sizes)
    x = sizes.groupby(bins).median()
    for name, colour in {**_RIVALS, "ldr": _OURS}.items():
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


def layout(places: pd.DataFrame, worse: pd.Index) -> Figure:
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
    figure, axes = _figure("independent combination of features", "variance that it adds")
    numbers, used = np.arange(1, min(len(variances), _MOST_BARS) + 1), features_in_use(variances)
    axes.bar(numbers, variances[:_MOST_BARS], color=np.where(numbers <= used, _OURS, "#bbbbbb"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0.4, len(numbers) + 0.6)
    return figure


def few_shot(curve: pd.DataFrame) -> Figure:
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
