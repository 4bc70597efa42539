"""The prior on a `TunedEncoder`'s parameters, and the Laplace prior that they leave."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import mse_loss

from ldr.likelihoods.base import Weights
from ldr.nn.encoders.module import spread
from ldr.nn.encoders.tuned import TunedEncoder, in_turn
from ldr.nn.gradient import weighted_evidence
from ldr.nn.laplace_prior import SavedLaplacePrior, signed
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch


class _Gaussian(NamedTuple):
    centre: Tensor
    precision: Tensor
    information: Tensor
    """The part of the precision that earlier tasks gave."""


class TunedPrior:
    """w ~ N(w0, spread^2) in each tensor, times a `share` of what an `earlier` run's tasks said."""

    def __init__(self, encoder: TunedEncoder, earlier: SavedLaplacePrior, share: float) -> None:
        self.encoder, centres = encoder, encoder.given.trainable()
        self.spreads = {name: spread(centre) for name, centre in centres.items()}
        self._gaussians: list[dict[str, _Gaussian]] = []
        for restart, own in enumerate(encoder.tuned):
            gaussians = {}
            for name, (weight, scale) in encoder.values(earlier, restart).items():
                slope, information = (
                    share * in_turn(earlier.get(f"{kind}.{name}", torch.zeros(1)), restart)
                    for kind in ("slope", "information")
                )
                slope, information = slope / scale, information / scale**2
                centre = centres[name].detach()
                precision = (scale * self.spreads[name]) ** -2 + information
                if share:  # a product of Gaussians is a Gaussian
                    centre = centre + (information * (weight - centre) + slope) / precision
                parts = centre, precision, information
                gaussians[name] = _Gaussian(*(x.to(own[name]) for x in parts))
            self._gaussians.append(gaussians)

    def log_density(self) -> Float[Tensor, " c"]:
        """Up to a constant. `mse_loss` keeps no tensor of differences for the backward pass."""
        totals = [
            sum(
                (mse_loss(own[name], x.centre, reduction="none") * x.precision).sum()
                for name, x in gaussians.items()
            )
            for own, gaussians in zip(self.encoder.tuned, self._gaussians, strict=True)
        ]
        return -0.5 * torch.stack(totals)  # type: ignore[arg-type]

    def saved(self, information: Weights) -> SavedLaplacePrior:
        """For a model that is centred on the first restart, where it has no value or slope."""
        found = {}
        for name, own in information.items():
            earlier = [_by_unit(x[name].information) for x in self._gaussians]
            found[f"information.{name}"] = torch.stack([*map(torch.add, own, earlier)])
            if len(own) > 1:
                found[f"value.{name}"] = values = torch.stack([x[name] for x in self.encoder.tuned])
                found[f"slope.{name}"] = (values - values[0]) / self.spreads[name] ** 2
        return {name: x.detach().to("cpu", torch.float32) for name, x in found.items()}


def tuned_fisher(
    prior: ModelPrior, encoder: TunedEncoder, position: Tensor, batches: Iterable[Batch]
) -> tuple[Float[Tensor, "c p"], Weights]:
    """`empirical_fisher` of the position, and of the encoder's parameters."""
    trained = [
        (restart, name, parameter)
        for restart, own in enumerate(encoder.tuned)
        for name, parameter in own.items()
        if parameter.requires_grad
    ]
    flat, count = torch.zeros_like(position), 0
    totals = {
        name: torch.stack([torch.zeros_like(_by_unit(parameter))] * len(position))
        for name, parameter in encoder.tuned[0].items()
    }
    for batch in signed(batches):
        with torch.enable_grad():
            leaves = [position.detach().requires_grad_(), *(entry[2] for entry in trained)]
            total = weighted_evidence(prior, leaves[0], batch)[0].sum()
            gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        squares = (gradient.square().nan_to_num_(0, 0) for gradient in gradients)
        flat, count = flat + next(squares), count + 1
        for (restart, name, _), square in zip(trained, squares, strict=True):
            totals[name][restart] += _by_unit(square)
    return flat / count, {name: total / count for name, total in totals.items()}


def _by_unit(values: Tensor) -> Tensor:
    """The mean over the weights into each unit, which takes next to no room in a saved model."""
    return values.mean(tuple(range(1, values.ndim)), keepdim=True) if values.ndim > 1 else values
