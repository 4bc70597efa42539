"""The typical task, whose head is the mean of all tasks' heads, and how they differ from it.

The mean of the prior would not serve, because with a few tasks it stays near zero even where all
their heads agree.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.errors import LDRError
from ldr.fitted.explanation.estimates import Estimate
from ldr.fitted.explanation.heads import HeadMoments, head_moments
from ldr.fitted.explanation.information import covariance_of_the_mean
from ldr.fitted.state import ModelState
from ldr.nn.predictor import slices
from ldr.ragged.batch import Batch
from ldr.ragged.tasks import Tasks

_FEWEST_DRAWS = 4
_BATCH_NUMBERS = 1 << 21
_PRIOR = np.array([-1])


class Logits(NamedTuple):
    """Of some rows, or of sums of rows, under each draw and in the label's terms."""

    mean: Float[Tensor, "draws *rows classes"]
    """The typical task's."""
    design: Float[Tensor, "draws *rows n"]
    """What a task's whitened head multiplies."""
    features: Float[Tensor, "draws *rows a"]
    """What the prior's mean multiplies. It is empty where the draws show that mean's error."""

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Logits":
        """The same linear function of the rows, applied to every field."""
        return Logits(*map(linear, self))


class TypicalTask:
    """Its rows have no level in any further grouping."""

    def __init__(self, model: ModelState, training_rows: Callable[[], Tasks | None]) -> None:
        self.model, self._training_rows = model, training_rows
        likelihood, contrasts = model.schema.likelihood, model.schema.likelihood.contrasts()
        self.classes = list(contrasts)
        self.contrasts = torch.from_numpy(np.stack(list(contrasts.values())))
        """[classes, outputs]"""
        self.gain = float(self.contrasts[0].norm())
        """A contrast's standard deviation, over that of each of its independent logits."""
        has_units = likelihood.has_task_units
        self.standardised = model.schema.layout.shares_rows and has_units
        """Whether every task has units of its own, so that effects are in standard deviations."""
        self.scale = 1.0 if self.standardised else likelihood.logit_scale
        self.centre = 0.0 if self.standardised else likelihood.logit_centre
        sampled = model.settings["hyperposterior"] == "sampled"
        self.sampled = sampled and model.heads.draws >= _FEWEST_DRAWS
        """Whether the draws show how uncertain the shared weights are."""

    def logits(self, inputs: Float[Tensor, "rows d"]) -> Logits:
        """Without the `centre`."""
        network, draws = self.model.network, self.model.heads.draws
        width = network.hidden + network.latent_size * network.likelihood.outputs
        step = _BATCH_NUMBERS // (draws * width + network.inputs)
        parts = [self._logits(inputs[some].double()) for some in slices(len(inputs), step)]
        return Logits(*(torch.cat(field, 1) for field in zip(*parts, strict=True)))

    def estimate(self, logits: Logits, variance: Tensor | float = 0.0) -> Estimate:
        """[rows, classes]: of the typical task's logits, with any further `variance`."""
        if self.sampled:
            own = _variance(logits.design, self.heads.error).mean(0).unsqueeze(-1)
        else:
            own = self.unsampled_variance(logits.features)
        return Estimate.of(logits.mean, variance + own)

    def unsampled_variance(self, features: Float[Tensor, "draws rows a"]) -> Tensor:
        """[rows, classes]: that of the prior's mean on these, in a model that is not `sampled`."""
        by_head = torch.einsum("dra,dkab,drb->rk", features, self._covariance, features)
        return by_head @ self.contrasts.square().T / len(features)

    def between(self, logits: Logits) -> Float[Tensor, "draws *rows"]:
        """Their standard deviation over tasks."""
        return _variance(logits.design, self.heads.spread).sqrt()

    def size(self, draws: Tensor) -> Estimate:
        """Of a standard deviation."""
        return Estimate.of_size(draws, self.sampled)

    @cached_property
    def heads(self) -> HeadMoments:
        """Of the model's tasks."""
        return head_moments(self.model, self.contrasts)

    @cached_property
    def _covariance(self) -> Tensor:
        if not (tasks := self._training_rows()):
            raise LDRError(
                "The intervals of a point estimate need rows that it was trained on. Give it the "
                f"training table, with the labels of {self.model.schema.layout.outcome}."
            )
        return covariance_of_the_mean(self.model, tasks)

    @torch.no_grad()
    def _logits(self, inputs: Tensor) -> Logits:
        network, weights = self.model.network, self.model.predictor.weights
        batch = Batch.unlabelled(inputs, torch.arange(len(inputs))[None], torch.from_numpy(_PRIOR))
        offset, matrix, _ = network.design(weights, batch, self.model.heads.select(_PRIOR))
        features = matrix[:, 0, :, :0]
        if not self.sampled:
            features = network.sharing.head_inputs(network, weights, batch, False)[:, 0]
        mean = offset.mT @ self.contrasts.T + matrix[:, 0] @ self.heads.mean.mT
        return Logits(mean, matrix[:, 0], features).map(lambda x: self.scale * x)


def _variance(design: Float[Tensor, "draws *rows n"], covariance: Tensor) -> Tensor:
    rows = design.reshape(len(design), -1, design.shape[-1])
    return ((rows @ covariance) * rows).sum(-1).clamp(min=0).view(design.shape[:-1])
