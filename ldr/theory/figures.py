"""Figures of the experiments' tables. Bands are two standard errors, and predictions are dashed."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import ArrayLike

Tables = Mapping[str, pd.DataFrame]

_LEARNERS = {"independent": "tab:red", "hierarchical": "tab:blue", "known_prior": "tab:gray"}
_SHADES = ("#440154", "#3b528b", "#21918c", "#5ec962", "#e0a800", "#c85a17", "#e377c2")


def bounds(tables: Tables) -> dict[str, Figure]:
    """The figures of `survey`, by name."""
    results, j, entropic = tables["results"], tables["j"], tables["entropic"]
    figure, (axes,) = _figure(("examples n", "nats", "log", "linear"))
    for name, error in (
        ("upper", "upper_stderr"),
        ("information", "stderr"),
        ("lower", "lower_stderr"),
    ):
        _band(axes, results["n"], results[name], results[error], name)
    d, last = tables["dimension"]["predicted"].iloc[0], results.iloc[-1]
    line = last["information"] + d * np.log(results["n"] / last["n"])
    _predicted(axes, results["n"], line, f"slope d = {d:g}")

    peak, (axes,) = _figure(("lambda", f"J(lambda) at n = {j['n'].iloc[0]}", "linear", "linear"))
    _band(axes, j["lambda"], j["J"], j["difference_stderr"], "measured, with the error of J - J(1)")
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="predicted peak")

    gain, (left, right) = _figure(
        ("example n", "entropic error", "log", "log"), ("examples n", "nats", "log", "linear")
    )
    _band(left, entropic["n"], entropic["error"], entropic["stderr"], "measured", marker="")
    _predicted(left, entropic["n"], entropic["predicted"], "d / n")
    _band(
        right,
        entropic["n"],
        entropic["summed"],
        entropic["summed_stderr"],
        "summed errors",
        marker="",
    )
    direct = entropic.dropna(subset="direct")
    right.errorbar(
        direct["n"], direct["direct"], 2 * direct["direct_stderr"], fmt="ko", label="direct"
    )
    return _labelled({"bounds": figure, "j": peak, "entropic": gain})


def task_prior(tables: Tables) -> dict[str, Figure]:
    """The figures of `task_prior`, by name."""
    results, slope = tables["results"].query("n > 0"), tables["slopes"].iloc[0]
    n = results["n"]
    figure, (loss, information, distance) = _figure(
        ("tasks n", "cumulative loss (Theorem 3)", "log", "linear"),
        ("tasks n", "information a task, less H (eq. 41)", "log", "log"),
        ("tasks n", "posterior's distance from the true prior", "log", "log"),
    )
    _band(loss, n, results["cumulative"], results["cumulative_stderr"], "summed losses")
    _band(loss, n, results["direct"], results["direct_stderr"], "direct (Theorem 1)")
    _predicted(loss, n, _line(n, results["cumulative"], slope["predicted"]), "(dim / 2) log n")
    excess = results[["information", "information_predicted"]].sub(results["entropy"], axis=0)
    _band(information, n, excess["information"], results["information_stderr"], "measured")
    _predicted(information, n[1:], excess["information_predicted"][1:], "(dim / 2) log n / n")
    _band(distance, n, results["distance"], results["distance_stderr"], "measured")
    _predicted(distance, n, results["distance_predicted"], "sigma sqrt(2 dim / n)")

    closed, (axes,) = _figure(("distance between the priors' means", "distance", "log", "log"))
    for name, rows in tables["distances"].groupby("distance"):
        _band(axes, rows["apart"], rows["measured"], rows["stderr"], f"{name}, by Monte Carlo")
        _predicted(axes, rows["apart"], rows["predicted"], "eq. 38 and 39" * (name == "kl"))
    return _labelled({"task_prior": figure, "distances": closed})


def learners(tables: Tables) -> dict[str, Figure]:
    """The figures of `gaussian_mean` or `ldr_network`, by name."""
    results, slopes = tables["results"].query("m > 0"), tables["slopes"]
    figure, (risk, slope) = _figure(
        ("examples m of each task", "cumulative risk a task (nats)", "log", "linear"),
        ("tasks n", "coefficient of (log m) / 2", "log", "log"),
    )
    scaled, (gain,) = _figure(("examples m of each task", "2m x instantaneous risk", "log", "log"))
    shown = slopes[(slopes["learner"] == "hierarchical") | (slopes["n"] == slopes["n"].iloc[0])]
    for number, curve in enumerate(shown.to_dict("records")):
        learner, n, last = curve["learner"], curve["n"], number == len(shown) - 1
        rows = results[(results["learner"] == learner) & (results["n"] == n)]
        m, label, colour = rows["m"], learner.replace("_", " "), _LEARNERS[learner]
        if learner == "hierarchical":
            label, colour = f"n = {n}", _SHADES[number % len(_SHADES)]
        _band(risk, m, rows["cumulative"], rows["cumulative_stderr"], label, colour)
        line, late = _line(m, rows["cumulative"], curve["predicted"]), m >= curve["from"] / 10
        _predicted(risk, m[late], line[late], "")
        _band(
            gain,
            m,
            2 * m * rows["instantaneous"],
            2 * m * rows["instantaneous_stderr"],
            label,
            colour,
        )
        _predicted(gain, m, 0 * m + curve["predicted"], "limit" * last)
        if "fisher" in rows:
            gain.plot(m, 2 * m * rows["fisher"], ":", color=colour, label="Fisher sum" * last)
    for learner, colour in _LEARNERS.items():
        rows = slopes[slopes["learner"] == learner]
        _band(slope, rows["n"], rows["measured"], rows["stderr"], learner.replace("_", " "), colour)
        _predicted(
            slope, rows["n"], rows["predicted"], "a + b, a + b/n, a" * (learner == "known_prior")
        )
    for axis in (slope.xaxis, slope.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    gain.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    scaled.set_figwidth(7)
    figures = {"risk": figure, "instantaneous": scaled}
    if "rows" in tables:
        figures |= _network(tables["rows"], tables["spectrum"])
    return _labelled(figures)


def _network(rows: pd.DataFrame, spectrum: pd.DataFrame) -> dict[str, Figure]:
    title = f"examples a task for a risk of {rows['risk'].iloc[0]:g}"
    needed, (axes,) = _figure(("tasks n", title, "log", "log"))
    _band(axes, rows["n"], rows["measured"], rows["stderr"], "measured")
    _predicted(axes, rows["n"], rows["predicted"], "(a + b/n) / (2 risk)")
    fisher, (axes,) = _figure(("rank, up to na + b", "Fisher eigenvalue", "log", "log"))
    for n, own in spectrum.groupby("n"):
        error = own["eigenvalue"] * np.log(10) * own["log10_stderr"]
        _band(axes, own["index"], own["eigenvalue"], error, f"n = {n}", marker="")
    return {"rows": needed, "spectrum": fisher}


def _figure(*panels: tuple[str, str, str, str]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
    each = [
        figure.add_subplot(1, len(panels), number, xlabel=x, ylabel=y, xscale=xscale, yscale=yscale)
        for number, (x, y, xscale, yscale) in enumerate(panels, 1)
    ]
    return figure, each


def _band(
    axes: Axes,
    x: ArrayLike,
    y: pd.Series,
    stderr: pd.Series,
    label: str,
    colour: str | None = None,
    marker: str = ".",
) -> None:
    (line,) = axes.plot(x, y, marker=marker, color=colour, label=label)
    # A band that reaches zero would stretch a logarithmic axis without end.
    low = np.maximum(y - 2 * stderr, y / 3) if axes.get_yscale() == "log" else y - 2 * stderr
    axes.fill_between(x, low, y + 2 * stderr, color=line.get_color(), alpha=0.2, linewidth=0)


def _predicted(axes: Axes, x: ArrayLike, y: ArrayLike, label: str) -> None:
    axes.plot(x, y, "--", color="black", linewidth=1, label=label)


def _line(counts: pd.Series, measured: pd.Series, slope: float) -> pd.Series:
    """Theory gives the slope alone, so the line is drawn through the last point."""
    return measured.iloc[-1] + slope / 2 * np.log(counts / counts.iloc[-1])


def _labelled(figures: dict[str, Figure]) -> dict[str, Figure]:
    for axes in (axes for figure in figures.values() for axes in figure.axes):
        if axes.get_legend() is None:
            axes.legend(fontsize="small", frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figures
