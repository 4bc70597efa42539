"""`ModelPrior.weights` for the shared tanh network, with a hand-written backward pass.

Its arrays are so small that autograd would spend fifty times as long on bookkeeping.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.network import Parameters

if TYPE_CHECKING:
    from ldr.nn.prior import ModelPrior


class _Starts(NamedTuple):
    """Where each block of the position begins, or -1 if the prior has no such block."""

    weight1: int
    weight2: int
    """Each layer's biases follow its weights."""
    layer_scales: int
    relevance: int
    mean: int
    mean_scales: int
    scales: int
    group_scales: int
    coupling: int
    coupling_scale: int


_BLOCKS = (
    *("ldr.weight1", "ldr.weight2", "ldr.scales", "ldr.relevance", "head.mean"),
    *("head.mean_scales", "head.scales", "head.group_scales", "head.coupling"),
    "head.coupling_scale",
)
_KNOWN = {*_BLOCKS, "ldr.bias1", "ldr.bias2"}


class PriorMap:
    """The weights at one position, and the way back from their gradient."""

    def __init__(self, prior: "ModelPrior", position: np.ndarray) -> None:
        self._priors, self._starts = prior.head.priors, prior.starts
        own = {name for name in prior.starts if not name.startswith("effects.")}
        assert own <= {*_KNOWN, *self._priors}, "a block would get no gradient"
        shape, self._spread = prior.network.encoder, prior.spread.numpy()
        starts = _Starts(*(prior.starts.get(name, -1) for name in _BLOCKS))
        values = prior.centre.numpy() + self._spread * position
        self._given = values, starts, prior.columns.numpy(), prior.head.groups.numpy()
        chains, size, dtype = len(position), len(prior.head.groups), position.dtype
        self.parameters = Parameters(
            layer1=np.empty((chains, shape.inputs + 1, shape.hidden), dtype),
            layer2=np.empty((chains, shape.hidden + 1, shape.features), dtype),
            mean=np.empty((chains, size), dtype),
            factor=np.zeros((chains, size, size), dtype),
        )
        _forward(*self._given, float(prior.head.intercept), self.parameters)
        self.diagonal = starts.coupling < 0
        self.likelihood_parameters = {
            name: np.exp(values[:, self._place(name)]) + own.floor
            for name, own in self._priors.items()
        }

    def backward(self, gradient: Parameters, by_parameter: dict[str, np.ndarray]) -> np.ndarray:
        """The gradient with respect to the position, given that in the `likelihood_parameters`."""
        values = self._given[0]
        by_value = np.zeros_like(values)
        _backward(*self._given, self.parameters, gradient, by_value)
        for name, slope in by_parameter.items():
            by_value[:, self._place(name)] = slope * np.exp(values[:, self._place(name)])
        return by_value * self._spread

    def _place(self, name: str) -> int | slice:
        start, median = self._starts[name], self._priors[name].median
        return slice(start, start + len(median)) if isinstance(median, tuple) else start


@helper
def _inverse_gamma_scale(z: float) -> tuple[float, float]:
    """s with s^2 = log(2) / -log Phi(z), and the derivative of log s."""
    tail = 0.5 * math.erfc(abs(z) / math.sqrt(2))
    cdf, log_cdf = (tail, math.log(tail)) if z < 0 else (1 - tail, math.log1p(-tail))
    density = math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return math.sqrt(-math.log(2) / log_cdf), -0.5 * density / (cdf * log_cdf)


@helper
def _row_scale(
    z: np.ndarray, at: _Starts, columns: np.ndarray, layer: int, row: int, rows: int
) -> tuple[float, int, float, int]:
    """What multiplies a row of a layer's matrix, and the coordinates that it comes from.

    Returns the scale; the place of the layer's scale, and the logarithm's derivative in that; and
    the place of the row's relevance, or -1.
    """
    bias = row == rows - 1
    place = at.layer_scales + 2 * layer + bias
    scale, slope = _inverse_gamma_scale(z[place])
    if layer or bias:
        return scale, place, slope, -1
    relevance = at.relevance + columns[row]
    return scale * math.exp(z[relevance]), place, slope, relevance


@helper
def _row_length(z: np.ndarray, at: _Starts, row: int) -> tuple[float, float, int]:
    """Of a row of the unit triangular factor: its length, its entries' scale, and their start."""
    if at.coupling < 0:
        return 1.0, 0.0, -1
    scale, start, square = math.exp(z[at.coupling_scale]), at.coupling + row * (row - 1) // 2, 1.0
    for k in range(row):
        square += (scale * z[start + k]) * (scale * z[start + k])
    return math.sqrt(square), scale, start


@kernel
def _forward(
    values: np.ndarray,
    at: _Starts,
    columns: np.ndarray,
    groups: np.ndarray,
    intercept: float,
    out: Parameters,
) -> None:
    for c in range(len(values)):
        z = values[c]
        for layer in range(2):
            matrix, start = (out.layer2[c], at.weight2) if layer else (out.layer1[c], at.weight1)
            rows, width = matrix.shape
            for row in range(rows):
                scale = _row_scale(z, at, columns, layer, row, rows)[0]
                for k in range(width):
                    matrix[row, k] = scale * z[start + row * width + k]

        for i in range(len(groups)):
            out.mean[c, i] = z[at.mean + i] * math.exp(z[at.mean_scales + groups[i]])
            length, coupling, start = _row_length(z, at, i)
            scale = math.exp(z[at.scales + i] + z[at.group_scales + groups[i]]) / length
            out.factor[c, i, i] = scale
            for k in range(i if start >= 0 else 0):
                out.factor[c, i, k] = scale * coupling * z[start + k]
        out.mean[c, len(groups) - 1] += intercept


@kernel
def _backward(
    values: np.ndarray,
    at: _Starts,
    columns: np.ndarray,
    groups: np.ndarray,
    weights: Parameters,
    gradient: Parameters,
    by_value: np.ndarray,
) -> None:
    """Adds to `by_value`. The derivative in a scale's logarithm is gradient . weights."""
    for c in range(len(values)):
        z, out = values[c], by_value[c]
        for layer in range(2):
            slopes, start = (
                (gradient.layer2[c], at.weight2) if layer else (gradient.layer1[c], at.weight1)
            )
            rows, width = slopes.shape
            for row in range(rows):
                scale, place, slope, relevance = _row_scale(z, at, columns, layer, row, rows)
                by_log_scale = 0.0
                for k in range(width):
                    i = start + row * width + k
                    out[i] = scale * slopes[row, k]
                    by_log_scale += out[i] * z[i]
                out[place] += slope * by_log_scale
                if relevance >= 0:
                    out[relevance] += by_log_scale

        for i in range(len(groups)):
            out[at.mean + i] = gradient.mean[c, i] * math.exp(z[at.mean_scales + groups[i]])
            out[at.mean_scales + groups[i]] += out[at.mean + i] * z[at.mean + i]
            by_log_scale = 0.0
            for k in range(i + 1):
                by_log_scale += gradient.factor[c, i, k] * weights.factor[c, i, k]
            out[at.scales + i] = by_log_scale
            out[at.group_scales + groups[i]] += by_log_scale
            length, coupling, start = _row_length(z, at, i)
            for k in range(i if start >= 0 else 0):
                entry = coupling * z[start + k]
                by_entry = gradient.factor[c, i, k] * weights.factor[c, i, i]
                by_entry -= by_log_scale * entry / (length * length)
                out[start + k] = by_entry * coupling
                out[at.coupling_scale] += by_entry * entry
