"""Baxter's (n, m)-sample, with any m for each task, stored without padding."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.model.batch import Batch

Indices = NDArray[np.int64]

_MOST_CONTRASTS, _FEWEST_OTHERS = 1 << 19, 128
_HASHED_NUMBERS = 1 << 22


@dataclass(frozen=True)
class Tasks:
    """Task i owns the examples `order[offsets[i]:offsets[i + 1]]`, each of which has a label."""

    inputs: Tensor
    labels: Tensor
    order: Indices
    offsets: Indices
    rows: Indices | None = None
    """Each example's row of `inputs`, where tasks share rows. Otherwise example j has row j."""

    @classmethod
    def group(
        cls, inputs: Tensor, labels: Tensor, task: Indices, count: int, rows: Indices | None = None
    ) -> "Tasks":
        """Group examples by their task's number. Tasks may be left without any."""
        offsets = np.concatenate([[0], np.bincount(task, minlength=count).cumsum()])
        return cls(inputs, labels, np.argsort(task, kind="stable"), offsets, rows)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Indices:
        """The task of each example in `order`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def overlap(self) -> float:
        """How many examples share a row, on average."""
        return max(len(self.order) / max(len(self.inputs), 1), 1.0)

    @property
    def contrasts(self) -> int:
        """The most rows that `against_rest` sets a class against."""
        return max(_MOST_CONTRASTS // max(int(np.count_nonzero(self.lengths)), 1), _FEWEST_OTHERS)

    def rows_of(self, examples: Indices) -> Indices:
        return examples if self.rows is None else self.rows[examples]

    def to(self, device: torch.device) -> "Tasks":
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))

    def first(self, counts: Indices) -> "Tasks":
        """Only the first so many examples of each task."""
        owners = self.owners
        kept = np.arange(len(owners)) - self.offsets[owners] < counts[owners]
        offsets = np.concatenate([[0], np.minimum(self.lengths, counts).cumsum()])
        return replace(self, order=self.order[kept], offsets=offsets)

    def against_rest(self) -> "Tasks":
        """From the rows of each class, a binary task for each: its own rows against the others.

        Where that would be too many examples, the others are one sample that all classes share.
        """
        rows, owners = self.rows_of(self.order), self.owners
        classes = np.flatnonzero(self.lengths)
        pool = np.sort(np.random.default_rng(0).permutation(len(rows))[: self.contrasts])
        task, other = np.nonzero(classes[:, None] != owners[pool])
        labels = (torch.arange(len(rows) + len(other)) < len(rows)).to(self.labels)
        tasks, sources = np.r_[owners, classes[task]], np.r_[rows, rows[pool[other]]]
        return Tasks.group(self.inputs, labels, tasks, len(self), sources)

    def batch(
        self,
        tasks: Indices,
        width: int | None = None,
        weight: float = 1.0,
        rng: np.random.Generator | None = None,
    ) -> tuple[Batch, Indices]:
        """The batch of these tasks, and its examples' numbers, task after task.

        A task with more than `width` rows gives a fresh random subset, and weighs more to match.
        """
        starts = self.offsets[tasks]
        lengths = self.offsets[tasks + 1] - starts
        width = width or max(int(lengths.max()), 1)
        mask = np.arange(width) < lengths[:, None]
        within = np.tile(np.arange(width), (len(tasks), 1))
        if (long := lengths > width).any():
            assert rng is not None, "subsampling needs a generator"
            within[long] = self._subsample(starts[long], lengths[long], width, rng)
        examples = self.order[(starts[:, None] + within)[mask]]
        slots = np.maximum(mask.cumsum().reshape(mask.shape) - 1, 0)
        rows, index = examples, slots
        if self.rows is not None:
            rows, places = np.unique(self.rows[examples], return_inverse=True)
            index = places[slots]

        def send(array: NDArray, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.from_numpy(array).to(dtype).to(self.inputs.device, non_blocking=True)

        real = send(mask, self.labels.dtype)
        batch = Batch(
            inputs=self.inputs.index_select(0, send(rows)),
            index=send(index),
            labels=self.labels.take(send(examples[slots])) * real,
            mask=real,
            weight=send(weight * np.maximum(lengths / width, 1), self.labels.dtype),
            tasks=send(tasks),
        )
        return batch, examples

    def _subsample(
        self, starts: Indices, lengths: Indices, width: int, rng: np.random.Generator
    ) -> list[Indices]:
        if self.rows is None:
            return [rng.choice(length, width, replace=False) for length in lengths]
        # One random ranking of the rows serves every task, so that they choose the same ones.
        salt = rng.integers(1 << 63, dtype=np.uint64)
        rows = (self.rows[self.order[i : i + n]] for i, n in zip(starts, lengths, strict=True))
        return [_scramble(own.view(np.uint64) + salt).argpartition(width)[:width] for own in rows]

    def digests(self) -> Indices:
        """A 64-bit fingerprint of each task's examples. Digests add when examples are pooled."""
        width = self.inputs.shape[1]
        columns = _scramble(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
        chunks = self.inputs.split(_HASHED_NUMBERS // max(width, 1))
        rows = np.concatenate([_bits(chunk) @ columns for chunk in chunks])
        hashes = _scramble(_bits(self.labels)[self.order] + np.uint64(1))
        hashes = _scramble(hashes + _scramble(rows[self.rows_of(self.order)]))
        totals = np.concatenate([np.zeros(1, np.uint64), hashes.cumsum()])
        return np.diff(totals[self.offsets]).view(np.int64)


def _bits(values: Tensor) -> NDArray[np.uint64]:
    return (values.cpu().float() + 0.0).numpy().view(np.uint32).astype(np.uint64)  # -0.0 is 0.0


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Saved digests depend on it, so it cannot come from a library."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
