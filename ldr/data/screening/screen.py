"""The choices that are made for one data set, each once."""

from itertools import accumulate

import numpy as np
import torch

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.text import Text
from ldr.data.schema import Schema
from ldr.data.screening import direct
from ldr.data.screening.columns import cuttable
from ldr.data.screening.pilot import Pilot
from ldr.data.screening.search import find_grids
from ldr.nn.grids import Grids
from ldr.ragged.streamed import StreamedTasks
from ldr.ragged.tasks import Tasks


class Screen:
    """It sees the training rows alone, and draws on no seed of the run's."""

    def __init__(self, schema: Schema, train: Tasks) -> None:
        self._schema, self._train = schema, train
        self._grids: dict[int, Grids] = {}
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

    def grids(self, most: int) -> Grids:
        """Those that the rows give evidence for, up to so many."""
        if most not in self._grids:
            columns = cuttable(self._schema)
            self._grids[most] = find_grids(self._pilot(), columns, most) if columns else Grids()
        return self._grids[most]

    def scales(self, grids: Grids) -> list[float]:
        """Rough estimates, of these grids' effects and then of the groupings'."""
        pilot, groups = self._pilot(), len(self._schema.groups)
        for cells in grids.cells(torch.from_numpy(pilot.inputs)).T if grids else ():
            pilot.add(cells.numpy())
        found = pilot.scales()
        return found[groups:] + found[:groups]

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
