"""The figures of an explanation. They stay readable at any number of tasks and levels."""

import numpy as np
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ldr.fitted.explanation.columns import MISSING, shown
from ldr.fitted.explanation.estimates import Z
from ldr.pages import BLUE, GREY, blank, label
from ldr.wording import short

_NAMED_TASKS, DRAWN_TASKS, _DRAWN_LEVELS = 60, 120, 10
_ROUND_RATIOS = (1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 30, 100, 1000)
_STEPS = (1, 2, 5, 10)
_PALE = "#dbe8f4"


def curve(points: pd.DataFrame, title: str, ratios: bool, reach: float) -> Figure:
    """One feature's rows of `Explanation.curves`, on an axis that `reach`es so far each way."""
    ordered = any(not isinstance(value, str) for value in points["value"])
    figure, axes = blank("" if ordered else title, title if ordered else "", (3.7, 2.7))
    points = points[points["value"] != MISSING] if ordered else points.head(_DRAWN_LEVELS)
    effect, spread = points["effect"], Z * points["between_task_sd"]
    if ordered:
        x = pd.Series(list(points["value"]))
        axes.fill_between(x, effect - spread, effect + spread, color=_PALE, linewidth=0)
        axes.vlines(x, points["lower"], points["upper"], color=BLUE, linewidth=1)
        axes.plot(x, effect, "o-", color=BLUE, markersize=3)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set_ylim(-reach, reach)
        _mark_values(axes.xaxis, x)
    else:
        places = -np.arange(len(points))
        axes.hlines(places, effect - spread, effect + spread, color=_PALE, linewidth=8)
        axes.hlines(places, points["lower"], points["upper"], color=BLUE, linewidth=1)
        axes.plot(effect, places, "o", color=BLUE, markersize=4)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_yticks(places, [label(x, 14) for x in points["value"]], parse_math=False)
        axes.set(xlim=(-reach, reach), ylim=(places[-1] - 0.6, 0.6))
    _mark_effects(axes.yaxis if ordered else axes.xaxis, ratios)
    return figure


def caterpillar(tasks: pd.DataFrame, title: str, ratios: bool) -> Figure:
    """Rows of `Explanation.tasks`, by rank. Of many, some are drawn at even steps of rank."""
    named = len(tasks) <= _NAMED_TASKS
    tasks = tasks.iloc[np.unique(np.linspace(0, len(tasks) - 1, DRAWN_TASKS).round().astype(int))]
    height = 1 + 0.15 * max(len(tasks), 5) if named else 4.4
    figure, axes = blank(title, "" if named else "rank", (4.8, height))
    colours = np.where((tasks["lower"] > 0) | (tasks["upper"] < 0), BLUE, GREY)
    axes.hlines(tasks["rank"], tasks["lower"], tasks["upper"], list(colours), linewidth=1)
    axes.scatter(tasks["effect"], tasks["rank"], 14 if named else 3, colours, zorder=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    if named:
        axes.set_yticks(tasks["rank"], [*map(label, tasks["task"])], parse_math=False, fontsize=9)
        axes.set_ylim(len(tasks) + 0.7, 0.3)
    else:
        ticks = MaxNLocator(6, steps=_STEPS, integer=True).tick_values(
            1, last := tasks["rank"].max()
        )
        shown_ranks = [1, *(int(rank) for rank in ticks if 1 < rank <= last)]
        axes.set_yticks(shown_ranks, [f"{rank:,}" for rank in shown_ranks])
    _mark_effects(axes.xaxis, ratios)
    return figure


def _mark_values(axis: Axis, values: pd.Series) -> None:
    if values.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
        axis.set_major_formatter(ConciseDateFormatter(locator))
    elif len(values) <= 3:
        axis.set_ticks(values, [*map(shown, values)])
    else:
        axis.set_major_locator(MaxNLocator(5, steps=_STEPS, integer=bool((values % 1 == 0).all())))
        axis.set_major_formatter(FuncFormatter(lambda x, _: shown(round(float(x), 12))))


def _mark_effects(axis: Axis, ratios: bool) -> None:
    """Logarithms are marked by the round ratios that they stand for."""
    low, high = axis.get_view_interval()
    if not ratios or high - low < 0.5:
        axis.set_major_locator(MaxNLocator(5, steps=_STEPS))
        value = np.exp if ratios else lambda x: round(x, 12)
        axis.set_major_formatter(FuncFormatter(lambda x, _: short(float(value(x)))))
        return
    logs = [0.0]
    for log in np.log(_ROUND_RATIOS):
        logs += [log] * bool(log - logs[-1] > (high - low) / 7)
    ticks = [x for x in sorted({*logs, *np.negative(logs)}) if low <= x <= high]
    axis.set_ticks(ticks, [short(float(np.exp(x)), 3 if x > 0 else 2) for x in ticks])
