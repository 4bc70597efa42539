"""Posterior means with 90% intervals, and the tables that hold them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

Array = NDArray[np.float64]

LEVELS = 0.05, 0.95
Z = 1.6449


class Estimate(NamedTuple):
    """The fields have one shape."""

    value: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, draws: Tensor, variance: Tensor | float = 0.0) -> "Estimate":
        """From draws on the first axis, and any variance that they do not show.

        The quantiles of so few draws would be too narrow, so the interval is Student's.
        """
        count, squares = len(draws), Z**2 * torch.as_tensor(variance)
        if count > 1:
            squares = squares + stats.t.ppf(LEVELS[1], count - 1) ** 2 * (
                1 + 1 / count
            ) * draws.var(0)
        value, margin = draws.mean(0), squares.sqrt()
        return cls(value.numpy(), (value - margin).numpy(), (value + margin).numpy())

    @classmethod
    def of_size(cls, draws: Tensor, sampled: bool) -> "Estimate":
        """Of what cannot be negative: the root mean square. Unless `sampled`, it has no ends."""
        value, (_, lower, upper) = draws.square().mean(0).sqrt().numpy(), cls.of(draws)
        if not sampled:
            return cls(value, value * np.nan, value * np.nan)
        return cls(value, np.clip(lower, 0, None), upper)

    def columns(self, name: str, prefix: str = "") -> dict[str, Array]:
        """Flattened, under this name and as `lower` and `upper` after the prefix."""
        names = name, f"{prefix}lower", f"{prefix}upper"
        return {key: np.ravel(part) for key, part in zip(names, self, strict=True)}


def table(classes: list[str], keys: dict[str, Any], columns: dict[str, Any]) -> pd.DataFrame:
    """A row for each entry of the `keys` and each class. The `columns` are flat in that order."""
    frame = pd.DataFrame(keys)
    frame = frame.loc[frame.index.repeat(len(classes))].reset_index(drop=True).assign(**columns)
    if classes != [""]:
        frame["class"] = np.resize(np.array(classes, object), len(frame))
    return frame
