"""90% intervals for scores: what other rows of the same tasks would have given.

Each score is nearly a mean of one number an example. Examples that share a row are added up first.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

_FEWEST_OF_A_LABEL = 5


class Interval(NamedTuple):
    """An estimate, and the ends of its 90% interval."""

    value: float
    lower: float
    upper: float


def mean(values: pd.Series, rows: pd.Series) -> Interval:
    """The ends are NaN if there is one row."""
    totals = (values - values.mean()).groupby(rows).sum()
    error = totals.sem() * len(totals) / len(values)
    margin = stats.t.ppf(0.95, len(totals) - 1) * error
    centre = float(values.mean())
    return Interval(centre, float(centre - margin), float(centre + margin))


def rmse(labels: pd.Series, predictions: pd.Series, rows: pd.Series) -> Interval:
    """From the interval of the mean squared error."""
    return Interval(*np.sqrt(np.clip(mean((labels - predictions) ** 2, rows), 0, None)).tolist())


def auc(labels: pd.Series, predictions: pd.Series, rows: pd.Series) -> Interval | None:
    """By DeLong's method. Both labels must occur, and for the ends, several times."""
    if labels.nunique() < 2:
        return None
    own = labels.groupby(labels).transform("size")
    beaten = (predictions.rank() - predictions.groupby(labels).rank()) / (len(labels) - own)
    right = beaten.where(labels == 1, 1 - beaten)  # the share of its pairs that are in order
    area = right[labels == 1].mean()
    found = mean(area + (right - area) * len(labels) / own, rows)
    ends = np.clip(found[1:], 0, 1) if own.min() >= _FEWEST_OF_A_LABEL else np.full(2, np.nan)
    return Interval(float(area), *ends.tolist())


METRICS = {"auc": auc, "rmse": rmse}
"""Those that a likelihood may name as its `metric`."""
