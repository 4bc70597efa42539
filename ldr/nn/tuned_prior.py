"""The prior on a `TunedEncoder`'s parameters, and the Laplace prior that they leave."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.likelihoods.base import Weights
from ldr.nn.encoders.module import spread
from ldr.nn.encoders.tuned import TunedEncoder, in_turn
from ldr.nn.gradient import weighted_evidence
from ldr.nn.laplace_prior import SavedLaplacePrior, signed
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch

_CACHED_NUMBERS = 1 << 18


class _Gaussian(NamedTuple):
    centre: Tensor
    precision: Tensor
    information: Tensor
    """The part of the precision that earlier tasks gave."""


class _LogDensity(torch.autograd.Function):
    """Autograd would make five tensors of the weights' size, which takes longer than the sums."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, prior: _Gaussian) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.prior = prior
        tensors = torch.atleast_1d(torch.broadcast_tensors(weight, prior.centre, prior.precision))
        rows = _CACHED_NUMBERS // max(math.prod(weight.shape[1:]), 1) + 1
        parts = zip(*(x.split(rows) if weight.is_cpu else [x] for x in tensors), strict=True)
        return -0.5 * torch.stack([(w - w0).square_().mul_(p).sum() for w, w0, p in parts]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return (ctx.prior.centre - weight).mul_(ctx.prior.precision * upstream), None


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
        """Up to a constant."""
        totals = [
            torch.stack([_LogDensity.apply(own[name], x) for name, x in gaussians.items()]).sum()
            for own, gaussians in zip(self.encoder.tuned, self._gaussians, strict=True)
        ]
        return torch.stack(totals)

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
