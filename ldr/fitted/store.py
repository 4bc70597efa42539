"""Every task's head under every draw, packed, in chunks that are read only when needed."""

from collections.abc import Callable, Sequence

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
    rows, columns = torch.tril_indices(*heads.factor.shape[-2:], device=heads.factor.device)
    parts = [heads.mean, heads.factor[..., rows, columns], heads.anchor]
    return torch.cat(parts, dim=-1).transpose(0, 1).float()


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
        """These tasks' heads in float64. The number -1 gets the prior."""
        sizes = packed_sizes(self.architecture)
        rows, columns = torch.tril_indices(sizes[0], sizes[0])
        packed = torch.zeros(len(tasks), self.draws, sum(sizes), dtype=torch.float64)
        mean, triangle, anchor = packed.transpose(0, 1).split(sizes, dim=-1)
        triangle[..., rows == columns] = 1
        chunk, within = np.divmod(tasks, self.chunk_tasks)
        for number in np.unique(chunk[tasks >= 0]):
            here = chunk == number
            packed[here] = self.chunks[number]()[within[here]].double()
        factor = mean.new_zeros(*mean.shape, sizes[0])
        factor[..., rows, columns] = triangle
        return Heads(mean, factor, anchor)
