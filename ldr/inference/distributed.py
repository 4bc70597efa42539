"""The processes that train one model. Each takes other tasks, and all hold the same weights."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed
from torch import Tensor

T = TypeVar("T")

_MESSAGE_NUMBERS = 1 << 24


class DistributedContext(NamedTuple):
    """This process's rank among `size`, and the collective operations between them."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    """Where the process group wants its tensors."""

    def share(self, work: Sequence[T]) -> Sequence[T]:
        """This rank's part of the work."""
        return work[self.rank :: self.size]

    def sum_(self, tensor: Tensor) -> Tensor:
        """In place, and to the same bits on every rank. Every rank must call it."""
        for part in tensor.view(-1).split(_MESSAGE_NUMBERS) if self.size > 1 else ():
            message = part.to(self.device)
            torch.distributed.all_reduce(message)
            part.copy_(message)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's, in order."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def mean(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Of each tensor, in one message."""
        flat = self.sum_(torch.cat([x.flatten().to(tensors[0].dtype) for x in tensors])) / self.size
        parts = flat.split([x.numel() for x in tensors])
        return [part.view_as(x) for part, x in zip(parts, tensors, strict=True)]


SINGLE_PROCESS = DistributedContext()
