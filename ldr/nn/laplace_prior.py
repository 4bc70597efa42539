"""The diagonal Laplace prior: what earlier tasks said of the shared weights, for a later run.

Their evidence is approximated by a quadratic in the position, around where training ended. Its
slope is what balanced the prior's pull, and its curvature is the diagonal of the empirical Fisher
information.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.nn.gradient import evidence_gradient
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch

SavedLaplacePrior = dict[str, Tensor]
"""`value.<block>`, `slope.<block>` and `information.<block>` for each block of the prior, in the
block's own units; the `rows` that they come from, and the last run's as `task_rows`; and the
prior's `intercept`. A block's may be absent, or have axes of one that broadcast."""


class LaplacePrior(NamedTuple):
    """The quadratic with this `slope` and the curvature `information` at this `position`."""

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

    def saved(self, prior: ModelPrior) -> SavedLaplacePrior:
        """Its blocks in their own units, which hold under a later run's prior too."""
        parts = {
            "value": prior.values(self.position),
            "slope": prior.split(self.slope / prior.spread),
            "information": prior.split(self.information / prior.spread.square()),
        }
        return {
            f"{kind}.{name}": block.detach().to("cpu", torch.float32, copy=True)
            for kind, blocks in parts.items()
            for name, block in blocks.items()
        }

    @classmethod
    def restored(
        cls, prior: ModelPrior, saved: SavedLaplacePrior, default: Float[Tensor, "c p"]
    ) -> "LaplacePrior":
        """What the earlier run lacked keeps its `default` position, with no information.

        That may be a block, or the levels at the end of a grouping's.
        """
        values = torch.addcmul(prior.centre, prior.spread, default.detach())
        slopes, precisions = torch.zeros_like(values), torch.zeros_like(values)
        for kind, flat in (("value", values), ("slope", slopes), ("information", precisions)):
            for name, block in prior.split(flat).items():
                if (chains := saved.get(f"{kind}.{name}")) is None:
                    continue
                if name in prior.network.effects.names:
                    block = block[:, : chains.shape[1]]
                block.copy_(chains[torch.arange(len(block)) % len(chains)])
        position = (values - prior.centre) / prior.spread
        return cls(position, slopes * prior.spread, precisions * prior.spread.square())


def empirical_fisher(
    prior: ModelPrior, position: Float[Tensor, "c p"], batches: Iterable[Batch]
) -> Float[Tensor, "c p"]:
    """The sum over tasks of each one's squared gradient."""
    total, count = torch.zeros_like(position), 0
    for batch in signed(batches):
        count += 1
        total += evidence_gradient(prior, position, batch)[0].square().nan_to_num(0, 0)
    return total / count


def signed(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Under random signs the cross terms of a squared gradient cancel, so one backward serves."""
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        signs = torch.randn(len(batch.weight), generator=generator).sign().to(batch.weight.device)
        yield batch._replace(weight=signs * batch.weight.sqrt())
