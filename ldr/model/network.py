"""The LDR, phi(x) = tanh(W2 tanh(W1 x + b1) + b2), and the features that the heads see."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.model.architecture import Architecture, Weights
from ldr.model.batch import Batch

_CACHED_NUMBERS = 1 << 18


class Activations(NamedTuple):
    inputs: Float[Tensor, "... d"]
    hidden: Float[Tensor, "... l"]
    features: Float[Tensor, "... k"]


def forward(weights: Weights, inputs: Float[Tensor, "... d"]) -> Activations:
    """Run every copy of the network. The weights' leading axes broadcast against the inputs'."""
    # In place, the widest tensor is allocated once, and under autocast it stays in bf16.
    hidden = (inputs @ weights["ldr.weight1"]).add_(weights["ldr.bias1"].unsqueeze(-2)).tanh_()
    features = torch.tanh(hidden @ weights["ldr.weight2"] + weights["ldr.bias2"].unsqueeze(-2))
    return Activations(inputs, hidden, features)


def by_task(flat: Float[Tensor, "c rows n"], batch: Batch) -> Float[Tensor, "c tasks m n"]:
    # The backward pass is twice as fast along the first axis.
    chosen = flat.transpose(0, 1).index_select(0, batch.index.flatten())
    return chosen.transpose(0, 1).unflatten(1, batch.index.shape)


def head_inputs(
    architecture: Architecture, weights: Weights, batch: Batch, training: bool = False
) -> Float[Tensor, "c tasks m a"]:
    """[phi(x), the direct inputs, 1] for every row of every task."""
    if architecture.sharing == "none":
        own = {k: w.index_select(1, batch.tasks) for k, w in weights.items() if k[:4] == "ldr."}
        inputs = by_task(batch.inputs[None], batch)
        return _with_one(_join(architecture, inputs, forward(own, inputs).features))
    return by_task(_with_one(row_features(architecture, weights, batch.inputs, training)), batch)


def row_features(
    architecture: Architecture,
    weights: Weights,
    inputs: Float[Tensor, "rows d"],
    training: bool = False,
) -> Float[Tensor, "c rows n"]:
    """[phi(x), the direct inputs] under a shared LDR."""
    if architecture.backbone:
        features = architecture.backbone(weights, inputs, training)
    elif architecture.features:
        features = _tanh_features(weights, inputs)
    else:
        features = inputs.new_zeros(len(weights["head.mean"]), len(inputs), 0)
    return _join(architecture, inputs, features)


def _tanh_features(weights: Weights, inputs: Tensor) -> Tensor:
    """A CPU is faster on pieces whose hidden layer stays in its cache."""
    rows = max(_CACHED_NUMBERS // weights["ldr.bias1"].numel(), 256)
    if not inputs.is_cpu or len(inputs) <= rows:
        return forward(weights, inputs).features
    return torch.cat([forward(weights, piece).features for piece in inputs.split(rows)], dim=1)


def _join(architecture: Architecture, inputs: Tensor, features: Tensor) -> Tensor:
    if not architecture.direct:
        return features
    direct = inputs[..., : architecture.direct].expand(*features.shape[:-1], -1)
    return torch.cat([features, direct], dim=-1)


def _with_one(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


def deviation_inputs(
    architecture: Architecture, weights: Weights, batch: Batch, anchor: Float[Tensor, "c tasks k"]
) -> Float[Tensor, "c tasks m n"]:
    """The Jacobian of anchor . phi(x) along a task's own deviation from the LDR (eq. 37).

    A covariance over all of a task's weights is too large to keep. So each layer deviates by
    [a, 1] v g', where a is the layer's input and g is the unit vector along which its outputs
    move this task's logit. These directions are orthonormal, so v has eq. 37's prior.
    """
    inputs, hidden, features = forward(weights, batch.inputs)
    inputs = by_task(inputs.expand(len(hidden), -1, -1), batch)
    hidden, features = by_task(hidden, batch), by_task(features, batch)
    backward = weights["ldr.weight2"].mT.unsqueeze(1)
    anchor = anchor.unsqueeze(-2)
    slope2 = anchor * (1 - features.square())
    slope1 = (slope2 @ backward) * (1 - hidden.square())
    layers = {1: (inputs, slope1, anchor @ backward), 2: (hidden, slope2, anchor)}
    columns = []
    for layer in architecture.deviating_layers:
        below, slope, direction = layers[layer]
        gain = slope @ torch.nn.functional.normalize(direction, dim=-1).mT
        columns += [gain * below, gain]
    return torch.cat(columns, dim=-1)
