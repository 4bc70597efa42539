"""The Newton steps, and the posterior that they end in."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy import sparse
from torch import Tensor

from ldr.fitted.backfitting.slopes import slopes_at
from ldr.fitted.backfitting.system import System, incidence_of
from ldr.fitted.final_pass import EarlierHeads
from ldr.inference.distributed import SINGLE_PROCESS, DistributedContext
from ldr.likelihoods.base import Weights
from ldr.nn.effects import SCALES, STD, VALUES, VARIANCES, Effects
from ldr.nn.laplace_prior import SavedLaplacePrior
from ldr.nn.network import Network
from ldr.ragged.tasks import Tasks

_MOST_STEPS = 20
_TOLERANCE = 0.003  # the mean square of a step, in posterior standard deviations
_LONGEST_STEP = 3.0  # in prior standard deviations
_CONTRADICTION, _LONGEST_RESCALING = 3.0, 0.7  # a score statistic, and a step in a log scale


class LevelPrior(NamedTuple):
    """Of the whitened effects [slots, outputs]. Only those that are `free` are solved for."""

    free: Tensor
    """[slots]"""
    precision: Tensor | float = 1.0
    pull: Tensor | float = 0.0
    """The precision times the mean."""
    fixed_scales: bool = True
    """Otherwise a scale is moved if the levels plainly contradict it."""


class Backfit(NamedTuple):
    """The weights with those effects in place, and the effects' whitened posterior."""

    weights: Weights
    mean: Float[Tensor, "slots outputs"]
    precision: Float[Tensor, "slots outputs"]
    rows: Float[Tensor, "slots 1"]

    def saved(self, effects: Effects) -> SavedLaplacePrior:
        """The levels' part of a Laplace prior. A few batches would miss most of them."""
        parts = {"value": self.mean, "slope": self.mean, "information": self.precision - 1}
        terms = list(zip(effects.names, effects.spans, strict=True))[len(effects.grids) :]
        return {
            f"{kind}.{name}": part[None, span].float()
            for kind, part in (parts | {"rows": self.rows}).items()
            for name, span in terms
        }


def backfit(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    prior: LevelPrior,
    earlier: EarlierHeads | None = None,
    context: DistributedContext = SINGLE_PROCESS,
) -> Backfit:
    """Any `earlier` heads are the tasks' priors. Every rank must call it, and gets the whole."""
    trial, device = network.encoder.in_double(weights), weights[VALUES].device
    effects, outputs, free = network.effects, network.likelihood.outputs, prior.free.unsqueeze(1)
    scales, ones = effects.slot_scales(trial).cpu(), incidence_of(network, tasks)
    whitened = trial[VALUES].cpu() / scales
    stiffness = torch.ones_like(whitened[0]) * prior.precision
    length, last_gain = 1.0, math.inf
    for _ in range(_MOST_STEPS):
        trial[VALUES] = (whitened * scales).to(device)
        by_effect, curvature, absorbed = slopes_at(network, trial, tasks, earlier, context)
        gradient = (by_effect * scales + prior.pull - stiffness * whitened) * free
        typical = scales.square().mean(0).sqrt() * free
        incidence = ones @ sparse.diags_array(typical.flatten().numpy())
        systems = [
            System(incidence, tasks, *(x[:, k].numpy() for x in (curvature, absorbed, stiffness)))
            for k in range(outputs)
        ]
        slope = gradient.mean(0)
        step = _stacked([own.solve(slope[:, k].numpy()) for k, own in enumerate(systems)])
        gain = float((step * slope).sum()) / (int(free.sum()) * outputs)
        length, last_gain = length / 2 if gain > last_gain else length, gain
        whitened = whitened + length * step.clamp(-_LONGEST_STEP, _LONGEST_STEP)
        if outputs > 1:  # what a level adds to every class alike changes nothing
            whitened = whitened - whitened.mean(-1, keepdim=True)
        precision = _stacked([system.precision for system in systems])
        factors = 1.0 if prior.fixed_scales else _rescaling(effects, whitened, gradient, precision)
        if (scales * factors != scales).any():
            scales, whitened, last_gain = scales * factors, whitened / factors, math.inf
        elif gain < _TOLERANCE:
            break

    std, variances = _uncertainty(effects, systems, whitened, gradient, scales, prior.free)
    found = {VALUES: whitened * scales, STD: std, VARIANCES: variances}
    for name, new in found.items():
        found[name] = weights.get(name, torch.zeros_like(new)).to(weights[VALUES], copy=True)
        found[name][:, prior.free] = new[:, prior.free].to(found[name])
    found[SCALES] = scales[:, [span.start for span in effects.spans], 0].to(weights[SCALES])
    return Backfit(weights | found, whitened.mean(0), precision, _stacked([ones.sum(0)]))


def _rescaling(
    effects: Effects, whitened: Tensor, gradient: Tensor, precision: Tensor
) -> Float[Tensor, "slots 1"]:
    """A step of Fisher scoring for each scale that is far from its mode, as a factor.

    On a large table a batch's gradient is so noisy that the sampler hardly moves a scale.
    """
    factors, outputs = torch.ones_like(precision[:, :1]), precision.shape[1]
    squares = whitened.mean(0).square() + (whitened + gradient / precision).var(0, correction=0)
    resolved = 1 - 1 / precision
    free_share = max(outputs - 1, 1) / outputs  # only differences between classes are resolved
    for span in effects.group_spans:
        score = squares[span].sum() - free_share * resolved[span].sum()
        information = 2 * free_share * resolved[span].square().sum()
        if score.abs() > _CONTRADICTION * (1 + information).sqrt():
            step = (score / information).clamp(-_LONGEST_RESCALING, _LONGEST_RESCALING)
            factors[span] = step.exp()
    return factors


def _uncertainty(
    effects: Effects,
    systems: list[System],
    whitened: Tensor,
    gradient: Tensor,
    scales: Tensor,
    free: Tensor,
) -> tuple[Tensor, Tensor]:
    """The weights `STD` and `VARIANCES`, from the whitened draws and the gradient at each."""
    spans = [span for span in effects.group_spans if free[span].any()]
    precision = _stacked([system.precision for system in systems])
    given_heads = _stacked([system.precision_given_heads for system in systems])
    common = _stacked([system.common_variance(spans) for system in systems])
    shown = whitened.var(0, correction=0) * precision
    unsampled = torch.zeros_like(precision)  # the share of the variance that the draws do not show
    for span in spans:
        unsampled[span] = (1 - shown[span][free[span]].mean()).clamp(min=0)
    # An effect's mean given all else varies far less than its draws do (Rao and Blackwell).
    centres = (whitened + gradient / precision) * scales
    variance = scales.square().mean(0) * (1 / precision + unsampled * common)
    std = (variance + centres.var(0, correction=0)).sqrt().expand_as(whitened)
    precisions = torch.stack([given_heads, precision], -1)
    return std, (unsampled * scales.square()).unsqueeze(-1) / precisions


def _stacked(by_output: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(by_output, -1))
