"""Every task's head under every draw, packed, in chunks that are read only when needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference.gaussians import Heads
from ldr.nn.network import Network
from ldr.ragged.tasks import Indices

_CHUNK_BYTES = 1 << 24


class HeadSizes(NamedTuple):
    """How many numbers a task has under one draw."""

    size: int
    """The coordinates of a head's posterior, with any deviation and noise level."""
    point: int
    """Those of its linearisation point."""
    outputs: int
    """The task's heads."""

    @classmethod
    def of(cls, network: Network) -> "HeadSizes":
        """For this network's tasks."""
        size, likelihood = network.latent_size, network.likelihood
        point = network.head_size if size > network.head_size else 0
        return cls(size + likelihood.task_noise, point, likelihood.outputs)

    @property
    def numbers(self) -> int:
        """In all: each head's mean, the lower triangle of its factor, and its point."""
        return self.outputs * (self.size * (self.size + 3) // 2 + self.point)


def pack(heads: Heads, tasks: int) -> Tensor:
    """To float32 [tasks, draws, numbers], so that a task's heads are contiguous."""
    packed = torch.cat(heads, dim=-1) if heads.linearisation.numel() else heads.packed
    return packed.reshape(len(packed), tasks, -1).transpose(0, 1).float()


@dataclass(frozen=True, repr=False)
class HeadStore:
    """Each of the `chunks` returns the packed heads of `chunk_tasks` tasks, maybe from a file."""

    sizes: HeadSizes
    draws: int
    chunk_tasks: int
    chunks: list[Callable[[], Tensor]]

    @classmethod
    def holding(cls, network: Network, packed: Tensor) -> "HeadStore":
        """A store of heads that are in memory."""
        chunk_tasks = max(1, _CHUNK_BYTES // packed[0].nbytes)
        chunks: list[Callable[[], Tensor]] = [chunk.detach for chunk in packed.split(chunk_tasks)]
        return cls(HeadSizes.of(network), packed.shape[1], chunk_tasks, chunks)

    @property
    def tasks(self) -> int:
        """How many it holds."""
        return (len(self.chunks) - 1) * self.chunk_tasks + len(self._kept(len(self.chunks) - 1))

    def updated(self, tasks: Indices, packed: Tensor) -> "HeadStore":
        """A store with these heads set or appended. It shares the chunks that they do not touch."""
        chunks, (chunk, within) = list(self.chunks), np.divmod(tasks, self.chunk_tasks)
        for number in np.unique(chunk):
            here = chunk == number
            old = self._kept(int(number)) if number < len(self.chunks) else packed[:0]
            new = torch.cat([old, packed[: max(within[here].max() + 1 - len(old), 0)]])
            new[within[here]] = packed[here]
            chunks[number : number + 1] = [new.detach]
        return replace(self, chunks=chunks)

    def select(self, tasks: Indices) -> Heads:
        """These tasks' heads. The number -1 gets the prior."""
        size, point, outputs = self.sizes
        packed = np.empty((len(tasks), self.draws, self.sizes.numbers), np.float32)
        prior = np.r_[np.zeros(size), np.eye(size)[np.tril_indices(size)], np.zeros(point)]
        chunk, within = np.divmod(tasks, self.chunk_tasks)
        # Neighbours are mostly in one chunk, and are then copied straight into place.
        for start, end in pairwise([*np.flatnonzero(np.diff(chunk, prepend=-2)), len(tasks)]):
            if chunk[start] < 0:
                packed[start:end] = np.tile(prior, outputs)
            else:
                stored = self._kept(int(chunk[start])).numpy()
                stored.take(within[start:end], axis=0, out=packed[start:end], mode="clip")
        by_head = torch.from_numpy(packed).transpose(0, 1).unflatten(2, (outputs, -1)).flatten(1, 2)
        heads, points = by_head.split([len(prior) - point, point], -1)
        return Heads(heads, points.double())

    def _kept(self, number: int) -> Tensor:
        """A chunk that has been needed once stays in memory."""
        chunk = self.chunks[number]()
        self.chunks[number] = chunk.detach
        return chunk
