"""Calibration curves, from which each likelihood takes the one that suits its labels."""

from __future__ import annotations

from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ldr.likelihoods import metrics

if TYPE_CHECKING:
    import pandas as pd

_MOST_BINS, _FEWEST_ROWS = 10, 20
_INTERVALS = "level of the predictive interval", "share of labels inside it"


class Curve(NamedTuple):
    """Points that lie on the diagonal if a model is calibrated, with 90% intervals."""

    titles: tuple[str, str]
    predicted: np.ndarray
    observed: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def of_means(rows: pd.DataFrame) -> Curve:
    """The mean label among rows with similar predictions."""
    bins = _binned(rows)
    predicted, observed = (bins[name].mean().to_numpy() for name in ("prediction", "label"))
    margin = NormalDist().inv_cdf(0.95) * bins["label"].sem().to_numpy()
    titles = "predicted mean", "observed mean"
    return Curve(titles, predicted, observed, observed - margin, observed + margin)


def of_probabilities(rows: pd.DataFrame) -> Curve:
    """The rate of positives among rows with similar predictions."""
    _, predicted, observed, *_ = of_means(rows)
    ends = _jeffreys_interval(observed, _binned(rows).size().to_numpy())
    return Curve(("predicted probability", "observed rate"), predicted, observed, *ends)


def of_normal_intervals(rows: pd.DataFrame) -> Curve:
    """The share of labels inside the central intervals of a normal predictive distribution."""
    levels = np.linspace(0.1, 0.9, 9)
    errors = ((rows["label"] - rows["prediction"]) / rows["std"]).abs()
    inside = np.array([(errors < NormalDist().inv_cdf(0.5 + x / 2)).mean() for x in levels])
    return Curve(_INTERVALS, levels, inside, *_jeffreys_interval(inside, len(rows)))


def of_cdf(rows: pd.DataFrame) -> Curve:
    """The same for any predictive distribution, from its `cdf` at each label."""
    levels = np.linspace(0.1, 0.9, 9)
    inside = np.array([metrics.coverage(rows, level) for level in levels])
    return Curve(_INTERVALS, levels, inside, *_jeffreys_interval(inside, len(rows)))


def of_levels(rows: pd.DataFrame, columns: tuple[str, ...]) -> Curve:
    """`of_probabilities`, over the probability that each of these columns gives its level."""
    chances = rows[list(columns)].to_numpy()
    occurred = rows["label"].to_numpy()[:, None] == np.arange(len(columns))
    pairs = {"prediction": chances.ravel(), "label": occurred.ravel().astype(float)}
    return of_probabilities(type(rows)(pairs))


def _binned(rows: pd.DataFrame) -> Any:
    count = min(_MOST_BINS, len(rows) // _FEWEST_ROWS + 1)
    return rows.groupby((rows["prediction"].rank(method="min") - 1) * count // len(rows))


def _jeffreys_interval(rates: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
    from scipy.stats import beta

    return beta.interval(0.9, rates * rows + 0.5, (1 - rates) * rows + 0.5)
