"""The prior over heads, theta ~ N(mu, Sigma), and over the likelihood's parameters."""

import numpy as np
import torch
from torch import Tensor, nn

from ldr.likelihoods.base import Likelihood, Weights
from ldr.nn.blocks import Block, register
from ldr.settings import check_values

# How far heads differ, as the s.d. of a logit: on the features, the direct inputs, the intercept.
_GROUP_MEDIANS = (1.0, 0.5, 1.0)
_NO_SCALE = -30.0  # a logarithm so low that the evidence has no gradient to raise it by


class HeadPrior(nn.Module):
    """Maps the values of its `blocks` to `head.mean`, `head.factor` and the likelihood's weights.

    A head's weights form three groups: on the features, on the direct inputs, and the intercept.
    Each group adds about one to a logit's variance. The heads of a task's classes have a mean each,
    and one covariance.

    Args:
        columns: The table column behind each direct input.
        intercept: The centre of the prior on the heads' mean intercept.
        fixed: The places of the weights that do not differ between tasks.
    """

    groups: Tensor
    """The group of each weight in a head."""
    _unit: Tensor
    _typical_head: Tensor
    _identity: Tensor
    _below_diagonal: Tensor

    def __init__(
        self,
        likelihood: Likelihood,
        features: int,
        columns: tuple[int, ...] = (),
        covariance: str = "diagonal",
        intercept: float = 0.0,
        fixed: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        check_values(covariance=covariance)
        self.intercept, self.priors, self.fixed = intercept, likelihood.parameters, fixed
        groups = torch.tensor([0] * features + [1] * len(columns) + [2])
        unit, size = torch.tensor([features, len(set(columns)), 1])[groups].rsqrt(), len(groups)
        unit[-1] = likelihood.intercept_spread
        rows, others = torch.tril_indices(size, size, -1)
        intercepts = torch.tensor(intercept + likelihood.base_logits, dtype=torch.float32)
        register(
            self, groups=groups, _unit=unit, _typical_head=intercepts[..., None] * (groups == 2)
        )
        register(self, _identity=torch.eye(size), _below_diagonal=rows * size + others)
        self.blocks = self._head_blocks(covariance) | {
            name: Block(
                np.shape(prior.median), prior.spread, torch.tensor(np.log(prior.median)).float()
            )
            for name, prior in self.priors.items()
        }

    def forward(self, values: Weights, chains: int) -> Weights:
        shared = {name: values[name].exp() + prior.floor for name, prior in self.priors.items()}
        return self._head(values, self._identity.expand(chains, -1, -1)) | shared

    def _head_blocks(self, covariance: str) -> dict[str, Block]:
        """Every scale here is a logarithm."""
        size, medians = len(self._unit), torch.tensor(_GROUP_MEDIANS)
        log_scales = self._unit.log()
        log_scales[list(self.fixed)] = _NO_SCALE
        blocks = {
            "head.mean": Block(tuple(self._typical_head.shape), 0.4 * self._unit),
            "head.mean_scales": Block((3,), 1.0, optimisable=False),
            "head.scales": Block((size,), 0.7, log_scales),
            "head.group_scales": Block((3,), 1.5, medians.log(), optimisable=False),
        }
        if covariance == "full":
            blocks["head.coupling"] = Block((size * (size - 1) // 2,), size**-0.5)
            blocks["head.coupling_scale"] = Block((1,), 1.0, optimisable=False)
        return blocks

    def _head(self, z: Weights, rows: Tensor) -> Weights:
        """Sigma's factor is each weight's standard deviation times a row of unit length."""
        if "head.coupling" in z:
            coupling = z["head.coupling"] * z["head.coupling_scale"].exp()
            rows = rows.flatten(1).index_copy(1, self._below_diagonal, coupling).view_as(rows)
            rows = rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = (z["head.scales"] + z["head.group_scales"].index_select(1, self.groups)).exp()
        spread = z["head.mean_scales"].exp().index_select(1, self.groups)
        spread = spread.view(len(spread), *[1] * (self._typical_head.ndim - 1), -1)
        mean = torch.addcmul(self._typical_head, z["head.mean"], spread)
        return {"head.mean": mean, "head.factor": scale.unsqueeze(-1) * rows}


class FixedHeadPrior(HeadPrior):
    """For tasks that learn alone: only the likelihood's parameters are learned."""

    def _head_blocks(self, covariance: str) -> dict[str, Block]:
        return {}

    def _head(self, z: Weights, rows: Tensor) -> Weights:
        mean = rows.new_zeros(len(rows), *self._typical_head.shape)
        return {"head.mean": mean, "head.factor": rows * self._unit}
