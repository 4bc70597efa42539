"""The forward search for grids that explain a pilot's residuals.

Cheap scores propose a few grids of different kinds. The pilot then gives each one's Bayes factor,
from which the nats that it takes to describe the grid are deducted, so that noise finds none.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ldr.data.screening.columns import Column, binned
from ldr.data.screening.pilot import Array, Pilot
from ldr.nn.grids import Grid, Grids
from ldr.ragged.tasks import Indices

COLUMNS, RESOLUTIONS = 40, (8, 32)
"""How many of the candidates are searched, and in how many bins."""

_BINNED_COLUMNS, _PAIRS, _RULE_SPLITS = 256, 48, 4
_ROUNDS_A_GRID = 2
_LEAST_GAIN, _LEAST_GAIN_A_ROW = 5.0, 3e-4

_Split = tuple[int, int]
"""The number of a column, and the place of one of its thresholds."""


class _Proposal(NamedTuple):
    axes: tuple[Column, ...]
    cost: float
    """The nats that it takes to say which grid this is."""

    @property
    def cells(self) -> Indices:
        cells, stride = np.zeros_like(self.axes[0].bins), 1
        for column in self.axes:
            cells, stride = cells + stride * column.bins, stride * column.axis.bins
        return cells

    @property
    def grid(self) -> Grid:
        return tuple(column.axis for column in self.axes)


def candidates(pilot: Pilot, cuttable: list[tuple[int, ...]]) -> list[Column]:
    """The columns that show the most alone, the best first."""

    def strength(column: Column) -> float:
        linear = pilot.linear_evidence[list(column.axis.inputs)].max()
        found = max(pilot.rough_gain(column.coarse(RESOLUTIONS[-1]).bins), linear, 0)
        return found + math.log(column.axis.bins)  # more bins leave more to interactions

    if len(cuttable) > _BINNED_COLUMNS:
        cuttable = sorted(cuttable, key=lambda own: -pilot.linear_evidence[list(own)].max())
    columns = [binned(pilot.inputs, places) for places in cuttable[:_BINNED_COLUMNS]]
    return sorted((x for x in columns if x.axis.thresholds), key=strength, reverse=True)


def least_gain(pilot: Pilot) -> float:
    """What a grid must gain to be worth its time."""
    return max(_LEAST_GAIN, _LEAST_GAIN_A_ROW * len(pilot.inputs))


def find_grids(pilot: Pilot, columns: list[Column], most: int) -> Grids:
    """At most so many, the best first. They are added to the pilot."""
    if not columns:
        return Grids()
    search, found = _Search(pilot, columns), list[Grid]()
    for _ in range(_ROUNDS_A_GRID * most):
        proposals = {x.grid: x for x in search.proposals() if x.grid not in found}.values()
        gains = [(pilot.gain(x.cells) - x.cost, x) for x in proposals]
        gain, best = max(gains, key=lambda pair: pair[0], default=(0.0, None))
        if not (best and gain > least_gain(pilot)):
            break
        # What a smooth interaction explains better is left to the LDR.
        ordered = [column.axis.inputs[0] for column in best.axes if column.ordered]
        if pilot.add_interaction(ordered, gain):
            continue
        found.append(best.grid)
        if len(found) == most:
            break
        pilot.add(best.cells)
    return Grids(tuple(found))


class _Search:
    """Among the columns and the pairs that look most promising at first."""

    def __init__(self, pilot: Pilot, columns: list[Column]) -> None:
        self._pilot, self._naming = pilot, math.log(len(columns))
        self._columns = columns[:COLUMNS]
        self._coarse = {most: [x.coarse(most) for x in self._columns] for most in RESOLUTIONS}
        coarsest = self._coarse[RESOLUTIONS[0]]
        alone = [max(self._pilot.rough_gain(column.bins), 0) for column in coarsest]

        def interaction(pair: tuple[int, int]) -> float:
            cells = _Proposal(tuple(coarsest[i] for i in pair), 0.0).cells
            return self._pilot.rough_gain(cells) - sum(alone[i] for i in pair)

        pairs = combinations(range(len(coarsest)), 2)
        self._pairs = sorted(pairs, key=interaction, reverse=True)[:_PAIRS]

    def proposals(self) -> Iterator[_Proposal]:
        """The best column and the best pair at each resolution, and rules of a few thresholds."""
        pairs = self._pairs
        for columns in self._coarse.values():
            yield _Proposal(
                (max(columns, key=lambda x: self._pilot.rough_gain(x.bins)),), self._naming
            )
            if pairs:
                grids = (_Proposal((columns[i], columns[j]), 2 * self._naming) for i, j in pairs)
                yield max(grids, key=lambda x: self._pilot.rough_gain(x.cells))
        yield from self._rules([])
        if corner := max(map(self._corner, pairs), default=None):
            yield from self._rules([corner[1]])

    def _corner(self, pair: tuple[int, int]) -> tuple[float, _Split]:
        """The score of two columns' best quadrants, and the first column's split among those.

        An interaction need not show in either column alone.
        """
        first, second = (self._coarse[RESOLUTIONS[0]][i] for i in pair)
        shape = first.axis.bins, second.axis.bins
        sums = self._pilot.sums(first.bins * shape[1] + second.bins, math.prod(shape))
        halves = _halves(sums.reshape(2, -1, *shape), second.ordered)  # [.., first, side, split]
        quadrants = _halves(np.moveaxis(halves, 2, -1), first.ordered)
        scores = self._pilot.evidence(quadrants, (-4, -2)).max(0)
        fine, best = self._columns[pair[0]], int(scores.argmax())
        part = 1 if first.ordered else 0
        return float(scores[best]), (pair[0], fine.axis[part].index(first.axis[part][best]))

    def _rules(self, splits: list[_Split]) -> Iterator[_Proposal]:
        """Grow a rule for as long as a further split interacts with it."""
        everywhere = range(len(self._columns))
        alone = [self._split_scores(self._cells([]), number).clip(0) for number in everywhere]

        def best(splits: list[_Split], among: Iterable[int]) -> tuple[float, _Split]:
            cells, found = self._cells(splits), []
            for number in among:
                scores = self._split_scores(cells, number) - alone[number] * bool(splits)
                found.append((scores.max() - self._cost(number), (number, int(scores.argmax()))))
            return max(found)

        while len(splits) < _RULE_SPLITS:
            score, split = best(splits, everywhere)
            if score < self._pilot.rough_gain(self._cells(splits)):
                return
            splits = [*splits, split]
            if len(splits) > 1:  # the first may lie elsewhere, now that the others are known
                splits = [*splits[1:], best(splits[1:], [splits[0][0]])[1]]
            yield self._rule(splits)

    def _split_scores(self, cells: Indices, number: int) -> Array:
        """Of these cells, each halved at each of a column's thresholds."""
        column, count = self._columns[number], int(cells.max()) + 1
        sums = self._pilot.sums(cells * column.axis.bins + column.bins, count * column.axis.bins)
        halves = _halves(sums.reshape(2, -1, count, column.axis.bins), column.ordered)
        return self._pilot.evidence(halves, (-3, -2))

    def _cost(self, number: int) -> float:
        """Of a split of this column."""
        return self._naming + math.log(len(self._columns[number].axis.thresholds))

    def _cells(self, splits: list[_Split]) -> Indices:
        return self._rule(splits).cells if splits else np.zeros(len(self._pilot.inputs), np.int64)

    def _rule(self, splits: list[_Split]) -> _Proposal:
        axes = (
            self._columns[number].cut(np.unique([place for n, place in splits if n == number]))
            for number in sorted({number for number, _ in splits})
        )
        return _Proposal(tuple(axes), sum(self._cost(number) for number, _ in splits))


def _halves(sums: Array, ordered: bool) -> Array:
    """From sums by bin [..., bins] to those on each side of each split [..., 2, splits]."""
    inside = sums.cumsum(-1)[..., :-1] if ordered else sums[..., 1:]
    return np.stack([inside, sums.sum(-1, keepdims=True) - inside], -2)
