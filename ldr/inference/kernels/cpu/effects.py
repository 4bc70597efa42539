"""`Effects.shift` at a position, with a hand-written backward pass."""

from typing import TYPE_CHECKING

import numpy as np

from ldr.inference.kernels.cpu.jit import kernel
from ldr.likelihoods.extras import group_key
from ldr.ragged.batch import Batch

if TYPE_CHECKING:
    from ldr.nn.grids import Grids
    from ldr.nn.prior import ModelPrior


class EffectsMap:
    """What the effects add to a batch's logits, and the way back from their gradient."""

    def __init__(self, prior: "ModelPrior", position: np.ndarray, batch: Batch) -> None:
        effects, self._position = prior.network.effects, position
        first, terms = prior.starts["effects.scales"], len(effects.sizes)
        self._scale_span = slice(first, first + terms)
        self._scale_spread = prior.spread.numpy()[self._scale_span]
        logs = self._scale_spread * position[:, self._scale_span]
        self._scales = np.exp(prior.centre.numpy()[self._scale_span] + logs)

        levels = [batch.extras[group_key(i)].numpy().ravel() for i in range(len(effects.levels))]
        inner = zip(effects.within, effects.inner.sizes, _cells(effects.inner, batch), strict=True)
        within = [levels[number] * size + cells for number, size, cells in inner]
        places = np.array([*_cells(effects.grids, batch), *levels, *within], np.int32)
        self._given = np.array([prior.starts[name] for name in effects.names]), places
        self.shift = np.zeros((len(position), *batch.index.shape), position.dtype)
        """[c, tasks, m]"""
        _forward(position, self._scales, *self._given, self.shift.reshape(len(position), -1))

    def backward(self, by_shift: np.ndarray, gradient: np.ndarray) -> None:
        """Adds to the `gradient` in the position, given that in the `shift`."""
        by_log_scale = np.zeros_like(self._scales)
        slopes = by_shift.reshape(len(gradient), -1)
        _backward(self._position, self._scales, *self._given, slopes, gradient, by_log_scale)
        gradient[:, self._scale_span] += by_log_scale * self._scale_spread


def _cells(grids: "Grids", batch: Batch) -> list[np.ndarray]:
    """For each grid, the cell of each of the batch's slots."""
    if not grids:
        return []
    inputs = batch.inputs.detach().numpy()
    cells, column = np.zeros((len(grids), len(inputs)), np.int32), np.empty_like(inputs[:, 0])
    _add_cells(inputs, *grids.splits, column, cells)
    return list(cells.take(batch.index.numpy().ravel(), axis=1))


@kernel
def _add_cells(
    inputs: np.ndarray,
    grids: np.ndarray,
    chosen: np.ndarray,
    thresholds: np.ndarray,
    strides: np.ndarray,
    column: np.ndarray,
    out: np.ndarray,
) -> None:
    """As `Grids.cells`. Each input is copied to the `column` once for all of its thresholds."""
    for split in range(len(grids)):
        if split == 0 or chosen[split] != chosen[split - 1]:
            for row in range(len(column)):
                column[row] = inputs[row, chosen[split]]
        cells, threshold, stride = out[grids[split]], thresholds[split], strides[split]
        for row in range(len(column)):
            cells[row] += stride * (column[row] > threshold)


@kernel
def _forward(
    position: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
) -> None:
    for c in range(len(position)):
        for term in range(len(starts)):
            whitened = position[c, starts[term] :]
            for row, place in enumerate(places[term]):
                if place >= 0:
                    out[c, row] += scales[c, term] * whitened[place]


@kernel
def _backward(
    position: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    by_shift: np.ndarray,
    gradient: np.ndarray,
    by_log_scale: np.ndarray,
) -> None:
    for c in range(len(position)):
        for term in range(len(starts)):
            whitened, out = position[c, starts[term] :], gradient[c, starts[term] :]
            total = 0.0
            for row, place in enumerate(places[term]):
                if place >= 0:
                    slope = scales[c, term] * by_shift[c, row]
                    out[place] += slope
                    total += slope * whitened[place]
            by_log_scale[c, term] = total
