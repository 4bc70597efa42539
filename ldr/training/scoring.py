"""The scores that Lightning's loops log, and that callbacks can monitor."""

import math

import pandas as pd

from ldr.inference.distributed import DistributedContext
from ldr.likelihoods import metrics

COLUMNS = ("label", "prediction", "log_loss", "event")


def over_ranks(
    parts: list[pd.DataFrame], metric: str, context: DistributedContext
) -> tuple[dict[str, float], int]:
    """The log loss and a likelihood's `metric` over every rank's rows, and how many those are."""
    own = [part.filter(COLUMNS) for part in parts]
    rows = pd.concat([part for each in context.gather(own) for part in each], ignore_index=True)
    scores = {"log_loss": float(rows["log_loss"].mean()), **metrics.headline(metric, rows)}
    return {name: math.nan if x is None else x for name, x in scores.items()}, len(rows)
