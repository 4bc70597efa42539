"""The forecast, drawn."""

import numpy as np
from matplotlib.figure import Figure

from ldr.planning.forecast import MULTIPLES, Forecast


def draw(forecast: Forecast) -> Figure:
    """The gains from more data, beside a new task's learning curve."""
    figure = Figure((10, 3.8), layout="constrained")
    more, newcomer = figure.subplots(1, 2)
    multiples = np.geomspace(1, MULTIPLES[-1], 33)
    curves = {
        f"more tasks (today {forecast.tasks:,})": [forecast.change(x, 1) for x in multiples],
        f"more rows a task (today {forecast.rows:,.0f})": [
            forecast.change(1, x) for x in multiples
        ],
    }
    for name, changes in curves.items():
        value, lower, upper = np.array(changes).T
        more.plot(multiples, value, label=name)
        more.fill_between(multiples, lower, upper, alpha=0.2, linewidth=0)
    more.set_xscale("log")
    more.set_xticks(MULTIPLES, [f"{multiple}x" for multiple in MULTIPLES])
    more.set(xlabel="amount of data, relative to today's", ylabel="change in log loss, nats a row")
    more.set_title("Today's tasks, with 90% intervals")

    places, needed = np.log1p(forecast.labels), forecast.labels_needed().value
    newcomer.plot(places, (forecast.new_task - forecast.today[:, None]).mean(0), "o-", color="C2")
    newcomer.axhline(0, color="gray", linewidth=1, label="a trained task")
    newcomer.axvline(
        np.log1p(needed), color="black", linestyle="--", label="90% of the gap removed"
    )
    step = len(places) // 12 + 1
    newcomer.set_xticks(places[::step], [f"{count:,}" for count in forecast.labels[::step]])
    newcomer.set(
        xlabel="labelled rows", ylabel="log loss above a trained task's", title="A new task"
    )
    for axes in (more, newcomer):
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    more.legend(frameon=False, loc="lower left")
    # Below the axes, since its lines and the curve can cross any place within them.
    figure.legend(
        *newcomer.get_legend_handles_labels(), frameon=False, ncols=2, loc="outside lower right"
    )
    return figure
