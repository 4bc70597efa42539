"""One of the user's Datasets or DataLoaders, from which any of its rows can be read again."""

import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from tempfile import SpooledTemporaryFile
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

from ldr.data.io.items import Part, collate_unpadded, parts
from ldr.data.storage import scratch_folder
from ldr.errors import LDRError
from ldr.ragged.packing import Packing
from ldr.ragged.tasks import Indices

Visit = tuple[int, ...]
"""Seeds the random numbers of a read."""

FIRST_VISIT: Visit = ()

_BATCH_ROWS, _PROBED_ROWS = 256, 16
_SPOOL_IN_MEMORY = 1 << 23
_WHOLE = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_OPTIONS = (
    "num_workers",
    "worker_init_fn",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Source(ABC):
    """It is gone through once at the start, which finds the rows' tasks, labels and shapes."""

    def __init__(self, task: str | None) -> None:
        self.task, self.what = task, _described(task)
        self.starts_workers = False
        """Whether every read does."""

    @abstractmethod
    def read(self, places: Indices, visit: Visit) -> list[Part]:
        """The rows at these places among its `tasks` and `labels`, in that order."""

    def _survey(self, found: Iterable[Part]) -> None:
        tasks, labels, packings = [], [], dict[str, Packing]()
        for part in found:
            tasks.append(part.tasks)
            labels.append(part.labels)
            packings.setdefault(repr(part.packing), part.packing)
        self.packings = list(packings.values())
        self.tasks, self.labels = (np.concatenate(x or [np.zeros(0)]) for x in (tasks, labels))
        self.dtype = part.fields[0].dtype if packings else np.dtype(bool)

    def _alone(self, loader: DataLoader, **rows: Any) -> list[Part]:
        """A few rows, one by one. Batches hide their padding if each has a row of full length."""
        found: list[Part] = []
        if loader.batch_size and loader.collate_fn is not collate_unpadded:
            with suppress(LDRError):  # the collation may need more than one row
                one_by_one = _like(loader, batch_size=1, **rows)
                found = list(islice(parts(one_by_one, self.task, self.what), _PROBED_ROWS))
        self.packings += [part.packing for part in found]
        return found

    def _changed(self) -> LDRError:
        return LDRError(
            f"{self.what} has other rows than when it was first read, and each task must keep its "
            "number of rows. Pass read_once=True to TaskDataModule.from_datasets to keep the first."
        )


class Kept(Source):
    """In memory."""

    def __init__(self, loader: DataLoader, task: str | None) -> None:
        super().__init__(task)
        self.parts = list(parts(loader, task, self.what))
        self._survey(self.parts)
        self._starts = np.cumsum([0, *(len(part.labels) for part in self.parts)])

    def read(self, places: Indices, visit: Visit) -> list[Part]:
        numbers = self._starts.searchsorted(places, "right") - 1
        runs = _runs(numbers)
        return [self.parts[numbers[x[0]]].take(places[x] - self._starts[numbers[x]]) for x in runs]


class Indexed(Source):
    """A data set that can be indexed, through a loader with the user's workers and collation."""

    def __init__(self, loader: DataLoader, task: str | None) -> None:
        super().__init__(task)
        self._indices, self._size = list(loader.sampler), loader.batch_size or 1
        self.starts_workers = loader.num_workers > 0 and not loader.persistent_workers
        self._batches = _batched(self._indices, self._size)
        self._loader = _like(loader, batch_sampler=self._batches)
        self._survey(parts(self._loader, task, self.what))
        self.in_order = len(self.labels) == len(self._indices)
        """False if the collation drops or sorts items, so that a row is not known by its index."""
        alone = self._alone(loader, sampler=self._indices[:_PROBED_ROWS])
        for part, own, label in zip(alone, self.tasks, self.labels, strict=False):
            self.in_order &= (own, str(label)) == (part.tasks[0], str(part.labels[0]))

    def read(self, places: Indices, visit: Visit) -> list[Part]:
        """No batch mixes tasks, so a row is padded alike whichever tasks share its step."""
        by_task = ([self._indices[i] for i in places[run]] for run in _runs(self.tasks[places]))
        self._batches[:] = [batch for own in by_task for batch in _batched(own, self._size)]
        found = list(parts(self._loader, self.task, self.what))
        if not np.array_equal(np.concatenate([part.tasks for part in found]), self.tasks[places]):
            raise self._changed()
        return found


class Stream(Source):
    """Rows that only come in turn. A pass through them is written to a file, and read from that."""

    def __init__(self, loader: DataLoader, task: str | None) -> None:
        super().__init__(task)
        self._loader, self._spool, self._visit = loader, _Spool(), FIRST_VISIT
        self._survey(self._spool.written(parts(loader, task, self.what)))
        self._places = np.arange(len(self.labels))
        self._drained = next(parts(loader, task, self.what), None) is None
        self._alone(loader, sampler=None if _is_iterable(loader) else loader.sampler)
        self.release()

    def read(self, places: Indices, visit: Visit) -> list[Part]:
        if not (self._drained or (self._spool and visit == self._visit)):
            self._refill(visit)
        return self._spool.read(self._places[places])

    def release(self) -> None:
        """Let go of its last pass, unless it can make no other."""
        if not self._drained:
            self._spool = _Spool()

    def _refill(self, visit: Visit) -> None:
        """The rows may come in another order, so they are matched by their tasks and labels."""
        spool = _Spool()
        with seeded(visit, self.what):
            for _ in spool.written(parts(self._loader, self.task, self.what)):
                pass
        tasks, labels = (np.concatenate(x or [np.zeros(0)]) for x in (spool.tasks, spool.labels))
        first, now = np.lexsort((self.labels, self.tasks)), np.lexsort((labels, tasks))
        if not np.array_equal(self.tasks[first], tasks[now]):
            raise self._changed()
        self._spool, self._visit, self._places[first] = spool, visit, now


class _Spool:
    """Rows in a temporary file that has no name."""

    def __init__(self) -> None:
        self.tasks: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []
        self._offsets: list[int] = []

    def __len__(self) -> int:
        return len(self._offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is empty, and is filled when it is needed."""
        return _Spool, ()

    def written(self, found: Iterable[Part]) -> Iterator[Part]:
        self._file = SpooledTemporaryFile(_SPOOL_IN_MEMORY, dir=str(scratch_folder()))  # noqa: SIM115
        for part in found:
            for row in zip(part.tasks, part.labels, *part.fields, strict=True):
                self._offsets.append(self._file.tell())
                pickle.dump(row, self._file, pickle.HIGHEST_PROTOCOL)
            self.tasks.append(part.tasks)
            self.labels.append(part.labels)
            self._packing = part.packing
            yield part

    def read(self, places: Indices) -> list[Part]:
        found = []
        rows = map(self._row, places)
        for _, alike in groupby(rows, lambda row: [field.shape for field in row[2:]]):
            tasks, labels, *fields = map(np.stack, zip(*alike, strict=True))
            found.append(Part(self._packing.shaped_as(fields), tuple(fields), tasks, labels))
        return found

    def _row(self, place: int) -> tuple[Any, ...]:
        self._file.seek(self._offsets[place])
        return pickle.load(self._file)


def source_of(sample: Any, task: str | None, keep: bool) -> Source:
    """Plain tensors are kept in memory whatever `keep` says, since no read could differ."""
    what = _described(task)
    if not isinstance(sample, data.Dataset | DataLoader | list):
        raise LDRError(f"{what} must be a Dataset or a DataLoader; got {type(sample).__name__}.")
    loader = _whole(
        sample if isinstance(sample, DataLoader) else DataLoader(cast(data.Dataset, sample))
    )
    with seeded(FIRST_VISIT, what):
        if keep or (loader.collate_fn is collate_unpadded and _is_plain(loader.dataset)):
            return Kept(loader, task)
        if loader.batch_size and not _is_iterable(loader):
            indexed = Indexed(loader, task)
            if indexed.in_order:
                return indexed
    with seeded(FIRST_VISIT, what):
        return Stream(loader, task)


@contextmanager
def seeded(visit: Visit, what: str) -> Iterator[None]:
    """The global generators of torch, NumPy and Python, which workers are seeded from."""
    seed = int(np.random.SeedSequence([*what.encode(), *visit]).generate_state(1)[0])
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002


def _described(task: str | None) -> str:
    return "The data" if task is None else f"The data of task {task!r}"


def _is_iterable(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def _is_plain(dataset: Any) -> bool:
    """Not a subclass, which may transform its rows."""
    if type(dataset) is data.Subset:
        return _is_plain(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return all(map(_is_plain, dataset.datasets))
    return type(dataset) in (data.TensorDataset, list)


def _whole(loader: DataLoader) -> DataLoader:
    """One of each row once: shuffling, resampling, sharding and `drop_last` are about batches."""
    batching: Any = loader.batch_sampler
    if type(batching) is not data.BatchSampler:  # it makes its own batches
        return loader
    whole = _is_iterable(loader) or isinstance(batching.sampler, _WHOLE)
    # Only workers and a user's collation can tell one batch size from another.
    any_size = loader.collate_fn is default_collate and not loader.num_workers
    size = _BATCH_ROWS if any_size else batching.batch_size
    return _like(loader, batch_size=size, sampler=None if whole else sorted(batching.sampler))


def _like(loader: DataLoader, **batching: Any) -> DataLoader:
    options = {name: getattr(loader, name) for name in _OPTIONS}
    collate = collate_unpadded if loader.collate_fn is default_collate else loader.collate_fn
    return DataLoader(loader.dataset, collate_fn=collate, **options, **batching)


def _batched(indices: list[Any], size: int) -> list[list[Any]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _runs(values: np.ndarray) -> list[Indices]:
    """The places of each stretch of equal values."""
    return np.split(np.arange(len(values)), np.flatnonzero(values[1:] != values[:-1]) + 1)
