"""Every task's head under every draw, packed, in chunks that are read only when needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference.gaussians import Heads
from ldr.nn.network import Network
from ldr.patched import PatchedArray
from ldr.ragged.batch import send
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

    def updated(self, tasks: Indices, packed: np.ndarray) -> "HeadStore":
        """A store with these heads set or appended. It shares all the others with this one."""
        chunks, (chunk, within) = list(self.chunks), np.divmod(tasks, self.chunk_tasks)
        for number in sorted(set(chunk.tolist())):
            here, is_new = chunk == number, number >= len(self.chunks)
            old = PatchedArray(packed[:0]) if is_new else self._kept(number)
            chunks[number : number + 1] = [_InMemory(old.updated(within[here], packed[here]))]
        return replace(self, chunks=chunks)

    def packed(self, tasks: Indices) -> np.ndarray:
        """[tasks, draws, numbers]: these tasks' heads. The number -1 gets the prior."""
        packed = np.empty((len(tasks), self.draws, self.sizes.numbers), np.float32)
        chunks, within = np.divmod(tasks, self.chunk_tasks)
        # Neighbours are mostly in one chunk, and are then copied straight into place.
        end = 0
        for chunk, run in groupby(chunks.tolist()):
            start, end = end, end + len(list(run))
            if chunk < 0:
                packed[start:end] = _prior(self.sizes)
            else:
                self._kept(chunk).take(within[start:end], packed[start:end])
        return packed

    def select(self, tasks: Indices, device: torch.device | str = "cpu") -> Heads:
        """The same as `packed`, as the solvers take them."""
        _, point, outputs = self.sizes
        numbers = self.sizes.numbers // outputs
        by_head = send(torch.from_numpy(self.packed(tasks)), device).transpose(0, 1)
        by_head = by_head.reshape(self.draws, len(tasks) * outputs, numbers)
        heads, points = by_head.split_with_sizes([numbers - point, point], -1)
        return Heads(heads, points.double())

    def _kept(self, number: int) -> PatchedArray:
        """A chunk that has been needed once stays in memory."""
        if not isinstance(chunk := self.chunks[number], _InMemory):
            chunk = self.chunks[number] = _InMemory(PatchedArray(chunk().numpy()))
        return chunk.heads


@dataclass(frozen=True)
class _InMemory:
    heads: PatchedArray

    def __call__(self) -> Tensor:
        return torch.from_numpy(self.heads.whole())


@cache
def _prior(sizes: HeadSizes) -> np.ndarray:
    """The packed heads of a task with no rows."""
    size, point, outputs = sizes
    head = np.r_[np.zeros(size), np.eye(size)[np.tril_indices(size)], np.zeros(point)]
    return np.tile(head, outputs)
