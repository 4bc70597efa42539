"""The mean of the tasks' heads, and how they lie around it."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.state import ModelState
from ldr.nn.predictor import slices

_BATCH_NUMBERS = 1 << 22


class HeadMoments(NamedTuple):
    """Of the whitened heads, under each draw. With many tasks they are near those of the prior."""

    mean: Float[Tensor, "draws classes n"]
    spread: Float[Tensor, "draws n n"]
    """The covariance over tasks, on average over the classes."""
    error: Float[Tensor, "draws n n"]
    """The covariance of the mean: from each head's own error, and from which tasks there are."""


def head_moments(model: ModelState, contrasts: Float[Tensor, "classes outputs"]) -> HeadMoments:
    """Over all the model's tasks."""
    count, (classes, outputs) = len(model.tasks), contrasts.shape
    size, numbers = model.network.latent_size, np.arange(count)
    total = squares = unknown = torch.zeros((), dtype=torch.float64)
    for some in slices(count, _BATCH_NUMBERS // (model.heads.draws * outputs * size**2)):
        heads, _ = model.network.inference.apart(model.heads.select(numbers[some]))
        means = contrasts @ heads.mean.unflatten(1, (-1, outputs))
        covariances = torch.cholesky_inverse(heads.factor).unflatten(1, (-1, outputs)).sum(1)
        total = total + means.sum(1)
        squares = squares + torch.einsum("dtka,dtkb->dab", means, means)
        unknown = unknown + torch.einsum("o,doab->dab", contrasts.square().sum(0), covariances)
    mean, unknown = total / count, unknown / (count * classes)
    known = (squares - count * mean.mT @ mean) / (max(count - 1, 1) * classes)
    spread = (known + unknown) * (count > 1)
    return HeadMoments(mean, spread, (unknown + spread) / count)
