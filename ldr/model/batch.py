"""The one batch type, used by training, the final pass and prediction."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Batch(NamedTuple):
    """Tasks of similar length. The LDR runs on `inputs`, which holds no padding."""

    inputs: Float[Tensor, "rows d"]
    index: Int[Tensor, "tasks m"]  # type: ignore[assignment]  # hides tuple.index
    """Each task's rows of `inputs`. Padding points at any valid row."""
    labels: Float[Tensor, "tasks m"]
    mask: Float[Tensor, "tasks m"]
    """One for a row, zero for padding."""
    weight: Float[Tensor, " tasks"]
    """Makes the weighted sum over this batch an unbiased estimate of the sum over all tasks."""
    tasks: Int[Tensor, " tasks"]
    """Each task's number in the data set."""

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Batch":
        """Move every field, and cast those that are floating point."""
        # A non-blocking copy to the host would be read before it has arrived.
        early = torch.device(device).type != "cpu"
        return Batch(*(x.to(device, dtype if x.is_floating_point() else None, early) for x in self))
