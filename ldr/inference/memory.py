"""What a run learned about the shared weights, in a form that a later run can go on from.

The tasks' evidence is summed up as a Gaussian in the position: centred where training ended,
with the diagonal of the empirical Fisher information as its precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.heads import HeadInference
from ldr.model.batch import Batch
from ldr.model.prior import Prior

Memory = dict[str, Tensor]
"""`value.<block>` and `information.<block>` for each block of the prior, in the block's units;
and the number of `rows` that the information comes from."""


class Recalled(NamedTuple):
    position: Float[Tensor, "c p"]
    information: Float[Tensor, "c p"]


def information(
    prior: Prior, heads: HeadInference, position: Float[Tensor, "c p"], batches: Sequence[Batch]
) -> Float[Tensor, "c p"]:
    """The sum over tasks of each one's squared gradient.

    Under random signs the cross terms of a batch's gradient cancel, so one backward pass serves.
    """
    generator, total = torch.Generator().manual_seed(0), torch.zeros_like(position)
    for batch in batches:
        signs = torch.randn(len(batch.weight), generator=generator).sign().to(position.device)
        with torch.enable_grad():
            leaf = position.detach().requires_grad_()
            evidence, _ = heads.evidence(prior.weights(leaf), batch)
            (gradient,) = torch.autograd.grad((evidence * signs * batch.weight.sqrt()).sum(), leaf)
        total += gradient.square().nan_to_num(0, 0)
    return total / len(batches)


def remember(prior: Prior, recalled: Recalled, rows: float) -> Memory:
    parts = {
        "value": prior.values(recalled.position),
        "information": prior.split(recalled.information / prior.spread.square()),
    }
    return {"rows": torch.tensor(rows, dtype=torch.float64)} | {
        f"{kind}.{name}": block.detach().to("cpu", torch.float32, copy=True)
        for kind, blocks in parts.items()
        for name, block in blocks.items()
    }


def recall(prior: Prior, memory: Memory, default: Float[Tensor, "c p"]) -> Recalled:
    """A block that the earlier run lacked keeps its `default` position, with no information."""
    values = torch.addcmul(prior.centre, prior.spread, default)
    precisions = torch.zeros_like(values)
    for kind, flat in (("value", values), ("information", precisions)):
        for name, block in prior.split(flat).items():
            if (saved := memory.get(f"{kind}.{name}")) is not None:
                block.copy_(saved[torch.arange(len(block)) % len(saved)])
    return Recalled((values - prior.centre) / prior.spread, precisions * prior.spread.square())
