"""The user's own torch Datasets and DataLoaders, one for each task, as a table."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from ldr.data.io.arrays import INPUTS, as_array, from_arrays
from ldr.data.table import Table
from ldr.errors import LDRError

Sample = Dataset | DataLoader
Samples = Sample | Mapping[Any, Sample] | list[Sample] | tuple[Sample, ...]
"""By task id. A list's ids are its positions, and a lone sample's is 0."""

_BATCH_ROWS = 256


def read_samples(splits: Mapping[str, Samples | None]) -> Table:
    """Read every sample whole. An item is (inputs, label), or inputs alone if it has no label."""
    parts = [
        (split, str(task), *batch)
        for split, samples in splits.items()
        for task, sample in _by_task(samples).items()
        for batch in _batches(sample, f"The data of task {str(task)!r}")
    ]
    if not parts:
        raise LDRError("The data sets have no rows.")
    names, tasks, inputs, labels = zip(*parts, strict=True)
    for task, x in zip(tasks, inputs, strict=True):
        if x.shape[1:] != inputs[0].shape[1:]:
            raise LDRError(
                f"Every row's inputs must have one shape, but task {tasks[0]!r} has "
                f"{list(inputs[0].shape[1:])} and task {task!r} has {list(x.shape[1:])}."
            )
    sizes = [len(x) for x in inputs]
    arrays = {"task": np.repeat(tasks, sizes), "split": np.repeat(names, sizes)}
    arrays |= {INPUTS: np.concatenate(inputs), "label": np.concatenate(labels)}
    return from_arrays(arrays, "the data")


def _by_task(samples: Samples | None) -> Mapping[Any, Any]:
    if samples is None or isinstance(samples, Mapping):
        return samples or {}
    return dict(enumerate(samples if isinstance(samples, list | tuple) else [samples]))


def _batches(sample: Any, what: str) -> Iterator[tuple[NDArray, NDArray]]:
    if not isinstance(sample, Dataset | DataLoader | list):
        raise LDRError(f"{what} must be a Dataset or a DataLoader; got {type(sample).__name__}.")
    batches = iter(_whole(sample))
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except (RuntimeError, TypeError) as error:
            raise LDRError(f"{what} cannot be put into batches: {error}") from error
        parts = batch if isinstance(batch, list | tuple) else [batch]
        if len(parts) > 2 or any(isinstance(part, Mapping | list) for part in parts):
            raise LDRError(f"{what} must yield (inputs, label), with the inputs in one tensor.")
        inputs = as_array(parts[0], what)
        labels = as_array(parts[1], what) if len(parts) == 2 else np.full(len(inputs), np.nan)
        if labels.size != len(inputs):
            raise LDRError(f"{what} must have one label a row; got the shape {list(labels.shape)}.")
        labels = labels.astype(int) if labels.dtype == bool else labels
        yield inputs if inputs.ndim > 1 else inputs[:, None], labels.ravel()


def _whole(sample: Any) -> DataLoader:
    """A loader of each row once: shuffling, resampling and `drop_last` are about batches."""
    if not isinstance(sample, DataLoader):
        return DataLoader(sample, _BATCH_ROWS)
    if sample.batch_size is None:  # it makes its own batches
        return sample
    whole = isinstance(sample.dataset, IterableDataset) or isinstance(
        sample.sampler, RandomSampler | WeightedRandomSampler
    )
    return DataLoader(
        sample.dataset,
        sample.batch_size,
        sampler=None if whole else sorted(sample.sampler),
        num_workers=sample.num_workers,
        collate_fn=sample.collate_fn,
        worker_init_fn=sample.worker_init_fn,
    )
