"""The choices that are made for one data set, each once."""

from itertools import accumulate

import numpy as np
import torch

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.text import Text
from ldr.data.schema import Schema
from ldr.data.screening import direct
from ldr.data.screening.columns import cuttable
from ldr.data.screening.inner import find_inner_grids
from ldr.data.screening.pilot import Pilot
from ldr.data.screening.search import candidates, find_grids
from ldr.nn.effects import Effects
from ldr.ragged.streamed import StreamedTasks
from ldr.ragged.tasks import Tasks


class Screen:
    """It sees the training rows alone, and draws on no seed of the run's."""

    def __init__(self, schema: Schema, train: Tasks) -> None:
        self._schema, self._train = schema, train
        self._effects: dict[int, Effects] = {}
        self._direct: dict[int, list[int]] = {}

    @property
    def possible(self) -> bool:
        """Whether the tasks have labels of their own, and inputs that are plain and at hand."""
        schema = self._schema
        plain = not isinstance(self._train, StreamedTasks) and all(
            type(feature) is ArrayInput and len(feature.shape) <= 1 and not feature.integer
            for feature in schema.features
            if isinstance(feature, ArrayInput)
        )
        return plain and not schema.layout.exclusive

    def effects(self, most: int) -> Effects:
        """The groupings, and up to so many of the grids that the rows give evidence for."""
        if most not in self._effects:
            pilot, levels = self._pilot(), self._schema.level_counts
            columns = candidates(pilot, cuttable(self._schema))
            grids = find_grids(pilot, columns, most)
            # More cells than rows would cost much, and nearly all of them would be empty.
            room = [len(self._train.order) // count for count in levels]
            # Where a row has several labels, they would vouch for a cell that has only that row.
            left = 0 if self._schema.layout.shares_rows else most - len(grids)
            inner = find_inner_grids(pilot, columns, room, left)
            self._effects[most] = Effects(grids, levels, *inner)
        return self._effects[most]

    def scales(self, effects: Effects) -> list[float]:
        """A rough estimate for each term."""
        pilot, groups = self._pilot(), len(effects.levels)
        inputs = torch.from_numpy(pilot.inputs)
        for cells in effects.grids.cells(inputs).T:
            pilot.add(cells.numpy())
        for number, cells in zip(effects.within, effects.inner.cells(inputs).T, strict=True):
            pilot.add(pilot.within(number, cells.numpy()))
        found, last = pilot.scales(), groups + len(effects.grids)
        return found[groups:last] + found[:groups] + found[last:]

    def direct_inputs(self, most: int, takes_indices: bool) -> tuple[int, ...]:
        """The places of at most so many. The heads see a feature's inputs together or not at all.

        They never see indices. A text's components are in order of size, and fill the room left.
        """
        whole, texts, start = list[range](), list[int](), 0
        for feature in self._schema.features:
            own = range(start, start := start + feature.width)
            indices = takes_indices and isinstance(feature, ArrayInput) and feature.integer
            if isinstance(feature, Text):
                texts += own
            elif len(own) <= most and not indices:
                whole.append(own)
        if sum(map(len, whole)) > most and self.possible:
            if most not in self._direct:
                self._direct[most] = direct.choose(self._pilot(), whole, most)
            chosen = self._direct[most]
        else:
            ends = accumulate(map(len, whole))
            chosen = [i for own, end in zip(whole, ends, strict=True) if end <= most for i in own]
        return tuple(sorted((chosen + texts)[:most]))

    def _pilot(self) -> Pilot:
        with np.errstate(all="ignore"):
            return Pilot(self._train, self._schema.likelihood)
