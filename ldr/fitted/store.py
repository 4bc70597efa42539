"""Every task's head under every draw, packed, in chunks that are read only when needed."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ldr.data.tasks import Indices
from ldr.inference.heads import Heads
from ldr.model.architecture import Architecture

_CHUNK_BYTES = 1 << 24


def packed_sizes(architecture: Architecture) -> list[int]:
    """A head's numbers: its mean, the lower triangle of its factor, and its anchor."""
    size = architecture.latent_size
    anchor = architecture.head_size if architecture.sharing == "soft" else 0
    return [size, size * (size + 1) // 2, anchor]


def pack(heads: Heads) -> Tensor:
    """To float32 [tasks, draws, numbers], so that a task's heads are contiguous."""
    packed = torch.cat(heads, dim=-1) if heads.anchor.numel() else heads.packed
    return packed.transpose(0, 1).float()


class HeadStore:
    def __init__(
        self,
        architecture: Architecture,
        draws: int,
        chunk_tasks: int,
        chunks: Sequence[Callable[[], Tensor]],
    ) -> None:
        self.architecture, self.draws = architecture, draws
        self.chunk_tasks, self.chunks = chunk_tasks, chunks

    @classmethod
    def holding(cls, architecture: Architecture, packed: Tensor) -> "HeadStore":
        chunk_tasks = max(1, _CHUNK_BYTES // packed[0].nbytes)
        chunks = [chunk.detach for chunk in packed.split(chunk_tasks)]
        return cls(architecture, packed.shape[1], chunk_tasks, chunks)

    def updated(self, tasks: Indices, packed: Tensor) -> "HeadStore":
        """A store with these heads set or appended. It shares the chunks that they do not touch."""
        chunks, (chunk, within) = list(self.chunks), np.divmod(tasks, self.chunk_tasks)
        for number in np.unique(chunk):
            here = chunk == number
            old = chunks[number]() if number < len(chunks) else packed[:0]
            new = torch.cat([old, packed[: max(within[here].max() + 1 - len(old), 0)]])
            new[within[here]] = packed[here]
            chunks[number : number + 1] = [new.detach]
        return HeadStore(self.architecture, self.draws, self.chunk_tasks, chunks)

    def select(self, tasks: Indices) -> Heads:
        """These tasks' heads. The number -1 gets the prior."""
        size, triangle, anchor = packed_sizes(self.architecture)
        packed = np.empty((len(tasks), self.draws, size + triangle + anchor), np.float32)
        prior = np.r_[np.zeros(size), np.eye(size)[np.tril_indices(size)], np.zeros(anchor)]
        chunk, within = np.divmod(tasks, self.chunk_tasks)
        # Neighbours are mostly in one chunk, and are then copied straight into place.
        for start, end in pairwise([*np.flatnonzero(np.diff(chunk, prepend=-2)), len(tasks)]):
            if chunk[start] < 0:
                packed[start:end] = prior
            else:
                stored = self.chunks[chunk[start]]().numpy()
                stored.take(within[start:end], axis=0, out=packed[start:end], mode="clip")
        heads, anchors = (
            torch.from_numpy(packed).transpose(0, 1).split([size + triangle, anchor], -1)
        )
        return Heads(heads, anchors.double())
