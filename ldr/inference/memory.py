"""What a run learned about the shared weights, in a form that a later run can go on from.

The tasks' evidence is summed up as a quadratic in the position, around where training ended.
Its slope is what balanced the prior's pull, and its curvature is the diagonal of the empirical
Fisher information.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.gradient import evidence_gradient
from ldr.inference.heads import HeadInference
from ldr.model.batch import Batch
from ldr.model.prior import Prior

Memory = dict[str, Tensor]
"""`value.<block>`, `slope.<block>` and `information.<block>` for each block of the prior, in the
block's own units; the `rows` that they come from, and the last run's as `task_rows`; and the
prior's `intercept`."""


class Recalled(NamedTuple):
    position: Float[Tensor, "c p"]
    slope: Float[Tensor, "c p"]
    information: Float[Tensor, "c p"]

    def evidence(
        self, position: Float[Tensor, "c p"]
    ) -> tuple[Float[Tensor, " c"], Float[Tensor, "c p"]]:
        """Up to a constant, and its gradient."""
        distance = position - self.position
        gradient = torch.addcmul(self.slope, self.information, distance, value=-1)
        return 0.5 * (distance * (self.slope + gradient)).sum(-1), gradient


def information(
    prior: Prior, heads: HeadInference, position: Float[Tensor, "c p"], batches: Iterable[Batch]
) -> Float[Tensor, "c p"]:
    """The sum over tasks of each one's squared gradient.

    Under random signs the cross terms of a batch's gradient cancel, so one backward pass serves.
    """
    generator, total = torch.Generator().manual_seed(0), torch.zeros_like(position)
    count = 0
    for batch in batches:
        count += 1
        signs = torch.randn(len(batch.weight), generator=generator).sign().to(position.device)
        signed = batch._replace(weight=signs * batch.weight.sqrt())
        gradient = evidence_gradient(prior, heads, position, signed).gradient
        total += gradient.square().nan_to_num(0, 0)
    return total / count


def remember(prior: Prior, recalled: Recalled, rows: float) -> Memory:
    parts = {
        "value": prior.values(recalled.position),
        "slope": prior.split(recalled.slope / prior.spread),
        "information": prior.split(recalled.information / prior.spread.square()),
    }
    numbers = {"rows": rows, "intercept": prior.intercept}
    return {name: torch.tensor(x, dtype=torch.float64) for name, x in numbers.items()} | {
        f"{kind}.{name}": block.detach().to("cpu", torch.float32, copy=True)
        for kind, blocks in parts.items()
        for name, block in blocks.items()
    }


def recall(prior: Prior, memory: Memory, default: Float[Tensor, "c p"]) -> Recalled:
    """A block that the earlier run lacked keeps its `default` position, with no information."""
    values = torch.addcmul(prior.centre, prior.spread, default)
    slopes, precisions = torch.zeros_like(values), torch.zeros_like(values)
    for kind, flat in (("value", values), ("slope", slopes), ("information", precisions)):
        for name, block in prior.split(flat).items():
            if (saved := memory.get(f"{kind}.{name}")) is not None:
                block.copy_(saved[torch.arange(len(block)) % len(saved)])
    position = (values - prior.centre) / prior.spread
    return Recalled(position, slopes * prior.spread, precisions * prior.spread.square())
