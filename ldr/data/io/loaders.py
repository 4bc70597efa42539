"""The user's own torch Datasets and DataLoaders as a table, whose inputs stay where they are."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from ldr.data.io.arrays import INPUTS, from_arrays
from ldr.data.io.items import Part
from ldr.data.io.sources import FIRST_VISIT, Kept, Source, Stream, Visit, seeded, source_of
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.ragged.packing import Packing
from ldr.ragged.tasks import Indices

log = logging.getLogger(__name__)

Sample = Dataset | DataLoader
Samples = Sample | Mapping[Any, Sample] | list[Sample] | tuple[Sample, ...]
"""By task id. A list's ids are its positions. A lone sample's rows name their tasks, or are 0."""

_OPEN_STREAMS = 3


class LoadedRows:
    """Stands in a table for the array of inputs, and reads the rows that it is asked for."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources, self._open = sources, list[Stream]()
        self._starts = np.cumsum([0, *(len(source.labels) for source in sources)])
        self.tasks = np.concatenate([source.tasks for source in sources])
        self.labels = np.concatenate([source.labels for source in sources])
        self.streamed = not all(isinstance(source, Kept) for source in sources)
        self.packing, self.variation = _common_packing(sources)
        self.plain = self.packing.container == "tensor" and not self.packing.ragged
        """Whether its rows are those of one array."""
        row = self.packing.shapes[0] if self.plain else [self.packing.width]
        self.shape = len(self.labels), *row
        self.dtype = np.result_type(*(source.dtype for source in sources))

    def read(
        self, rows: Indices, visit: Visit, packing: Packing | None
    ) -> tuple[NDArray, NDArray | None]:
        """Their inputs, in a `packing` or as a plain array; and their labels, if changed."""
        if not (packing or self.plain):
            raise LDRError(
                f"The data's inputs are {self.packing.describe()}, but the model was trained on "
                "one tensor of one shape."
            )
        numbers = self._starts.searchsorted(rows, "right") - 1
        order = np.lexsort((rows, self.tasks[rows], numbers))
        ordered, numbers = rows[order], numbers[order]
        found: list[Part] = []
        with seeded((*visit, int(rows.min())), ""):
            for number in np.unique(numbers):
                places = ordered[numbers == number] - self._starts[number]
                found += self._read(self._sources[number], places, visit, packing or self.packing)
        fields = [part.fields for part in found]
        inputs = packing.pack(fields) if packing else np.concatenate([x for (x,) in fields])
        labels, back = np.concatenate([part.labels for part in found]), order.argsort()
        same = np.array_equal(labels[back], self.labels[rows], labels.dtype.kind == "f")
        return inputs[back], None if same else labels[back]

    def labelled_as_first(self, rows: Indices, packing: Packing | None = None) -> NDArray:
        """`read`, for a caller that has the table's labels."""
        inputs, labels = self.read(rows, FIRST_VISIT, packing)
        if labels is not None:
            raise LDRError(
                "The data's labels change from one read to the next, so its rows cannot be scored. "
                "Give it without the augmentation that changes them."
            )
        return inputs

    __getitem__ = labelled_as_first

    def _read(self, source: Source, places: Indices, visit: Visit, packing: Packing) -> list[Part]:
        found = source.read(places, visit)
        if isinstance(source, Stream):
            self._open = [*(other for other in self._open if other is not source), source]
            if len(self._open) > _OPEN_STREAMS:
                self._open.pop(0).release()
        if odd := next((part for part in found if not packing.accepts(part.packing)), None):
            raise LDRError(
                f"{source.what} has inputs that are {odd.packing.describe()}, but the model takes "
                f"{packing.describe()}."
            )
        return found


def is_samples(given: Any) -> bool:
    """Whether it is a Dataset or a DataLoader, or several of them."""
    several = given.values() if isinstance(given, Mapping) else given
    several = several if isinstance(given, Mapping | list | tuple) else [given]
    return any(isinstance(sample, Sample) for sample in several)


def read_samples(splits: Mapping[str, Samples | None], read_once: bool = False) -> Table:
    """Go through every sample, for its tasks and labels. With `read_once` its inputs are kept."""
    named = [
        (split, source_of(sample, task, read_once))
        for split, samples in splits.items()
        for task, sample in _by_task(samples).items()
    ]
    named = [(split, source) for split, source in named if len(source.labels)]
    if not named:
        raise LDRError("The data sets have no rows.")
    names, sources = zip(*named, strict=True)
    if any(split == "train" and source.starts_workers for split, source in named):
        log.warning(
            "A loader's workers are started anew in every step. It is faster with "
            "persistent_workers=True, with no workers, or with from_datasets(..., read_once=True)."
        )
    rows = LoadedRows(list(sources))
    columns = {"task": rows.tasks, "split": np.repeat(names, [len(x.labels) for x in sources])}
    table = from_arrays(columns | {"label": rows.labels}, "the data")
    inputs: Any = rows
    if rows.plain and not rows.streamed:
        inputs = np.concatenate([part.fields[0] for source in sources for part in source.parts])
    return replace(table, arrays={INPUTS: inputs})


def _by_task(samples: Samples | None) -> Mapping[str | None, Any]:
    if isinstance(samples, list | tuple):
        samples = dict(enumerate(samples))
    if isinstance(samples, Mapping):
        return {str(task): sample for task, sample in samples.items()}
    return {} if samples is None else {None: samples}


def _common_packing(sources: list[Source]) -> tuple[Packing, str]:
    """And, if it is ragged, a phrase that shows why."""
    first, variation = sources[0].packings[0], ""
    for source in sources:
        for other in source.packings:
            if first.accepts(other):
                continue
            shown = [
                f"{'one row' if each.task is None else f'task {each.task!r}'} has {x.describe()}"
                for each, x in ((sources[0], first), (source, other))
            ]
            if not replace(first, ragged=True).accepts(other):
                raise LDRError(f"Every row's inputs must have one form, but {' and '.join(shown)}.")
            variation = variation or " and ".join(shown)
    return replace(first, ragged=bool(variation)), variation
