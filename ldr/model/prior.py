"""The hierarchical prior, written as a map from standard normal coordinates to weights.

Everything that tasks share is one flat `position` whose prior is N(0, I). An optimiser or a
sampler therefore sees a single tensor with a known scale, and a variance can shrink toward
zero without the funnel that weights and their scale would form.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ldr.errors import check_at_least, check_choice
from ldr.model.architecture import Architecture, Weights

COVARIANCES = ("diagonal", "full")
HYPERPRIORS = ("weak", "flat")

NOISE_FLOOR = 1e-4
# How far heads differ, as the s.d. of a logit: on the features, the direct inputs, the intercept.
_GROUP_MEDIANS = (1.0, 0.5, 1.0)
_LAYERS = ("ldr.weight1", "ldr.bias1", "ldr.weight2", "ldr.bias2")
# Scales of whole groups. An optimiser would inflate them to escape the prior, or would switch
# the features off before the network had learned any.
_SAMPLED_ONLY = (
    "ldr.scales",
    "ldr.relevance",
    "head.mean_scales",
    "head.group_scales",
    "head.coupling_scale",
)


class _Normal(NamedTuple):
    """A block of the position, which stands for centre + spread * coordinates."""

    shape: tuple[int, ...]
    spread: Tensor | float
    centre: Tensor | float = 0.0


class Prior(nn.Module):
    """Maps positions to weights. It has no parameters; as a module, its tables follow `.to`.

    Args:
        columns: The table column behind each input. A column's inputs share one relevance.
        hyperprior: `flat` drops the prior on the heads' mean and covariance and on the noise.
        deviation: sigma_Pi under soft sharing. `None` learns it.
        intercept: The centre of the prior on the heads' mean intercept.
    """

    precision: Float[Tensor, " p"]
    """The log prior of a position is -sum(precision * position^2) / 2."""
    optimisable: Float[Tensor, " p"]
    """One for each coordinate that has a useful mode; the rest can only be sampled."""
    spread: Float[Tensor, " p"]
    centre: Float[Tensor, " p"]
    """A position stands for the values centre + spread * position."""
    columns: Tensor
    """The column behind each input."""
    groups: Tensor
    """The group of each weight in a head."""
    _unit: Tensor
    _typical_head: Tensor
    _identity: Tensor
    _below_diagonal: Tensor

    def __init__(
        self,
        architecture: Architecture,
        columns: tuple[int, ...],
        tasks: int,
        covariance: str = "diagonal",
        hyperprior: str = "weak",
        deviation: float | None = None,
        intercept: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("covariance", covariance, COVARIANCES)
        check_choice("hyperprior", hyperprior, HYPERPRIORS)
        check_at_least("deviation", deviation, 0)
        self.architecture, self.tasks, self.deviation = architecture, tasks, deviation
        self.intercept = intercept

        # A head's weights form three groups, each of which adds about one to a logit's variance.
        groups = torch.tensor([0] * architecture.features + [1] * architecture.direct + [2])
        counts = [architecture.features, len(set(columns[: architecture.direct])), 1]
        unit = torch.tensor(counts)[groups].rsqrt()
        blocks = self._network_blocks(len(set(columns))) | self._other_blocks(unit, covariance)
        self.shapes = {name: block.shape for name, block in blocks.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self._sizes)
        self.starts = dict(zip(blocks, accumulate(self._sizes, initial=0), strict=False))

        rows, others = torch.tril_indices(len(unit), len(unit), -1)
        tables = {
            "precision": 1 - self._indicator(("head.", "noise") if hyperprior == "flat" else ()),
            "optimisable": 1 - self._indicator(_SAMPLED_ONLY),
            "spread": torch.cat(
                [(torch.ones(b.shape) * b.spread).ravel() for b in blocks.values()]
            ),
            "centre": torch.cat(
                [(torch.ones(b.shape) * b.centre).ravel() for b in blocks.values()]
            ),
            "columns": torch.tensor(columns, dtype=torch.long),
            "groups": groups,
            "_unit": unit,
            "_typical_head": intercept * (groups == 2).float(),
            "_identity": torch.eye(len(unit)),
            "_below_diagonal": rows * len(unit) + others,
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def _network_blocks(self, columns: int) -> dict[str, _Normal]:
        arch = self.architecture
        if arch.backbone:
            centres = arch.backbone.centres()
            blocks = {k: _Normal(tuple(w.shape), _spread(w), w.cpu()) for k, w in centres.items()}
            return blocks | {"ldr.scales": _Normal((len(blocks),), 1.0)}
        # The extra network has no data. It answers for tasks that were never seen.
        copies = (self.tasks + 1,) if arch.sharing == "none" else ()
        return {
            "ldr.weight1": _Normal((*copies, arch.inputs, arch.hidden), max(columns, 1) ** -0.5),
            "ldr.bias1": _Normal((*copies, arch.hidden), 0.5),
            "ldr.weight2": _Normal(
                (*copies, arch.hidden, arch.features), max(arch.hidden, 1) ** -0.5
            ),
            "ldr.bias2": _Normal((*copies, arch.features), 0.3),
            "ldr.scales": _Normal((*copies, len(_LAYERS), 1), 1.0),
            "ldr.relevance": _Normal((*copies, columns), 0.5),
        }

    def _other_blocks(self, unit: Tensor, covariance: str) -> dict[str, _Normal]:
        """Every scale here is a logarithm."""
        arch, size, blocks = self.architecture, len(unit), {}
        if arch.sharing != "none":
            blocks["head.mean"] = _Normal((size,), 0.4 * unit)
            blocks["head.mean_scales"] = _Normal((3,), 1.0)
            blocks["head.scales"] = _Normal((size,), 0.7, unit.log())
            blocks["head.group_scales"] = _Normal((3,), 1.5, torch.tensor(_GROUP_MEDIANS).log())
        if arch.sharing != "none" and covariance == "full":
            blocks["head.coupling"] = _Normal((size * (size - 1) // 2,), size**-0.5)
            blocks["head.coupling_scale"] = _Normal((1,), 1.0)
        if arch.likelihood == "gaussian":
            blocks["noise"] = _Normal((), 1.5, math.log(0.7))
        if arch.sharing == "soft" and self.deviation is None:
            blocks["deviation"] = _Normal((), 1.5, math.log(0.1))
        return blocks

    def initial_position(self, chains: int, generator: torch.Generator) -> Float[Tensor, "c p"]:
        """Random networks, and everything else at its prior median. On the CPU."""
        return 0.7 * self._indicator(_LAYERS) * torch.randn(chains, self.size, generator=generator)

    def weights(self, position: Float[Tensor, "c p"]) -> Weights:
        chains, z = len(position), self.values(position)
        network = self._backbone if self.architecture.backbone else self._network
        weights = network(z) | self._head(z, chains)
        if "noise" in z:
            weights["noise"] = z["noise"].exp() + NOISE_FLOOR
        if "deviation" in z:
            weights["deviation"] = z["deviation"].exp()
        elif self.architecture.sharing == "soft":
            weights["deviation"] = position.new_full((chains,), self.deviation or 0.0)
        return weights

    def values(self, position: Float[Tensor, "c p"]) -> Weights:
        """The named blocks in their own units, which do not depend on this prior's centre."""
        return self.split(torch.addcmul(self.centre, self.spread, position))

    def split(self, flat: Float[Tensor, "c p"]) -> Weights:
        parts = zip(self.shapes.items(), flat.split(self._sizes, dim=-1), strict=True)
        return {k: x if len(shape) == 1 else x.view(len(flat), *shape) for (k, shape), x in parts}

    def _backbone(self, z: Weights) -> Weights:
        """w ~ N(w0, s^2 spread^2) in each tensor, where w0 is the module as it was given."""
        centres = self.split(self.centre.unsqueeze(0))
        names = [name for name in z if name.startswith("ldr.module.")]
        scales = _inverse_gamma_scale(z["ldr.scales"]).unbind(-1)
        return {
            name: torch.lerp(centres[name], z[name], scale.view(-1, *[1] * len(self.shapes[name])))
            for name, scale in zip(names, scales, strict=True)
        }

    def _network(self, z: Weights) -> Weights:
        """w ~ N(0, s^2 / fan-in) in each layer, times each column's relevance in the first."""
        weight1, bias1, weight2, bias2 = _inverse_gamma_scale(z["ldr.scales"]).unbind(-2)
        weight1 = weight1 * z["ldr.relevance"].exp().index_select(-1, self.columns)
        scales = weight1.unsqueeze(-1), bias1, weight2.unsqueeze(-1), bias2
        return {name: z[name] * scale for name, scale in zip(_LAYERS, scales, strict=True)}

    def _head(self, z: Weights, chains: int) -> Weights:
        """Sigma's factor is each weight's standard deviation times a row of unit length."""
        rows = self._identity.expand(chains, -1, -1)
        if self.architecture.sharing == "none":
            return {"head.mean": torch.zeros_like(rows[:, 0]), "head.factor": rows * self._unit}
        if "head.coupling" in z:
            coupling = z["head.coupling"] * z["head.coupling_scale"].exp()
            rows = rows.flatten(1).index_copy(1, self._below_diagonal, coupling).view_as(rows)
            rows = rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = (z["head.scales"] + z["head.group_scales"].index_select(1, self.groups)).exp()
        spread = z["head.mean_scales"].exp().index_select(1, self.groups)
        mean = torch.addcmul(self._typical_head, z["head.mean"], spread)
        return {"head.mean": mean, "head.factor": scale.unsqueeze(-1) * rows}

    def _indicator(self, prefixes: tuple[str, ...]) -> Tensor:
        chosen = torch.tensor([float(name.startswith(prefixes)) for name in self.shapes])
        return chosen.repeat_interleave(torch.tensor(self._sizes))


def _spread(given: Tensor) -> float:
    """As in the tanh network, unless a matrix starts wider, as an embedding does."""
    if given.dim() < 2 or not given.numel():
        return 0.3
    return max(given[0].numel() ** -0.5, float(given.square().mean().sqrt()))


def _inverse_gamma_scale(z: Tensor) -> Tensor:
    """s with s^2 ~ inverse gamma(1, log 2), of median one, as -log Phi(z) is exponential."""
    return torch.rsqrt(torch.special.log_ndtr(z) / -math.log(2))
