"""How boosted trees see a row's task and its further groupings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ldr.evaluation.baselines.effects import Random
from ldr.evaluation.baselines.formulas import Formulas
from ldr.evaluation.baselines.rows import Array, Rows, places
from ldr.evaluation.baselines.screening import sloped_inputs, telling_inputs
from ldr.ragged.tasks import Indices

WIDEST = 256
_CHOSEN_INPUTS, _FOLDS = 64, 5
_BINS = 255  # the most values or categories that scikit-learn allows a column
_CATEGORIES, _MOST_COLUMNS, _ROWS_A_CATEGORY = _BINS - 1, 2, 30


class TreeInputs(NamedTuple):
    """Those of the training rows, and how to find other rows'."""

    train: Array
    encode: Callable[[Rows], Array]
    categories: int = 0
    """So many of the last columns are categorical."""

    def binned(self) -> "TreeInputs":
        """As numbers of bins, which scikit-learn is very slow to find for rows with weights."""
        edges = {}
        for number, column in enumerate(self.train.T):
            if len(np.unique(column)) > _BINS:
                edges[number] = np.quantile(column, np.arange(1, _BINS) / _BINS)

        def binned(inputs: Array) -> Array:
            inputs = inputs.copy()
            for number, own in edges.items():
                inputs[:, number] = np.searchsorted(own, inputs[:, number])
            return inputs

        return TreeInputs(binned(self.train), lambda x: binned(self.encode(x)), self.categories)


def tree_inputs(formulas: Formulas, train: Rows, task: bool, categories: bool) -> TreeInputs:
    """The inputs, a target encoding of each grouping, and perhaps its levels as `categories`.

    A tree cannot find the slopes of hundreds of small tasks, so the task has a second encoding
    with those. The `train` rows are in a random order.
    """
    chosen = telling_inputs(formulas, train, WIDEST if train.width <= WIDEST else _CHOSEN_INPUTS)
    sloped = sloped_inputs(formulas, train) if task else chosen[:0]

    def groupings(rows: Rows) -> list[Indices]:
        return [rows.owners] * task + rows.groups

    def encoded(rows: Rows) -> list[tuple[Indices, Array]]:
        plain = [(levels, np.zeros((len(rows), 0))) for levels in groupings(rows)]
        return plain + [(rows.owners, rows.columns(sloped))] * bool(len(sloped))

    def joined(rows: Rows, encodings: list[Array]) -> Array:
        codes = [_codes(*x) for x in zip(seen, columns, groupings(rows), strict=True)]
        return np.column_stack([rows.columns(chosen), np.ones(len(rows)), *encodings, *codes])

    def encode(rows: Rows) -> Array:
        pairs = zip(encodings, encoded(rows), strict=True)
        return joined(rows, [own.of(*given) for own, given in pairs])

    seen = [_seen(levels) for levels in groupings(train)]
    columns = [_columns(own, len(train)) * categories for own in seen]
    slopes = _unexplained(formulas, train, chosen)
    encodings = [
        _Encoding(Random(*given, formulas.unit(train)), *slopes) for given in encoded(train)
    ]
    inputs = joined(train, [own.cross_fitted for own in encodings])
    return TreeInputs(inputs, encode, sum(columns))


def has_categories(rows: Rows) -> bool:
    """Whether the task or a further grouping can be given as categories."""
    return any(_columns(_seen(levels), len(rows)) for levels in [rows.owners, *rows.groups])


class _Encoding:
    """What a row's level adds to its logits, by one Newton step of a ridge regression."""

    def __init__(self, term: Random, residual: Array, curvature: Array) -> None:
        self.term = term

        def effects(kept: Array | float) -> Array:
            found = []
            for rise, bend in zip(residual.T, curvature.T, strict=True):
                term.weigh(kept * bend)
                found.append(term.solve(term.transposed @ (kept * rise)))
            return np.column_stack(found)

        self.effects, self.cross_fitted = effects(1.0), np.empty_like(residual)
        """The training rows' leave out their own fold, or the trees would find labels in them."""
        for fold in range(_FOLDS):
            held = np.arange(len(residual)) % _FOLDS == fold
            self.cross_fitted[held] = term.design[held] @ effects(1.0 - held)

    def of(self, levels: Indices, inputs: Array) -> Array:
        return self.term.design_of(levels, inputs) @ self.effects


def _unexplained(formulas: Formulas, train: Rows, chosen: Indices) -> tuple[Array, Array]:
    """The residuals and curvatures at the base rate, less what shared slopes explain of them."""
    z = np.tile(formulas.base(train), (len(train), 1))
    inputs = np.c_[train.columns(chosen), np.ones(len(train))]
    residual, curvature = formulas.slopes(train, z, formulas.nuisance(train, z))
    for rise, bend in zip(residual.T, curvature.T, strict=True):
        precision = (inputs.T * bend) @ inputs + np.eye(inputs.shape[1]) / formulas.unit(train) ** 2
        rise -= bend * (inputs @ np.linalg.solve(precision, inputs.T @ rise))
    return residual, curvature


def _seen(levels: Indices) -> Indices:
    return np.unique(levels[levels >= 0])


def _columns(seen: Indices, rows: int) -> int:
    """How many columns of categories hold these levels. Too many or too small ones get none."""
    needed = -(-len(seen) // _CATEGORIES)
    return needed if needed <= _MOST_COLUMNS and rows >= _ROWS_A_CATEGORY * len(seen) else 0


def _codes(seen: Indices, columns: int, levels: Indices) -> Array:
    """A level is a category in one of the columns, and is zero in the others."""
    column, code = np.divmod(places(seen, levels)[:, None], _CATEGORIES)
    return np.where(column == np.arange(columns), code + 1.0, 0.0)
