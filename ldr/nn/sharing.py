"""How far tasks share the LDR: wholly, up to a small deviation, or not at all."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from ldr.errors import LDRError
from ldr.inference.heads import Design
from ldr.inference.regression import pose
from ldr.likelihoods.base import Likelihood, Weights
from ldr.nn.blocks import Block
from ldr.nn.encoders import Encoder, TanhEncoder
from ldr.nn.encoders.tanh import activations
from ldr.nn.head_prior import FixedHeadPrior, HeadPrior
from ldr.ragged.batch import Batch

if TYPE_CHECKING:
    from ldr.nn.network import Network

_WIDEST_DEVIATING_LAYER = 64
_LINEARISING_STEPS = 2


@dataclass(frozen=True)
class Sharing:
    """Hard sharing: one LDR for all tasks (eq. 14). The other kinds change parts of it."""

    name: ClassVar[str] = "hard"
    head_prior: ClassVar[type[HeadPrior]] = HeadPrior
    identical: ClassVar[bool] = True
    """Whether every task sees the same features of a row."""
    shares: ClassVar[bool] = True
    """Whether a task learns anything from the others."""

    def check(self, encoder: Encoder, likelihood: Likelihood) -> None:
        """Refuse a model that cannot be shared in this way."""
        if not (self.identical or isinstance(encoder, TanhEncoder)):
            raise LDRError(f"sharing={self.name} needs the tanh network: model.backbone=tanh.")

    def require_shared(self, what: str) -> None:
        """Refuse work that rests on what tasks share, if that is nothing."""
        if not self.shares:
            raise LDRError(
                f"{what} needs a shared LDR, and with sharing=none each task has its own."
            )

    def copies(self, tasks: int) -> tuple[int, ...]:
        """The axes that the encoder's weights have behind their first."""
        return ()

    def blocks(self) -> dict[str, Block]:
        """Its part of the prior."""
        return {}

    def weights(self, values: Weights, position: Tensor) -> Weights:
        """Its weights, from the values of its blocks."""
        return {}

    def deviation_size(self, encoder: Encoder) -> int:
        """The dimensions of a task's posterior besides those of its head."""
        return 0

    def head_inputs(
        self, network: "Network", weights: Weights, batch: Batch, training: bool
    ) -> Float[Tensor, "c tasks m a"]:
        """[phi(x), the direct inputs, 1] for every row of every task."""
        features = network.encoder(weights, batch.inputs, training)
        return batch.by_task(with_one(network.with_inputs(features, batch.inputs)))

    def with_deviation(
        self, network: "Network", weights: Weights, batch: Batch, rigid: Design, at: Tensor | None
    ) -> Design:
        """The `rigid` design of the heads alone, with columns for each task's deviation.

        Those are linearised `at` these whitened heads, or by default near each task's mode.
        """
        return rigid


