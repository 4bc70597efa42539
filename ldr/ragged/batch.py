"""The one batch type, used by training, the final pass and prediction."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.likelihoods.extras import NO_EXTRAS, Extras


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
    extras: Extras = NO_EXTRAS
    """Each is [tasks, m]. Padding repeats those of any row."""

    @property
    def row_weights(self) -> Float[Tensor, "tasks m"]:
        """The `mask`, times any weights that the rows have."""
        weight = self.extras.get("weight")
        return self.mask if weight is None else self.mask * weight.to(self.mask.dtype)

    @classmethod
    def unlabelled(cls, inputs: Tensor, index: Tensor, tasks: Tensor) -> "Batch":
        """Rows to predict, with no padding."""
        ones = inputs.new_ones(index.shape)
        return cls(inputs, index, ones, ones, ones[:, 0], tasks)

    def by_task(self, flat: Float[Tensor, "c rows n"]) -> Float[Tensor, "c tasks m n"]:
        """Something that was computed for each row of `inputs`, in each task's slots."""
        # The backward pass is twice as fast along the first axis.
        chosen = flat.transpose(0, 1).index_select(0, self.index.flatten())
        return chosen.transpose(0, 1).unflatten(1, self.index.shape)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Batch":
        """Move every field, and cast those that are floating point. The extras stay in float64."""

        def moved(field: Tensor) -> Tensor:
            field = send(field, device)
            return field.to(dtype) if dtype and field.is_floating_point() else field

        return Batch(
            inputs=moved(self.inputs),
            index=moved(self.index),
            labels=moved(self.labels),
            mask=moved(self.mask),
            weight=moved(self.weight),
            tasks=moved(self.tasks),
            extras={name: send(extra, device) for name, extra in self.extras.items()},
        )


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Through pinned memory, so that the host can assemble the next batch while a GPU works."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and torch.device(device).type == "cuda":
        # Pinning keeps the strides, and an expanded tensor's cannot be written to.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
