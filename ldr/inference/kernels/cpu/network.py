"""The tanh network and the heads' whitening, forward and backward, on rows that lie in lanes.

Each layer's input ends in a one, and its matrix in the biases.
"""

import math
from typing import NamedTuple

import numpy as np

from ldr.inference.kernels.cpu.algebra import multiply
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Vectors, total, vectors, zero


class Parameters(NamedTuple):
    """The shared weights of some chains or draws, or a gradient with respect to them."""

    layer1: np.ndarray
    """[c, d + 1, l]"""
    layer2: np.ndarray
    """[c, l + 1, k]"""
    mean: np.ndarray
    """[c, a]"""
    factor: np.ndarray
    """[c, a, a]"""


class Activations(NamedTuple):
    """Arrays of vectors."""

    inputs: np.ndarray
    """[rows, d + 1]"""
    hidden: np.ndarray
    """[c, rows, l + 1]"""
    features: np.ndarray
    """[c, rows, a]: phi, the direct inputs, and one."""
    offset: np.ndarray
    """[c, rows]"""
    design: np.ndarray
    """[c, rows, a]"""
    direct: np.ndarray
    """The places of the direct inputs, as plain numbers."""


@helper
def _layer(out: Vectors, inputs: Vectors, matrix: np.ndarray) -> None:
    """Fills as many columns as the matrix has, and puts a one in the last."""
    width = matrix.shape[1]
    multiply(out[:, :width], inputs, matrix.T)
    for j in range(len(out)):
        for k in range(width):
            out[j, k] = math.tanh(out[j, k])
        out[j, out.shape[1] - 1] = 1.0


@kernel
def forward(parameters: Parameters, diagonal: bool, activations: Activations) -> None:
    """From the inputs, all the other activations. A `diagonal` factor saves a product."""
    for copy in range(len(parameters.mean)):
        propagate(parameters, copy, diagonal, activations, copy)


@helper
def propagate(
    parameters: Parameters, copy: int, diagonal: bool, activations: Activations, slot: int
) -> None:
    """One copy of the weights, into one slot on the activations' leading axis."""
    inputs = vectors(activations.inputs)
    hidden, features = vectors(activations.hidden)[slot], vectors(activations.features)[slot]
    offset, design = vectors(activations.offset)[slot], vectors(activations.design)[slot]
    mean, factor = parameters.mean[copy], parameters.factor[copy]
    learned, size = parameters.layer2.shape[2], len(mean)
    for j in range(len(inputs)):
        inputs[j, inputs.shape[1] - 1] = 1.0
    _layer(hidden, inputs, parameters.layer1[copy])
    _layer(features, hidden, parameters.layer2[copy])
    for j in range(len(inputs)):
        for k, place in enumerate(activations.direct):
            features[j, learned + k] = inputs[j, place]
        logit = zero(features)
        for k in range(size):
            logit += features[j, k] * mean[k]
            design[j, k] = features[j, k] * factor[k, k]
        offset[j] = logit
    if not diagonal:
        multiply(design[:, :], features, factor.T)


@helper
def _through_tanh(slope: Vectors, outputs: Vectors) -> None:
    for j in range(len(slope)):
        for k in range(slope.shape[1]):
            slope[j, k] *= 1.0 - outputs[j, k] * outputs[j, k]


@kernel
def backward(
    parameters: Parameters,
    diagonal: bool,
    activations: Activations,
    upstream: tuple[np.ndarray, np.ndarray, np.ndarray],
    scratch: np.ndarray,
    gradient: Parameters,
) -> None:
    """Writes the `gradient` of a weighted sum of evidences. It overwrites the activations.

    Args:
        upstream: The gradients in the offset and the design, and the weight of each row's task.
        scratch: Vectors [rows, l + 1].
    """
    inputs, weight = vectors(activations.inputs), vectors(upstream[2])
    for copy in range(len(parameters.mean)):
        hidden, features = vectors(activations.hidden)[copy], vectors(activations.features)[copy]
        by_offset, by_design = vectors(activations.offset)[copy], vectors(activations.design)[copy]
        mean, factor = parameters.mean[copy], parameters.factor[copy]
        layer2, size = parameters.layer2[copy], len(mean)
        width, learned = len(layer2) - 1, layer2.shape[1]
        for j in range(len(inputs)):
            by_offset[j] = weight[j] * vectors(upstream[0])[copy, j]
            for k in range(size):
                by_design[j, k] = weight[j] * vectors(upstream[1])[copy, j, k]

        for k in range(size):
            by_mean = by_scale = zero(features)
            for j in range(len(inputs)):
                by_mean += features[j, k] * by_offset[j]
                by_scale += features[j, k] * by_design[j, k]
            gradient.mean[copy, k], gradient.factor[copy, k, k] = total(by_mean), total(by_scale)
        if not diagonal:
            multiply(gradient.factor[copy], features.T, by_design.T)

        # The factor is lower triangular, so column k is free once it has been used.
        for j in range(len(inputs)):
            for k in range(learned - 1, -1, -1):
                slope = by_offset[j] * mean[k]
                for i in range(k if diagonal else 0, k + 1):
                    slope += by_design[j, i] * factor[k, i]
                by_design[j, k] = slope
        by_features, by_hidden = by_design[:, :learned], vectors(scratch)[:, :width]
        _through_tanh(by_features, features)
        multiply(gradient.layer2[copy], hidden.T, by_features.T)
        multiply(by_hidden, by_features, layer2)
        _through_tanh(by_hidden, hidden)
        multiply(gradient.layer1[copy], inputs.T, by_hidden.T)