@dataclass(frozen=True)
class SoftSharing(Sharing):
    """Each task's LDR deviates from the shared one (eq. 37), and that is integrated out.

    A covariance over all of a task's weights is too large to keep. So each narrow layer deviates by
    [a, 1] v g', where a is the layer's input and g is the unit vector along which its outputs
    move this task's logit. These directions are orthonormal, so v has eq. 37's prior.
    """

    deviation: float | None = None
    """sigma_Pi, or `None` to learn it."""

    name, identical = "soft", False

    def check(self, encoder: Encoder, likelihood: Likelihood) -> None:
        super().check(encoder, likelihood)
        if likelihood.outputs > 1:
            raise LDRError(
                "sharing=soft lets a task's LDR deviate along the direction of its one head, and "
                f"likelihood={likelihood.name} has a head for each class. Use sharing=hard."
            )
        if not encoder.features:
            raise LDRError("sharing=soft varies the LDR's weights, and this model has no LDR.")
        if not self.deviation_size(encoder):
            raise LDRError(
                f"sharing=soft needs a layer with at most {_WIDEST_DEVIATING_LAYER} inputs, "
                f"but these have {encoder.inputs} and {encoder.hidden}. Lower model.hidden."
            )

    def blocks(self) -> dict[str, Block]:
        return {"deviation": Block((), 1.5, math.log(0.1))} if self.deviation is None else {}

    def weights(self, values: Weights, position: Tensor) -> Weights:
        if self.deviation is None:
            return {"deviation": values["deviation"].exp()}
        return {"deviation": position.new_full((len(position),), self.deviation)}

    def deviation_size(self, encoder: Encoder) -> int:
        return sum(n + 1 for n in (encoder.inputs, encoder.hidden) if n <= _WIDEST_DEVIATING_LAYER)

    def with_deviation(
        self, network: "Network", weights: Weights, batch: Batch, rigid: Design, at: Tensor | None
    ) -> Design:
        at = self._near_mode(network, weights, batch, rigid) if at is None else at
        heads = weights["head.mean"].unsqueeze(1) + at @ weights["head.factor"].mT
        columns = deviation_jacobian(weights, batch, heads[..., : network.features])
        columns = columns * weights["deviation"].view(-1, 1, 1, 1)
        return Design(rigid.offset, torch.cat([rigid.matrix, columns], dim=-1), at)

    @torch.no_grad()
    def _near_mode(
        self, network: "Network", weights: Weights, batch: Batch, rigid: Design
    ) -> Tensor:
        solver = replace(network.inference, posterior="laplace").solver_on(batch.mask.device)

        def mode(design: Design) -> Tensor:
            given = batch.labels, batch.row_weights, weights, batch.extras
            problem, _ = pose(network.likelihood, design.offset, design.matrix, *given)
            heads = solver(problem, _LINEARISING_STEPS).mean[:, : rigid.matrix.shape[-1]]
            return heads.unflatten(0, rigid.offset.shape[:2]).to(rigid.offset.dtype)

        # The rigid model's head takes credit for what the deviation explains, and sigma_Pi then
        # runs away. So solve once more, linearised there.
        return mode(self.with_deviation(network, weights, batch, rigid, mode(rigid)))


@dataclass(frozen=True)
class NoSharing(Sharing):
    """The independent learner: an LDR for each task, under a fixed prior over heads."""

    name, head_prior, identical, shares = "none", FixedHeadPrior, False, False

    def copies(self, tasks: int) -> tuple[int, ...]:
        """The last network has no data. It answers for unknown tasks, whose number is -1."""
        return (tasks + 1,)

    def head_inputs(
        self, network: "Network", weights: Weights, batch: Batch, training: bool
    ) -> Float[Tensor, "c tasks m a"]:
        numbers = batch.tasks % weights["ldr.bias1"].shape[1]
        own = {k: w.index_select(1, numbers) for k, w in weights.items() if k.startswith("ldr.")}
        inputs = batch.by_task(batch.inputs[None])
        return with_one(network.with_inputs(activations(own, inputs).features, inputs))


def sharing_named(name: str, deviation: float | None = None) -> Sharing:
    """From the settings `sharing` and `deviation`."""
    return {kind.name: kind for kind in (Sharing(), SoftSharing(deviation), NoSharing())}[name]


def deviation_jacobian(
    weights: Weights, batch: Batch, heads: Float[Tensor, "c tasks k"]
) -> Float[Tensor, "c tasks m n"]:
    """Of head . phi(x) in the coordinates v of `SoftSharing`."""
    inputs, hidden, features = activations(weights, batch.inputs)
    inputs, hidden, features = map(
        batch.by_task, (inputs.expand(len(hidden), -1, -1), hidden, features)
    )
    backward, heads = weights["ldr.weight2"].mT.unsqueeze(1), heads.unsqueeze(-2)
    slope2 = heads * (1 - features.square())
    slope1 = (slope2 @ backward) * (1 - hidden.square())
    columns = []
    for below, slope, direction in ((inputs, slope1, heads @ backward), (hidden, slope2, heads)):
        if below.shape[-1] <= _WIDEST_DEVIATING_LAYER:
            gain = slope @ normalize(direction, dim=-1).mT
            columns += [gain * below, gain]
    return torch.cat(columns, dim=-1)


def with_one(features: Tensor) -> Tensor:
    """With the constant that the intercept multiplies."""
    return pad(features, (0, 1), value=1.0)
