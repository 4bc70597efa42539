"""`FittedModel.sample` and `FittedModel.embed`, from a table to a data frame."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted.state import ModelState
from ldr.nn import sampling
from ldr.nn.predictor import slices

_EMBEDDED_ROWS = 1 << 14


def sample(
    model: ModelState, table: Table, draws: int, seed: int | None, tasks: Any
) -> pd.DataFrame:
    """The columns are the draws, under any tasks and any levels of the label."""
    if not _is_integer(draws) or draws < 1:
        raise LDRError(f"draws must be a whole number of at least 1; got {draws!r}.")
    if seed is not None and not (_is_integer(seed) and seed >= 0):
        raise LDRError(f"seed must be None, or a whole number of at least 0; got {seed!r}.")
    schema = model.schema.with_levels_of(table)
    query, rng = schema.query(table, model.ledger.ids, tasks), np.random.default_rng(seed)
    asked = schema.layout.asked(query)
    found = sampling.sample(model.predictor, asked.tasks, asked.owners, draws, rng)

    axes: dict[str, Any] = {} if asked.ids is None else {"task": asked.ids}
    count = len(axes.get("task", [None]))
    by_task = schema.layout.together(found.reshape(count, len(table), *found.shape[1:]))
    if (levels := found.shape[1]) > 1:
        axes["level"] = schema.likelihood.named("prediction", np.arange(levels))
    columns: pd.Index = pd.RangeIndex(draws, name="draw")
    if axes:
        columns = pd.MultiIndex.from_product([*axes.values(), columns], names=[*axes, "draw"])
    return pd.DataFrame(by_task.swapaxes(0, 1).reshape(len(table), len(columns)), columns=columns)


@torch.no_grad()
def embed(model: ModelState, table: Table, draw: int) -> pd.DataFrame:
    """A column for each of the LDR's features."""
    predictor, stored = model.predictor, model.heads.draws
    predictor.network.sharing.require_shared("Embedding")
    if not (count := predictor.network.features):
        raise LDRError("This model is linear, so it has no LDR whose features could be given.")
    if not _is_integer(draw) or not -stored <= draw < stored:
        raise LDRError(f"draw must be a whole number from 0 to {stored - 1}; got {draw!r}.")
    weights = {name: weight[draw, None] for name, weight in predictor.weights.items()}
    inputs, features = model.schema.inputs(table), np.empty((len(table), count))
    for rows in slices(len(inputs), _EMBEDDED_ROWS):
        given = inputs[rows].to(predictor.device, torch.float64)
        features[rows] = predictor.network.encoder(weights, given)[0].cpu().numpy()
    return pd.DataFrame(features, columns=[f"feature_{i}" for i in range(count)], copy=False)


def _is_integer(given: Any) -> bool:
    return isinstance(given, int | np.integer) and not isinstance(given, bool)
