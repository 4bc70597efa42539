"""Baxter's (n, m)-sample, with any m for each task, stored without padding."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.model.batch import Batch

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tasks:
    """Task i owns the rows `order[offsets[i]:offsets[i + 1]]` of `inputs` and `labels`."""

    inputs: Tensor
    labels: Tensor
    order: Indices
    offsets: Indices

    @classmethod
    def group(cls, inputs: Tensor, labels: Tensor, task: Indices, count: int) -> "Tasks":
        """Group rows by their task's number. Tasks may be left without rows."""
        offsets = np.concatenate([[0], np.bincount(task, minlength=count).cumsum()])
        return cls(inputs, labels, np.argsort(task, kind="stable"), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    def to(self, device: torch.device) -> "Tasks":
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))

    def batch(
        self,
        tasks: Indices,
        width: int | None = None,
        weight: float = 1.0,
        rng: np.random.Generator | None = None,
    ) -> tuple[Batch, Indices]:
        """The batch of these tasks, and the source of each of its rows.

        A task with more than `width` rows gives a fresh random subset, and weighs more to match.
        """
        starts = self.offsets[tasks]
        lengths = self.offsets[tasks + 1] - starts
        width = width or max(int(lengths.max()), 1)
        mask = np.arange(width) < lengths[:, None]
        within = np.tile(np.arange(width), (len(tasks), 1))
        for long in np.flatnonzero(lengths > width):
            assert rng is not None, "subsampling needs a generator"
            within[long] = rng.choice(lengths[long], width, replace=False)
        rows = self.order[(starts[:, None] + within)[mask]]
        index = np.maximum(mask.cumsum().reshape(mask.shape) - 1, 0)
        weights = weight * np.maximum(lengths / width, 1)

        def send(array: NDArray, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.from_numpy(array).to(dtype).to(self.inputs.device, non_blocking=True)

        chosen, slots, real = send(rows), send(index), send(mask, self.labels.dtype)
        batch = Batch(
            inputs=self.inputs.index_select(0, chosen),
            index=slots,
            labels=self.labels.index_select(0, chosen).take(slots) * real,
            mask=real,
            weight=send(weights, self.labels.dtype),
            tasks=send(tasks),
        )
        return batch, rows

    def digests(self) -> Indices:
        """A 64-bit fingerprint of each task's rows that ignores their order."""
        inputs, labels = self.inputs.cpu().float().numpy(), self.labels.cpu().float().numpy()
        hashes = _scramble(labels.view(np.uint32) + np.uint64(1))
        for column in inputs.view(np.uint32).T:
            hashes = _scramble(hashes + column)
        totals = np.concatenate([np.zeros(1, np.uint64), hashes[self.order].cumsum()])
        return np.diff(totals[self.offsets]).view(np.int64)


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Saved digests depend on it, so it cannot come from a library."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
