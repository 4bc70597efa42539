"""What a row can have beside its label: a weight, trials, an exposure or an event."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ldr.errors import LDRError

if TYPE_CHECKING:
    from ldr.likelihoods.base import Likelihood

Extras = Mapping[str, Tensor]
"""Numbers for each row, in the shape of the labels. Any that is absent has its usual value.

Besides those in `RULES`, a task with units of its own has their `centre`, `scale` and `step`. One
with a noise level has its whitened posterior under each draw, `noise_mean` and `noise_variance`.
Under each `group_key` is the number of the row's level in that grouping, or -1 if it is unknown.
"""

NO_EXTRAS: Extras = {}

LARGEST_COUNT = 1e12


def group_key(number: int) -> str:
    """The name of the extra that holds the levels of this further grouping."""
    return f"group{number}"


def group_keys(extras: Extras) -> list[str]:
    """Those that are among these."""
    return [key for key in map(group_key, range(len(extras))) if key in extras]


class Rule(NamedTuple):
    """The values that an extra may take."""

    allows: Callable[[Tensor], Tensor]
    wording: str


def is_count(values: Tensor) -> Tensor:
    """Which are whole, not negative, and small enough to be counted in ones."""
    return (values >= 0) & (values <= LARGEST_COUNT) & (values % 1 == 0)


RULES = {
    "weight": Rule(lambda x: (x >= 0) & (x <= 1e12), "a weight from 0 to 1e12"),
    "trials": Rule(lambda x: is_count(x) & (x > 0), "a whole number of trials above zero"),
    "exposure": Rule(lambda x: (x > 0) & x.isfinite(), "an exposure above zero"),
    "event": Rule(lambda x: (x == 0) | (x == 1), "1 for an event, or 0 for a censored time"),
}


def from_tensors(likelihood: Likelihood, labels: Tensor, **given: Tensor | None) -> Extras:
    """A caller's extras, checked. Rows whose label is NaN may hold anything."""
    extras = {}
    for name, values in given.items():
        if values is None:
            continue
        if name not in ("weight", likelihood.takes):
            raise LDRError(f"likelihood={likelihood.name!r} takes no {name}.")
        if not isinstance(values, Tensor) or values.shape != labels.shape:
            raise LDRError(f"{name} must be a tensor of the shape {[*labels.shape]}.")
        values = values.detach().to(labels.device, torch.float64).masked_fill(labels.isnan(), 1)
        if (bad := (~RULES[name].allows(values)).nonzero()).numel():
            row = int(bad[0])
            raise LDRError(f"{name}[{row}] is {values[row]:g}, and not {RULES[name].wording}.")
        extras[name] = values
    return extras
