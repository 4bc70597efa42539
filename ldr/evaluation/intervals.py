"""90% intervals for scores: what other rows of the same tasks would have given.

Each score is nearly a mean of one number an example. Examples that share a row are added up first.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ldr.likelihoods import metrics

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


def rmse(scored: pd.DataFrame) -> Interval:
    """From the interval of the mean squared error."""
    squares = mean((scored["label"] - scored["prediction"]) ** 2, scored["row"])
    return Interval(*np.sqrt(np.clip(squares, 0, None)).tolist())


def accuracy(scored: pd.DataFrame) -> Interval:
    """The share of labels that are the most probable level."""
    right = (scored["label"] == scored["prediction"]).astype(float)
    return Interval(*np.clip(mean(right, scored["row"]), 0, 1).tolist())


def concordance(scored: pd.DataFrame) -> Interval | None:
    """Harrell's C. A row is in each of its pairs twice over, as the sooner and as the later."""
    given = scored["label"].to_numpy(), metrics.events(scored), scored["prediction"].to_numpy()
    right, pairs = metrics.concordant(*given)
    if not pairs.any():
        return None
    share = right.sum() / pairs.sum()
    influence = pd.Series(share + 2 * (right - share * pairs) / pairs.mean(), scored.index)
    return Interval(*np.clip(mean(influence, scored["row"]), 0, 1).tolist())


def auc(scored: pd.DataFrame) -> Interval | None:
    """By DeLong's method. Both labels must occur, and for the ends, several times."""
    labels, predictions, rows = scored["label"], scored["prediction"], scored["row"]
    if labels.nunique() < 2:
        return None
    own = labels.groupby(labels).transform("size")
    beaten = (predictions.rank() - predictions.groupby(labels).rank()) / (len(labels) - own)
    right = beaten.where(labels == 1, 1 - beaten)  # the share of its pairs that are in order
    area = right[labels == 1].mean()
    found = mean(area + (right - area) * len(labels) / own, rows)
    ends = np.clip(found[1:], 0, 1) if own.min() >= _FEWEST_OF_A_LABEL else np.full(2, np.nan)
    return Interval(float(area), *ends.tolist())


METRICS = {"auc": auc, "rmse": rmse, "accuracy": accuracy, "concordance": concordance}
"""Those that a likelihood may name as its `metric`. Each takes the `rows` of some `Scores`."""
