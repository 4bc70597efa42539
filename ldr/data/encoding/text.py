"""A column of free text as inputs: the principal components of its embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.encoding.embedder import UNIT
from ldr.data.encoding.numeric import Array
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.table import Table

_VARIANCE = 12.0  # of all the components together, where a column of numbers has one
_MOST_COMPONENTS = 384
_ROUNDING = 1.0  # a variance that the embeddings' rounding alone stays below
_CHUNK_TEXTS = 1 << 15


@dataclass(frozen=True)
class Text:
    """A flag if it can be missing; then the components, the greatest first, on one scale.

    Heads see a prefix of the inputs, and this rotation makes that the most telling one. Embeddings,
    `centre` and `axes` are whole numbers, so their products are exact on every machine.
    """

    name: str
    encoder: Pretrained
    centre: list[int]
    axes: list[list[int]] = field(repr=False)
    scale: float
    missing: float
    """The share of training rows without a text."""

    @property
    def width(self) -> int:
        """How many inputs it makes."""
        return bool(self.missing) + len(self.axes)

    @classmethod
    def fit(cls, table: Table, column: str, encoder: Pretrained) -> "Text | str":
        """From the distinct training texts; or the reason for leaving the column out."""
        cells = table.words(column)
        texts = cells[cells != ""].unique().tolist()
        if not texts:
            return "empty"
        mean, variances, axes = _principal_components(encoder, texts)
        kept = np.flatnonzero(variances > _ROUNDING)[:_MOST_COMPONENTS]
        if not len(kept) and (cells != "").all():
            return "constant"
        axes = (UNIT * axes[kept]).round().astype(int)
        scale = np.float32(UNIT * np.sqrt(variances[kept].sum() / _VARIANCE) or 1)
        centre, missing = mean.round().astype(int).tolist(), float((cells == "").mean())
        return cls(column, encoder, centre, axes.tolist(), float(scale), missing)

    def encode(self, table: Table, column: str, out: NDArray[np.float32]) -> None:
        """Fill `out`. A missing text is an average one."""
        cells = table.words(column)
        codes, texts = pd.factorize(cells.mask(cells == ""))
        axes, flags = np.reshape(self.axes, (-1, len(self.centre))), int(bool(self.missing))
        out[:, :flags] = 0.5 * ((codes < 0) - self.missing)[:, None]  # as for a number
        out[codes < 0, flags:] = 0
        for start, embeddings in _embedded(self.encoder, texts.tolist()):
            components = (embeddings - self.centre) @ axes.T / self.scale
            rows = (codes >= start) & (codes < start + len(components))
            out[rows, flags:] = components.astype(np.float32)[codes[rows] - start]


def _principal_components(encoder: Pretrained, texts: list[str]) -> tuple[Array, Array, Array]:
    """The embeddings' mean; and the variances, greatest first, with a row for the axis of each."""
    sums = [(x.sum(0), x.T @ x) for _, x in _embedded(encoder, texts)]
    mean, moments = (np.sum(parts, 0) / len(texts) for parts in zip(*sums, strict=True))
    variances, axes = np.linalg.eigh(moments - np.outer(mean, mean))
    axes *= np.copysign(1, axes.max(0) + axes.min(0))  # or LAPACK would choose the signs
    return mean, variances[::-1], axes.T[::-1]


def _embedded(encoder: Pretrained, texts: list[str]) -> Iterator[tuple[int, Array]]:
    """A chunk at a time, with the place of its first text."""
    for start in range(0, len(texts), _CHUNK_TEXTS):
        yield start, encoder.load()(texts[start : start + _CHUNK_TEXTS]).astype(np.float64)
