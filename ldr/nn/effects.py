"""Effects that all tasks share, and that are added to a row's logit.

A term is a grid, a further grouping, or a grid within each level of a grouping. It has an effect
for each of its cells or levels, and those are N(0, scale^2) under a scale of its own. A term that
explains nothing gets a scale near zero.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.extras import group_key
from ldr.nn.blocks import Block
from ldr.nn.grids import Grids
from ldr.ragged.batch import Batch

VALUES, SCALES = "effects.values", "effects.scales"
"""Weights [c, slots, outputs] and [c, terms]. The slots run through the terms, in their order."""
VARIANCES = "effects.variances"
"""[c, slots, outputs, 2]: what the draws leave out of each effect's posterior variance. The first
is for a task that has a head, which has taken up part of the error; the second for a new task."""
STD = "effects.std"
"""[c, slots, outputs]: each level's whole posterior standard deviation, alike under every draw."""
LOG_SPREADS = "effects.log_spreads"
"""A point estimate's block: the log of each whitened effect's posterior standard deviation."""

_FIRST_LOG_SPREAD = -1.0
_GRID_SCALE, _GROUP_SCALE, _SCALE_SPREAD = 0.15, 0.4, 1.5


@dataclass(frozen=True)
class Effects:
    """The terms of a model: grids, groupings, and inner grids. It is false if there are none."""

    grids: Grids = field(default_factory=Grids)
    levels: tuple[int, ...] = ()
    """How many each grouping has."""
    inner: Grids = field(default_factory=Grids)
    within: tuple[int, ...] = ()
    """For each `inner` grid, the grouping whose levels each have its cells, level after level."""

    def __bool__(self) -> bool:
        return bool(self.sizes)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each term's number of effects."""
        inner = zip(self.within, self.inner.sizes, strict=True)
        return *self.grids.sizes, *self.levels, *(self.levels[i] * cells for i, cells in inner)

    @cached_property
    def spans(self) -> list[slice]:
        """Each term's slots."""
        return [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]

    @property
    def group_spans(self) -> list[slice]:
        """Those of the terms that have levels: the groupings, and then the inner grids."""
        return self.spans[len(self.grids) :]

    @cached_property
    def names(self) -> list[str]:
        """Each term's block of whitened effects. A later run may add levels at its end."""
        return [f"effects.term{number}" for number in range(len(self.sizes))]

    def blocks(self, likelihood: Likelihood, point: bool) -> dict[str, Block]:
        """Its part of the prior, in which the terms' blocks come first and lie end to end."""
        if not self:
            return {}
        medians = [_GRID_SCALE] * len(self.grids)
        medians += [_GROUP_SCALE * likelihood.intercept_spread] * len(self.levels)
        medians += [_GRID_SCALE] * len(self.inner)
        blocks = {
            name: Block((size, likelihood.outputs), 1.0)
            for name, size in zip(self.names, self.sizes, strict=True)
        }
        logs = torch.tensor([math.log(median) for median in medians])
        blocks[SCALES] = Block((len(medians),), _SCALE_SPREAD, logs, optimisable=point)
        if point:
            shape = sum(self.sizes), likelihood.outputs
            blocks[LOG_SPREADS] = Block(shape, 1.0, _FIRST_LOG_SPREAD)
        return blocks

    def weights(self, values: Weights) -> Weights:
        """From the values of its blocks."""
        if not self:
            return {}
        scales = values[SCALES].exp()
        terms = [values[name] * scales[:, i, None, None] for i, name in enumerate(self.names)]
        return {VALUES: torch.cat(terms, 1), SCALES: scales}

    def slot_scales(self, weights: Weights) -> Float[Tensor, "c slots 1"]:
        """The scale of each effect's term."""
        scales = weights[SCALES]
        return scales.repeat_interleave(scales.new_tensor(self.sizes).long(), 1).unsqueeze(-1)

    def level_slots(self, batch: Batch) -> list[Int[Tensor, "tasks m"]]:
        """For each of the `group_spans`. A level that is unknown, or not given, has the slot -1."""
        unknown = torch.full_like(batch.index, -1)
        places = [batch.extras.get(group_key(i), unknown) for i in range(len(self.levels))]
        if self.inner:
            cells = self.inner.cells(batch.inputs)[batch.index].unbind(-1)
            inner = zip(self.within, self.inner.sizes, cells, strict=True)
            places += [places[number] * size + cell for number, size, cell in inner]
        pairs = zip(places, self.group_spans, strict=True)
        return [torch.where(place < 0, -1, place + span.start) for place, span in pairs]

    def shift(self, weights: Weights, batch: Batch) -> Float[Tensor, "c heads m"]:
        """What the effects add to each logit."""
        cells = self.grids.cells(batch.inputs)[batch.index].unbind(-1) if self.grids else ()
        slots = [cell + span.start for cell, span in zip(cells, self.spans, strict=False)]
        return _total(weights[VALUES], slots + self.level_slots(batch))

    def variance(self, weights: Weights, batch: Batch) -> Float[Tensor, "c heads m"]:
        """What the groupings add to its variance, beyond how they differ between the draws."""
        return reduce(torch.add, self.variances(weights, batch))

    def variances(self, weights: Weights, batch: Batch) -> list[Float[Tensor, "c heads m"]]:
        """The part of the `variance` that is due to each of the `group_spans`."""
        outputs, parts = weights[VALUES].shape[-1], []
        priors = weights[SCALES][:, len(self.grids) :].square().unbind(1)
        has_head = (batch.tasks >= 0).repeat_interleave(outputs).unsqueeze(1)
        for slots, prior in zip(self.level_slots(batch), priors, strict=True):
            part = ((slots < 0) * prior[:, None, None]).repeat_interleave(outputs, 1)
            if VARIANCES in weights:  # which it is not while training
                given, marginal = (_total(x, [slots]) for x in weights[VARIANCES].unbind(-1))
                part = part + torch.where(has_head, given, marginal)
            parts.append(part)
        return parts

    def to_json(self) -> dict[str, Any]:
        """Its entry in a saved model's `architecture`."""
        return {
            "grids": self.grids.to_json(),
            "levels": list(self.levels),
            "inner": self.inner.to_json(),
            "within": list(self.within),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any] | None) -> "Effects":
        """The inverse of `to_json`."""
        if not saved:
            return cls()
        grids, inner = (Grids.from_json(saved[name]) for name in ("grids", "inner"))
        return cls(grids, tuple(saved["levels"]), inner, tuple(saved["within"]))


def _total(
    table: Float[Tensor, "c slots outputs"], slots: list[Int[Tensor, "tasks m"]]
) -> Float[Tensor, "c heads m"]:
    """The sum of each row's entries, where the slot -1 has zero."""
    total = table.new_zeros(())
    for own in slots:
        entries = table.index_select(1, own.clamp(min=0).flatten()).unflatten(1, own.shape)
        total = total + entries * (own >= 0).unsqueeze(-1)
    return total.mT.flatten(1, 2)
