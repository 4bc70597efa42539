"""Scores besides the log loss, from which each likelihood takes those that suit its labels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

if TYPE_CHECKING:
    import pandas as pd

_MOST_PARTNERS, _PAIRS = 2048, 1 << 22
_FALSE_ALARMS = 0.001


class Scores(NamedTuple):
    """A score that is undefined is `None` overall, and NaN for a task."""

    overall: dict[str, Any]
    by_task: dict[str, pd.Series]


def headline(metric: str, rows: pd.DataFrame) -> dict[str, float | None]:
    """A likelihood's `metric`, from rows that have no intervals, which are slow to find."""
    labels, predictions = rows["label"], rows["prediction"]
    if metric == "auc":
        overall = of_probabilities(rows.assign(task=0)).overall
        return {name: overall[name] for name in ("auc", "accuracy")}
    if metric == "accuracy":
        return {metric: float((labels == predictions).mean())}
    if metric == "concordance":
        return {metric: _concordance(rows)}
    return {metric: math.sqrt(((labels - predictions) ** 2).mean())}


def of_numbers(rows: pd.DataFrame) -> Scores:
    """The root mean squared error, and the share of labels inside their intervals."""
    squares = (rows["label"] - rows["prediction"]) ** 2
    overall = {"rmse": math.sqrt(squares.mean()), "coverage_90": _inside(rows)}
    return Scores(_means(rows) | overall, {"rmse": squares.groupby(rows["task"]).mean() ** 0.5})


def of_probabilities(rows: pd.DataFrame) -> Scores:
    """Of binary labels."""
    labels, probabilities = rows["label"], rows["prediction"]
    auc, by_task = _auc(rows.assign(task=0)).item(), _auc(rows)
    overall = {
        "auc": None if math.isnan(auc) else auc,
        "mean_task_auc": float(by_task.mean()) if by_task.count() else None,
        "tasks_with_auc": int(by_task.count()),
        "brier": float(((labels - probabilities) ** 2).mean()),
        "accuracy": float((labels == (probabilities > 0.5)).mean()),
    }
    return Scores(_means(rows) | overall, {"auc": by_task})


def of_classes(rows: pd.DataFrame, columns: tuple[str, ...]) -> Scores:
    """Of labels that are numbered as these columns of probabilities are."""
    right = rows["label"] == rows["prediction"]
    occurred = rows["label"].to_numpy()[:, None] == np.arange(len(columns))
    brier = np.square(rows[list(columns)].to_numpy() - occurred).sum(1).mean()
    overall = {"accuracy": float(right.mean()), "brier": float(brier)}
    return Scores(overall, {"accuracy": right.groupby(rows["task"]).mean()})


def of_levels(rows: pd.DataFrame, columns: tuple[str, ...]) -> Scores:
    """`of_classes`, and by how many levels a prediction is off on average."""
    overall, by_task = of_classes(rows, columns)
    distance = float((rows["label"] - rows["prediction"]).abs().mean())
    return Scores(overall | {"mae": distance, "coverage_90": _inside(rows)}, by_task)


def of_times(rows: pd.DataFrame) -> Scores:
    """A censored time has no error, so there is an RMSE only if no time is censored."""
    event = events(rows)
    overall, by_task = of_numbers(rows) if event.all() else Scores({}, {})
    overall |= {
        "concordance": _concordance(rows),
        "coverage_90": coverage(rows, 0.9),
        "censored": float(1 - event.mean()),
    }
    return Scores(overall, by_task)


def undercovered(rows: pd.DataFrame, least: float) -> str | None:
    """A phrase, if the intervals hold less than this share of the labels by more than chance."""
    covered = _inside(rows)
    if special.bdtr(round(covered * len(rows)), len(rows), least) > _FALSE_ALARMS:
        return None
    return f"The 90% intervals hold only {covered:.0%} of {len(rows):,}"


def events(rows: pd.DataFrame) -> np.ndarray:
    """Marks the labels that are not censored."""
    return rows["event"].to_numpy() == 1 if "event" in rows else np.ones(len(rows), bool)


def coverage(rows: pd.DataFrame, level: float) -> float:
    """The share of labels inside their central intervals, from the `cdf` at each.

    A censored time counts by the model's own chance that the true one lies inside (Haider, Hoehn,
    Davis and Greiner, 2020).
    """
    cdf, low, high = rows["cdf"].to_numpy(), (1 - level) / 2, (1 + level) / 2
    chance = (high - cdf.clip(low, high)) / (1 - cdf.clip(max=high))
    return float(np.where(events(rows), (cdf >= low) & (cdf <= high), chance).mean())


def concordant(
    times: np.ndarray, event: np.ndarray, predictions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its pairs that are predicted in the right order, and all whose order is known.

    Their ratio over all rows is Harrell's C. Among many rows, each is paired with a fixed sample.
    """
    partners = np.random.default_rng(0).permutation(len(times))[:_MOST_PARTNERS]
    right, pairs = np.zeros((2, len(times)))
    for some in np.array_split(np.arange(len(times)), len(times) * len(partners) // _PAIRS + 1):
        own, other = some[:, None], partners[None]
        tied = times[own] == times[other]  # then only a censored time is known to be the later
        sooner = event[own] & ((times[own] < times[other]) | (tied & ~event[other]))
        later = event[other] & ((times[own] > times[other]) | (tied & ~event[own]))
        order = later.astype(np.int8) - sooner
        pairs[some] = np.count_nonzero(order, axis=1)
        agreement = (order * np.sign(predictions[own] - predictions[other])).sum(1)
        right[some] = (pairs[some] + agreement) / 2
    return right, pairs


def _concordance(rows: pd.DataFrame) -> float | None:
    right, pairs = concordant(rows["label"].to_numpy(), events(rows), rows["prediction"].to_numpy())
    return float(right.sum() / pairs.sum()) if pairs.any() else None


def _means(rows: pd.DataFrame) -> dict[str, Any]:
    return {f"mean_{name}": float(rows[name].mean()) for name in ("label", "prediction")}


def _inside(rows: pd.DataFrame) -> float:
    return float(rows["label"].between(rows["lower"], rows["upper"]).mean())


def _auc(rows: pd.DataFrame) -> pd.Series:
    """Mann and Whitney's statistic for all tasks at once. NaN where a task has one class."""
    groups = rows.groupby("task")
    positive = groups["label"].sum()
    pairs = positive * (groups.size() - positive)
    ranks = (groups["prediction"].rank() * rows["label"]).groupby(rows["task"]).sum()
    return (ranks - positive * (positive + 1) / 2) / pairs.where(pairs > 0)
