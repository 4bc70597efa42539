"""Baxter's LDR, phi(x) = tanh(W2 tanh(W1 x + b1) + b2)."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Block, inverse_gamma_scale
from ldr.nn.encoders.base import Encoder

_LAYERS = ("ldr.weight1", "ldr.bias1", "ldr.weight2", "ldr.bias2")
_LARGE_TABLE = 100_000
_CACHED_NUMBERS = 1 << 18


class Activations(NamedTuple):
    """Each layer's outputs."""

    inputs: Float[Tensor, "... d"]
    hidden: Float[Tensor, "... l"]
    features: Float[Tensor, "... k"]


def activations(weights: Weights, inputs: Float[Tensor, "... d"]) -> Activations:
    """Run every copy of the network. The weights' leading axes broadcast against the inputs'."""
    # In place, the widest tensor is allocated once, and under autocast it stays in bf16.
    hidden = (inputs @ weights["ldr.weight1"]).add_(weights["ldr.bias1"].unsqueeze(-2)).tanh_()
    features = torch.tanh(hidden @ weights["ldr.weight2"] + weights["ldr.bias2"].unsqueeze(-2))
    return Activations(inputs, hidden, features)


class TanhEncoder(Encoder):
    """Two tanh layers. With no features there is no LDR, and the model is a linear mixed model.

    Its weights are ldr.weight1 [c, d, l], ldr.bias1 [c, l], ldr.weight2 [c, l, k] and
    ldr.bias2 [c, k]. Any axes of `copies` stand behind the first.
    """

    kind, compiled, pure = "tanh", True, True

    @classmethod
    def sized(
        cls, shape: tuple[int, ...], hidden: int | None, features: int | None, rows: int = 0
    ) -> Encoder:
        """The prior keeps a small table from overfitting, so only large ones change the widths."""
        inputs, large = math.prod(shape), rows >= _LARGE_TABLE
        if features is None:
            features = (16 if large and inputs > 32 else 8) if inputs else 0
        hidden = hidden or (64 if large else 32)
        return cls(inputs, hidden if features else 0, features)

    def blocks(self, columns: int, copies: tuple[int, ...]) -> dict[str, Block]:
        def layer(spread: float, *shape: int) -> Block:
            return Block((*copies, *shape), spread, initial_spread=0.7)

        return {
            "ldr.weight1": layer(max(columns, 1) ** -0.5, self.inputs, self.hidden),
            "ldr.bias1": layer(0.5, self.hidden),
            "ldr.weight2": layer(max(self.hidden, 1) ** -0.5, self.hidden, self.features),
            "ldr.bias2": layer(0.3, self.features),
            "ldr.scales": Block((*copies, len(_LAYERS), 1), 1.0, optimisable=False),
            "ldr.relevance": Block((*copies, columns), 0.5, optimisable=False),
        }

    def weights(self, values: Weights, centres: Weights, columns: Tensor) -> Weights:
        """w ~ N(0, s^2 / fan-in) in each layer, times each column's relevance in the first."""
        weight1, bias1, weight2, bias2 = inverse_gamma_scale(values["ldr.scales"]).unbind(-2)
        weight1 = weight1 * values["ldr.relevance"].exp().index_select(-1, columns)
        scales = weight1.unsqueeze(-1), bias1, weight2.unsqueeze(-1), bias2
        return {name: values[name] * scale for name, scale in zip(_LAYERS, scales, strict=True)}

    def forward(
        self, weights: Weights, inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        if not self.features:
            return inputs.new_zeros(len(weights["head.mean"]), len(inputs), 0)
        # A CPU is faster on chunks whose hidden layer stays in its cache.
        rows = max(_CACHED_NUMBERS // weights["ldr.bias1"].numel(), 256)
        if not inputs.is_cpu or len(inputs) <= rows:
            return activations(weights, inputs).features
        return torch.cat([activations(weights, x).features for x in inputs.split(rows)], dim=1)

    def describe(self) -> str:
        return f"LDR {self.inputs}-{self.hidden}-{self.features}" if self.features else "no LDR"

    def to_json(self) -> None:
        return None
