"""A module whose own parameters are trained, as a point estimate allows.

A sampler needs all the weights in one whitened position, and a dozen tensors of that size. An
optimiser needs neither, and a user's optimiser expects the module's own parameters and units.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Block, inverse_gamma_scale
from ldr.nn.encoders.base import Encoder
from ldr.nn.encoders.module import ModuleEncoder


class TunedEncoder(Encoder):
    """A copy of the `given` encoder for each restart. It has no blocks in the position."""

    def __init__(self, given: ModuleEncoder, restarts: int) -> None:
        super().__init__(given.inputs, given.hidden, given.features)
        self.given = given
        """The centre of the prior, which stays on the CPU."""
        self.restarts = [copy.deepcopy(given) for _ in range(restarts)]
        self.tuned = [restart.trainable() for restart in self.restarts]
        """Each restart's parameters, by their names among the weights."""

    @property
    def custom(self) -> bool:  # type: ignore[override]
        """As the given encoder is."""
        return self.given.custom

    def blocks(self, columns: int, copies: tuple[int, ...]) -> dict[str, Block]:
        return {}

    def weights(self, values: Weights, centres: Weights, columns: Tensor) -> Weights:
        return {}

    def forward(
        self, weights: Weights, inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        for restart in self.restarts if training else ():
            restart.remember_modes()  # which a callback may have changed
        features = [restart.run({}, inputs, training) for restart in self.restarts]
        return torch.stack(features).to(inputs.dtype)

    def describe(self) -> str:
        return self.given.describe()

    def to_json(self) -> dict[str, Any]:
        return self.given.to_json()

    def saved_state(self) -> dict[str, Tensor]:
        return self.given.saved_state()

    def batch_rows(self, usual: int) -> int:
        return self.given.batch_rows(usual)

    def gpu_batch_rows(self, cpu_rows: int, affordable: int) -> int:
        return self.given.gpu_batch_rows(cpu_rows, affordable)

    def exposed(self) -> nn.Module:
        modules = [restart.module for restart in self.restarts]
        return nn.ModuleList(modules) if len(modules) > 1 else modules[0]

    def settled(self) -> tuple[Encoder, Weights]:
        """The first restart becomes the centre, so that a model need not hold the given one."""
        weights = {
            name: torch.stack([own[name].detach() for own in self.tuned]) for name in self.tuned[0]
        }
        return self.restarts[0], weights

    def values(self, saved: Mapping[str, Tensor], restart: int) -> dict[str, tuple[Tensor, Tensor]]:
        """Each tensor's weights and its scale s, from a `SavedLaplacePrior`'s `value.*`."""
        centres = {name: x.detach() for name, x in self.given.trainable().items()}
        scales = saved.get("value.ldr.scales", torch.zeros(1, len(centres)))
        found = {}
        for (name, centre), z in zip(centres.items(), in_turn(scales, restart), strict=True):
            value, scale = saved.get(f"value.{name}"), inverse_gamma_scale(z).to(centre)
            weight = (
                centre if value is None else centre.lerp(in_turn(value, restart).to(centre), scale)
            )
            found[name] = weight, scale
        return found

    @torch.no_grad()
    def start_at(self, saved: Mapping[str, Tensor]) -> None:
        """Take the weights that these `values` stand for."""
        for restart, own in enumerate(self.tuned):
            for name, (weight, _) in self.values(saved, restart).items():
                own[name].copy_(weight)


def in_turn(chains: Tensor, number: int) -> Tensor:
    """The entry of a saved chain. A run with more chains goes through them again."""
    return chains[number % len(chains)]
