"""Each feature's importance, effect and curve, from setting it to its values in the same rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.explanation import estimates
from ldr.fitted.explanation.columns import Column
from ldr.fitted.explanation.typical import Logits, TypicalTask
from ldr.progress import Progress

_FEWEST_ROWS, _MOST_ROWS = 2, 256
_MULTIPLICATIONS = 4e10
_FEATURES = ["feature", "importance", "effect", "lower", "upper", "between_task_sd"]
_CURVES = ["feature", "value", "share", "effect", "lower", "upper", "between_task_sd"]


class FeatureEffects(NamedTuple):
    """As `Explanation` describes them."""

    features: pd.DataFrame
    curves: pd.DataFrame


def affordable_rows(typical: TypicalTask) -> int:
    """How many rows the typical task answers in a few seconds."""
    network = typical.model.network
    # Writing a number to memory takes about as long as a hundred multiplications.
    written = network.hidden + network.latent_size * (3 + network.likelihood.outputs)
    cost = network.inputs * network.hidden + network.latent_size**2 + 100 * written
    return int(_MULTIPLICATIONS / (typical.model.heads.draws * cost))


def feature_effects(
    typical: TypicalTask, columns: list[Column], inputs: Tensor, progress: Progress | None = None
) -> FeatureEffects:
    """The most important come first. The `inputs` are those of the columns' table."""
    if not columns:
        more = ["contrast", "importance_lower", "importance_upper"]
        return FeatureEffects(*(pd.DataFrame(columns=x) for x in (_FEATURES + more, _CURVES)))
    count = affordable_rows(typical) // sum(len(column.rows) for column in columns)
    count = int(np.clip(count, _FEWEST_ROWS, _MOST_ROWS if len(columns) > 1 else _FEWEST_ROWS))
    found, rng = [], np.random.default_rng(0)
    others = inputs[rng.permutation(len(inputs))[:count]]
    for done, column in enumerate(columns, 1):
        rows = others.repeat(len(column.rows), 1, 1)
        rows[..., column.inputs] = inputs[column.rows][:, None, column.inputs]
        found.append(_of_column(typical, column, rows))
        if progress:
            progress(done, len(columns))
    found.sort(key=lambda each: -each.features["importance"].pow(2).sum())
    features, curves = (pd.concat(parts, ignore_index=True) for parts in zip(*found, strict=True))
    return FeatureEffects(_first(features, _FEATURES), _first(curves, _CURVES))


def _of_column(
    typical: TypicalTask, column: Column, rows: Float[Tensor, "values others d"]
) -> FeatureEffects:
    classes, shares = typical.classes, torch.from_numpy(column.shares)
    logits = typical.logits(rows.flatten(0, 1)).map(lambda x: x.unflatten(1, rows.shape[:2]))
    changes = logits.map(lambda x: x - _summed(shares, x))
    squares = changes.mean.square() + typical.between(changes).square().unsqueeze(-1)
    importance = typical.size(_summed(shares, squares).mean(2).sqrt())
    curve, along = _averaged(typical, changes)
    words, weights = column.contrast(curve["effect"].reshape(len(shares), -1))
    effect, between = _averaged(typical, changes.map(lambda x: _summed(torch.tensor(weights), x)))
    numbers = {**importance.columns("importance", "importance_"), **effect, **between}
    features = estimates.table(classes, {"feature": [column.name], "contrast": words}, numbers)
    values = pd.Series(column.values or [None] * len(shares), dtype=object)
    keys = {"feature": column.name, "value": values, "share": column.shares}
    curves = estimates.table(classes, keys, curve | along)
    return FeatureEffects(features, curves if column.values else curves[:0])


def _summed(weights: Tensor, x: Float[Tensor, "draws values others n"]) -> Tensor:
    """Over the values, whose axis stays."""
    return torch.einsum("v,dvon->don", weights, x).unsqueeze(1)


def _averaged(typical: TypicalTask, logits: Logits) -> tuple[dict[str, np.ndarray], ...]:
    """Over the other rows, which are only a sample: the effect, and its spread over tasks."""
    by_row, mean = logits.mean.mean(0), logits.map(lambda x: x.mean(2))
    effect = typical.estimate(mean, by_row.var(1) / by_row.shape[1])
    between = typical.size(typical.between(mean)).value.repeat(len(typical.classes))
    return effect.columns("effect"), {"between_task_sd": between}


def _first(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return frame[names + [name for name in frame if name not in names]]
