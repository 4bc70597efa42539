"""Features that the others nearly determine, so that their effects cannot be told apart."""

import numpy as np
import pandas as pd
from scipy import linalg
from torch import Tensor

from ldr.fitted.explanation.columns import Column, Quantity

_TOO_MUCH = 0.8  # a variance inflation factor of five
_ROWS_FOR_AN_INPUT, _MOST_INPUTS = 3, 4096
_RIDGE = 1e-6


def collinear(columns: list[Column], inputs: Tensor) -> pd.DataFrame:
    """As `Explanation.correlated` describes them."""
    every, places = np.arange(inputs.shape[1]), list[np.ndarray]()
    named = [column for column in columns if column.values]
    for column in named:  # a quantity's further inputs are functions of its first
        places.append(every[column.inputs][: 1 if isinstance(column, Quantity) else None])
    owners = np.repeat(np.arange(len(named)), list(map(len, places)))[:_MOST_INPUTS]
    x = inputs.numpy()[:, np.concatenate([every[:0], *places])[:_MOST_INPUTS]].astype(float)
    spreads = x.std(0)
    x, owners, spreads = (each[..., spreads > 1e-9] for each in (x, owners, spreads))
    found = []
    if len(set(owners)) > 1:
        correlation = np.asarray(np.corrcoef(x.T))
        for owner, explained in _explained(correlation, owners, spreads**2, len(x)).items():
            if explained > _TOO_MUCH:
                own = correlation[owners == owner] * (owners != owner)
                mine, other = np.unravel_index(np.abs(own).argmax(), own.shape)
                found.append(
                    (named[owner].name, explained, named[owners[other]].name, own[mine, other])
                )
    frame = pd.DataFrame(found, columns=["feature", "r_squared", "closest", "correlation"])
    return frame.sort_values("r_squared", ascending=False, ignore_index=True)


def _explained(
    correlation: np.ndarray, owners: np.ndarray, variances: np.ndarray, rows: int
) -> dict[int, float]:
    """By column, the adjusted R squared of its inputs on those of all other columns.

    With too few rows for that, each input is regressed on the one other that is closest to it.
    """
    found, jointly = {}, rows > _ROWS_FOR_AN_INPUT * len(owners)
    precision = linalg.inv(correlation + _RIDGE * np.eye(len(owners))) if jointly else None
    for owner in np.unique(owners).tolist():
        own = owners == owner
        if precision is None:
            left = 1 - np.square(correlation[own][:, ~own]).max(1)
        else:
            left = linalg.inv(precision[np.ix_(own, own)]).diagonal()
            left = left * (rows - 1) / (rows - 1 - (~own).sum())
        found[owner] = 1 - float(np.average(left, weights=variances[own]))
    return found
