"""The error of the prior's mean where no sampler shows it: generalised least squares."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.state import ModelState
from ldr.inference.regression import pose
from ldr.nn.effects import SCALES
from ldr.ragged.buckets import sweep
from ldr.ragged.tasks import Tasks

_LONGEST_TASK, _BATCH_ROWS = 8192, 4096
_VAGUE = 1e-4  # a precision, for the directions that no row resolves, as among a category's levels


@torch.no_grad()
def covariance_of_the_mean(model: ModelState, tasks: Tasks) -> Float[Tensor, "draws outputs a a"]:
    """With the heads integrated out, and all other shared weights taken as known, as lme4 does.

    The `tasks` stand for all the rows that the model was trained on.
    """
    network, weights = model.network, model.predictor.weights
    outputs = network.likelihood.outputs
    information, rng = torch.zeros(()).double(), np.random.default_rng(0)
    for group in sweep(tasks.lengths.clip(max=_LONGEST_TASK), _BATCH_ROWS):
        width = min(int(tasks.lengths[group].max()), _LONGEST_TASK)
        batch = tasks.batch(group, width, rng=rng)[0].to("cpu", torch.float64)
        offset, matrix, _ = network.design(weights, batch, model.heads.select(group))
        given = batch.labels, batch.row_weights * batch.weight[:, None], weights, batch.extras
        problem, _ = pose(network.likelihood, offset, matrix, *given)
        curvature = network.inference.reference(problem, None).curvature.view_as(offset)
        features = network.sharing.head_inputs(network, weights, batch, False)
        by_head = _of_the_mean(features.repeat_interleave(outputs, 1), matrix, curvature)
        information = information + by_head.unflatten(1, (-1, outputs)).sum(1)
    information *= float(model.laplace_prior()["rows"]) / len(tasks.order)
    covariance = torch.linalg.inv(information + _VAGUE * torch.eye(network.head_size))
    for number, levels in enumerate(network.effects.levels, len(network.effects.grids)):
        # The levels' mean effect cannot be told from the intercept.
        covariance[..., -1, -1] += weights[SCALES][:, number, None].square() / levels
    return covariance


def _of_the_mean(features: Tensor, matrix: Tensor, curvature: Tensor) -> Tensor:
    """What each task's rows say of the mean, less what its own head could explain as well."""
    weighted, own = (curvature.unsqueeze(-1) * x for x in (features, matrix))
    precision, coupling = torch.eye(matrix.shape[-1]) + matrix.mT @ own, own.mT @ features
    return features.mT @ weighted - coupling.mT @ torch.linalg.solve(precision, coupling)
