"""What a user's loader yields: batches of inputs, with their labels and perhaps their tasks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, default_collate

from ldr.data.io.arrays import as_array
from ldr.errors import LDRError
from ldr.ragged.packing import Fields, Packing

_LABEL_KEYS = ("label", "labels")


class Part(NamedTuple):
    """Rows whose inputs have one shape."""

    packing: Packing
    fields: Fields
    tasks: NDArray[np.str_]
    labels: NDArray
    """NaN where there is none."""

    def take(self, rows: NDArray[np.int64]) -> "Part":
        """Some of them."""
        fields = tuple(field[rows] for field in self.fields)
        return Part(self.packing, fields, self.tasks[rows], self.labels[rows])


class _Apart(list):
    """Batches of one row each."""


def collate_unpadded(items: list[Any]) -> Any:
    """torch's default, which cannot stack rows of different shapes. Those are kept apart."""
    try:
        return default_collate(items)
    except RuntimeError:
        return _Apart(default_collate([item]) for item in items)


def parts(loader: DataLoader, task: str | None, what: str) -> Iterator[Part]:
    """One pass through a loader of this `task`. Without one, its rows may name their own."""
    batches = iter(loader)
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except (RuntimeError, TypeError) as error:
            raise LDRError(
                f"{what} cannot be read, or cannot be put into batches: {error}"
            ) from error
        for each in batch if isinstance(batch, _Apart) else [batch]:
            yield _part(each, task, what)


def _part(batch: Any, task: str | None, what: str) -> Part:
    inputs, tasks, labels = _roles(batch, task is None, what)
    if not isinstance(inputs, Mapping | list | tuple):
        inputs = as_array(inputs, what)
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    try:
        packing = Packing.of(inputs)
    except TypeError as error:
        raise LDRError(
            f"{what} must have inputs that are a tensor, or a dict or a tuple of tensors, but "
            f"{error}. Leave that out, or make it a tensor in the loader's collate_fn."
        ) from error
    fields = packing.fields(inputs)
    if len(rows := {len(field) for field in fields}) != 1:
        raise LDRError(f"{what} must have tensors with one entry for each row on their first axis.")
    (count,) = rows
    tasks = [task or "0"] * count if tasks is None else tasks
    labels = _column(np.full(count, np.nan) if labels is None else labels, count, "label", what)
    labels = labels.astype(int) if labels.dtype == bool else labels
    return Part(packing, fields, _column(tasks, count, "task", what).astype(str), labels)


def _roles(batch: Any, lone: bool, what: str) -> tuple[Any, Any, Any]:
    """Its inputs, its tasks and its labels."""
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        labels = [inputs.pop(key) for key in _LABEL_KEYS if key in inputs]
        if len(labels) > 1 or ("task" in inputs and not lone):
            surplus = "both 'label' and 'labels'" if labels[1:] else "a 'task' besides its own"
            raise LDRError(f"{what} has {surplus}. Leave one out.")
        tasks = inputs.pop("task", None)
        return inputs, tasks, labels[0] if labels else None
    match batch if isinstance(batch, list | tuple) else [batch]:
        case [inputs]:
            return inputs, None, None
        case [inputs, labels]:
            return inputs, None, labels
        case [inputs, tasks, labels] if lone:
            return inputs, tasks, labels
    forms = "(inputs, task, label)" if lone else "(inputs, label)"
    raise LDRError(f"{what} must yield {forms}, with several inputs in a dict or a tuple.")


def _column(values: Any, rows: int, name: str, what: str) -> NDArray:
    column = as_array(values, what)
    if column.size != rows:
        raise LDRError(f"{what} must have one {name} a row; got the shape {list(column.shape)}.")
    return column.ravel().copy()  # a worker's tensor holds a file open for as long as it lives
