"""What a model has learned: how its tasks lie to one another, and which features they use.

Weights differ from draw to draw by symmetries of the network, so both are read off the logits.
"""

import math

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.data.table import Table
from ldr.fitted.state import ModelState
from ldr.likelihoods.predictive import Predictive

_PROBE_ROWS, _MAP_ROWS, _AXES = 512, 64, 16
_MOST_TASKS, _HEAD_NUMBERS, _DRAWS = 2000, 1 << 23, 8
_IN_USE, _NEGLIGIBLE = 0.98, 0.01


def probe(model: ModelState, table: Table) -> Tensor:
    """Some of the table's inputs, in a random order. Its rows must all be fit to encode."""
    rng = np.random.default_rng(0)
    inputs = model.schema.inputs(table.where(rng.permutation(len(table)) < _PROBE_ROWS), warn=False)
    return inputs[rng.permutation(len(inputs))]


def task_map(model: ModelState, inputs: Tensor, wanted: pd.Index | None = None) -> pd.DataFrame:
    """Principal components of the tasks' logits on the same rows, for a sample and the `wanted`.

    The distance between two tasks is about the root mean square of the gap between their logits.
    """
    numbers = _some_tasks(model, _MOST_TASKS)
    if wanted is not None:
        numbers = np.setdiff1d(np.r_[numbers, model.tasks.index.get_indexer(wanted)], [-1])

    def by_head(predictive: Predictive, _: Tensor) -> list[Tensor]:
        return [*torch.atleast_2d(predictive.logits.mean.mean(0).movedim(0, -1))]

    logits = np.hstack([*model.predictor.each_pair(inputs[:_MAP_ROWS], numbers, by_head)])
    logits *= model.schema.likelihood.logit_scale
    left, sizes, _ = np.linalg.svd(logits - logits.mean(0), full_matrices=False)
    places = (left * sizes / logits.shape[1] ** 0.5)[:, :_AXES]
    frame = pd.DataFrame(places, model.tasks.index[numbers])
    return frame.reindex(columns=range(max(places.shape[1], 2)), fill_value=0.0)


def feature_variances(model: ModelState, inputs: Tensor) -> NDArray[np.float64]:
    """The variance of the logits along each independent combination of features, largest first.

    The unit is the likelihood's dispersion. Heads count by their means, so what is
    unknown is not in use. Empty if there is no shared LDR.
    """
    network = model.network
    size, count = network.head_size, network.features
    if not (count and network.sharing.shares):
        return np.zeros(0)
    draws = slice(None, None, math.ceil(model.heads.draws / _DRAWS))
    weights = {name: weight[draws] for name, weight in model.predictor.weights.items()}
    most = _HEAD_NUMBERS // (model.heads.draws * model.heads.sizes.numbers * 2)
    whitened = model.heads.select(_some_tasks(model, max(most, 16))).mean[draws, :, :size]
    means = weights["head.mean"].view(len(whitened), -1, size)  # of each of a task's heads
    means = means.repeat(1, whitened.shape[1] // means.shape[1], 1)
    heads = (means + whitened @ weights["head.factor"].mT)[..., :count]
    features = network.row_features(weights, inputs.double())[..., :count]
    logits = heads @ (features - features.mean(1, keepdim=True)).mT
    squares = torch.linalg.svdvals(logits).square() / network.likelihood.dispersion(weights)
    variances = squares.mean(0) / logits[0].numel()
    return np.r_[variances.numpy(), np.zeros(count)][:count]


def features_in_use(variances: NDArray[np.float64]) -> int:
    """How many combinations give nearly all of the variance."""
    if variances.sum() < _NEGLIGIBLE:
        return 0
    return int(np.searchsorted(variances.cumsum(), _IN_USE * variances.sum())) + 1


def _some_tasks(model: ModelState, most: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).permutation(len(model.tasks))[:most])
