"""The risk of a learner whose posterior is Gaussian, from the Fisher information of its rows.

A task's rows first inform its own head. What the head cannot explain informs the shared weights,
and that part adds up over tasks. This is Baxter's a + b/n before its limit is reached.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.planning.simulation import Linearised


class Risks(NamedTuple):
    """In nats a row, above the loss of the true rule."""

    own: Float[Tensor, " rows"]
    """Were the shared weights known, at each multiple of the rows."""
    shared: Float[Tensor, "tasks rows"]
    """What is added by not knowing them, at each multiple of the tasks too."""
    new_own: Float[Tensor, " labels"]
    new_shared: Float[Tensor, " labels"]
    """The same for one more task, at each number of its labels."""
    a: Float[Tensor, ""]
    """The directions of a head that its rows resolve today."""
    b: Float[Tensor, ""]
    """And the shared directions that all the rows resolve."""


class _Seen:
    """Tasks that have seen so many rows each. Rows weigh more where too few were made up."""

    def __init__(self, sample: Linearised, rows: Float[Tensor, " tasks"]) -> None:
        used = min(int(rows.max().ceil()), sample.curvature.shape[1])
        own, shared, curvature = (part[:, :used] for part in sample)
        counts = (rows[:, None] - torch.arange(used)).clamp(0, 1)
        counts *= (rows[:, None] / max(used, 1)).clamp(min=1)
        self._root, self._own, self._shared = (counts * curvature).sqrt().unsqueeze(-1), own, shared
        design = self._root * own
        precision = design.mT @ design + torch.eye(own.shape[-1])
        self.covariance = torch.linalg.inv(precision)
        # How far the head moves to undo a change in the shared weights.
        self.absorbed = self.covariance @ (self._root * design).mT @ shared

    def information(self, copies: Float[Tensor, " tasks"]) -> Float[Tensor, "b b"]:
        """About the shared weights, with the heads integrated out. A sum of squares, so stable."""
        left = torch.baddbmm(self._shared, self._own, self.absorbed, alpha=-1).mul_(self._root)
        weight = copies.sqrt().view(-1, 1, 1)
        parts = (left.mul_(weight).flatten(0, 1), (self.absorbed * weight).flatten(0, 1))
        return torch.stack([part.T @ part for part in parts]).sum(0)

    def variances(
        self, query: Linearised, directions: Float[Tensor, "b b"], left: Float[Tensor, "b cases"]
    ) -> tuple[Float[Tensor, "tasks rows 1"], Float[Tensor, "tasks rows cases"]]:
        """Of new rows' logits: the head's, and the whole with so much `left` in each direction."""
        own = ((query.own @ self.covariance) * query.own).sum(-1, keepdim=True)
        exposed = (query.shared - query.own @ self.absorbed) @ directions
        return own, own + exposed.square_() @ left


def risks(
    sample: Linearised,
    query: Linearised,
    rows: Float[Tensor, " tasks"],
    copies: Float[Tensor, " tasks"],
    multiples: Sequence[float],
    labels: Sequence[int],
) -> Risks:
    """Task i has `rows[i]` of its `sample`, and stands for `copies[i]` tasks.

    The first of the `multiples` is one.
    """

    def risk(variance: Tensor, weight: Tensor) -> Tensor:
        each = 0.5 * torch.log1p(query.curvature.unsqueeze(-1) * variance).mean(1)
        return weight @ each / weight.sum()

    own, shared, rows, copies = [], [], rows.to(sample.own), copies.to(sample.own)
    for multiple in multiples:
        seen = _Seen(sample, multiple * rows)
        spectrum, directions = torch.linalg.eigh(seen.information(copies))
        left = 1 / (1 + spectrum.clamp(min=0).outer(spectrum.new_tensor(multiples)))
        heads, whole = (risk(v, rows * copies) for v in seen.variances(query, directions, left))
        own.append(heads)
        shared.append(whole - heads)
        if multiple == 1:
            today, b = (directions, left[:, :1]), (1 - left[:, 0]).sum()
            a = copies @ (1 - seen.covariance.diagonal(dim1=1, dim2=2)).sum(1) / copies.sum()
    newcomers = (_Seen(sample, torch.full_like(rows, count)) for count in labels)
    variances = (torch.cat(seen.variances(query, *today), -1) for seen in newcomers)
    heads, whole = torch.stack([risk(both, copies) for both in variances], 1)
    return Risks(torch.cat(own), torch.stack(shared, 1), heads, whole - heads, a, b)
