"""The posterior of the groupings' effects, with the heads integrated out.

A sampler's few draws of thousands of effects are noisy, and an optimiser leaves them near their
mode but not at it. Over the posterior the gradient averages zero, so all the draws are moved
together, by Newton steps, until theirs does. Each step solves every head, and then one sparse
system over all the groupings, in which a head stands as an intercept of equal reach. So time and
memory are linear in the rows and the levels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from ldr.fitted.final_pass import EarlierHeads
from ldr.inference.distributed import SINGLE_PROCESS, DistributedContext
from ldr.inference.gaussians import Heads
from ldr.inference.precision import factorise
from ldr.inference.regression import pose, vecmat
from ldr.likelihoods.base import Weights
from ldr.likelihoods.extras import group_key
from ldr.nn.effects import STD, VALUES, VARIANCES
from ldr.nn.network import Network
from ldr.nn.predictor import slices
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import slots_for, sweep
from ldr.ragged.tasks import Indices, Tasks

_MOST_STEPS = 20
_TOLERANCE = 0.003  # the mean square of a step, in posterior standard deviations
_LONGEST_STEP = 2.0  # in prior standard deviations, where the likelihood is far from quadratic
_BATCH_ROWS, _BATCH_NUMBERS, _FEWEST_ROWS = 16384, 1 << 22, 256
_TINY = 1e-12


class LevelPrior(NamedTuple):
    """Of the whitened effects [slots, outputs]. Only those that are `free` are solved for."""

    free: Tensor
    """[slots]"""
    precision: Tensor | float = 1.0
    pull: Tensor | float = 0.0
    """The precision times the mean."""


class Backfit(NamedTuple):
    """The weights with those effects in place, and the effects' whitened posterior."""

    weights: Weights
    mean: Float[Tensor, "slots outputs"]
    precision: Float[Tensor, "slots outputs"]


class _Slopes(NamedTuple):
    """What the rows say of the effects. All but the first are means over the draws."""

    gradient: Float[Tensor, "c slots outputs"]
    curvature: Float[Tensor, "examples outputs"]
    absorbed: Float[Tensor, "tasks outputs"]
    """How much of its rows' total curvature a task's head takes from a shift of them all."""


def backfit(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    prior: LevelPrior,
    earlier: EarlierHeads | None = None,
    context: DistributedContext = SINGLE_PROCESS,
) -> Backfit:
    """Any `earlier` heads are the tasks' priors. Every rank must call it, and gets the whole."""
    given, weights = weights, network.encoder.in_double(weights)
    scales, free = network.effects.slot_scales(weights).cpu(), prior.free.unsqueeze(1)
    whitened, device = weights[VALUES].cpu() / scales, weights[VALUES].device
    typical = scales.square().mean(0).sqrt().flatten() * prior.free
    incidence = _incidence(network, tasks) @ sparse.diags_array(typical.numpy())
    prior_precision = torch.ones_like(whitened[0]) * prior.precision
    length, last_gain = 1.0, math.inf
    for _ in range(_MOST_STEPS):
        weights[VALUES] = (whitened * scales).to(device)
        slopes = _slopes(network, weights, tasks, earlier, context)
        gradient = (slopes.gradient * scales + prior.pull - prior_precision * whitened) * free
        systems = [
            _System(incidence, tasks, *(x[:, k].numpy() for x in (*slopes[1:], prior_precision)))
            for k in range(whitened.shape[-1])
        ]
        slope = gradient.mean(0)
        step = _stacked([own.solve(slope[:, k].numpy()) for k, own in enumerate(systems)])
        gain = float((step * slope).sum()) / max(int(free.sum()) * len(systems), 1)
        length, last_gain = length / 2 if gain > last_gain else length, gain
        if math.isfinite(network.likelihood.trust_radius) or network.likelihood.binary:
            step = step.clamp(-_LONGEST_STEP, _LONGEST_STEP)
        whitened = whitened + length * step
        if gain < _TOLERANCE:
            break

    if len(systems) > 1:  # what a level adds to every class alike changes nothing
        whitened = whitened - whitened.mean(-1, keepdim=True)
    spans = [span for span in network.effects.group_spans if prior.free[span].any()]
    precision = _stacked([system.precision for system in systems])
    given_heads = _stacked([system.precision_given_heads for system in systems])
    common = _stacked([system.common_variance(spans) for system in systems])
    unsampled = torch.zeros_like(precision)  # the share of the variance that the draws do not show
    for span in spans:
        shown = (whitened.var(0, correction=0) * precision)[span][prior.free[span]].mean()
        unsampled[span] = (1 - shown).clamp(min=0)
    # An effect's mean given all else varies far less than its draws do (Rao and Blackwell).
    centres = (whitened + gradient / precision) * scales
    variance = scales.square().mean(0) * (1 / precision + unsampled * common)
    std = (variance + centres.var(0, correction=0)).sqrt().expand_as(whitened)
    precisions = torch.stack([given_heads, precision], -1)
    variances = (unsampled * scales.square()).unsqueeze(-1) / precisions
    found = {VALUES: whitened * scales, STD: std, VARIANCES: variances}
    for name, new in found.items():
        old = given[name] if name in given else torch.zeros_like(new, device=device).float()
        found[name] = old.clone()
        found[name][:, prior.free] = new[:, prior.free].to(old)
    return Backfit(given | found, whitened.mean(0), precision)


def _stacked(by_output: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(by_output, -1))


def _incidence(network: Network, tasks: Tasks) -> sparse.csr_array:
    """[examples, slots]: a one for each of an example's levels."""
    examples, slots = [], []
    for number, span in enumerate(network.effects.group_spans):
        levels = tasks.extras[group_key(number)].cpu().numpy()
        examples.append(np.flatnonzero(levels >= 0))
        slots.append(span.start + levels[levels >= 0])
    places = np.concatenate(examples), np.concatenate(slots)
    shape = len(tasks.labels), sum(network.effects.sizes)
    return sparse.csr_array((np.ones(len(places[0])), places), shape)


class _System:
    """The effects' precision, once an intercept for each task has been eliminated."""

    def __init__(
        self,
        incidence: sparse.csr_array,
        tasks: Tasks,
        curvature: np.ndarray,
        absorbed: np.ndarray,
        prior: np.ndarray,
    ) -> None:
        shape = len(tasks), len(curvature)
        by_task = sparse.csr_array((curvature[tasks.order], tasks.order, tasks.offsets), shape)
        self._incidence, self._curvature, self._prior = incidence, curvature, prior
        self._crossing = by_task @ incidence
        self._slack = absorbed / (by_task.sum(1) ** 2 + _TINY)  # each intercept's variance
        self.precision_given_heads = prior + curvature @ incidence.power(2)
        self.precision = self.precision_given_heads - self._slack @ self._crossing.power(2)
        """Its diagonal."""

    def common_variance(self, spans: list[slice]) -> np.ndarray:
        """What each effect's variance gains, since all of its grouping's can move together."""
        found, informed = np.zeros_like(self.precision), self.precision_given_heads > self._prior
        for span in spans:
            ones = np.zeros_like(found)
            ones[span] = informed[span]
            for sign, moved in ((1, self.solve(ones)), (-1, ones / self.precision)):
                found[span] += sign * moved[span] ** 2 / (ones @ moved + _TINY)
        return found.clip(0)

    def solve(self, slope: np.ndarray) -> np.ndarray:
        """By conjugate gradients."""

        def times(x: np.ndarray) -> np.ndarray:
            by_rows = (self._curvature * (self._incidence @ x)) @ self._incidence
            return self._prior * x + by_rows - (self._slack * (self._crossing @ x)) @ self._crossing

        matrix = LinearOperator((len(slope), len(slope)), times, dtype=slope.dtype)
        return cg(matrix, slope, rtol=1e-4, maxiter=200, M=sparse.diags_array(1 / self.precision))[
            0
        ]


def _slopes(
    network: Network,
    weights: Weights,
    tasks: Tasks,
    earlier: EarlierHeads | None,
    context: DistributedContext,
) -> _Slopes:
    values = weights[VALUES]
    draws, _, outputs = values.shape
    gradient = torch.zeros_like(values)
    curvature, absorbed = (values.new_zeros(n, outputs) for n in (len(tasks.labels), len(tasks)))
    most = min(_BATCH_ROWS, _BATCH_NUMBERS // max(network.inputs, network.latent_size))
    slots = slots_for(tasks, max(most // outputs, _FEWEST_ROWS))
    for group in context.share(sweep(tasks.lengths, slots)):
        for batch, examples, parts in _batches(tasks, group, slots):
            batch = batch.to(values.device, torch.float64)
            real, levels = batch.mask.bool(), network.effects.level_slots(batch)
            for some in slices(draws, slots // batch.mask.numel()):
                own = {name: weight[some] for name, weight in weights.items()}
                prior = earlier(group).under(some) if earlier else None
                slope, bend, taken = _by_row(network, own, batch, prior, parts)
                for slot in levels:
                    seen = real & (slot >= 0)
                    gradient[some].index_add_(1, slot[seen], slope[:, seen])
                curvature[examples] += bend.sum(0)[real] / draws
                absorbed[group] += taken.sum(0) / draws
    return _Slopes(*(context.sum_(x).cpu() for x in (gradient, curvature, absorbed)))


def _batches(tasks: Tasks, group: Indices, slots: int) -> Iterator[tuple[Batch, Tensor, int]]:
    """With their examples, and the number of parts: one, unless the group is one long task."""
    parts = math.ceil((tasks.offsets[group[0] + 1] - tasks.offsets[group[0]]) / slots)
    if parts == 1:
        yield *tasks.batch(group), 1
        return
    for number in range(parts):
        yield *tasks.chunk(group[0], number, parts).batch(np.zeros(1, np.int64)), parts


@torch.no_grad()
def _by_row(
    network: Network, weights: Weights, batch: Batch, prior: Heads | None, parts: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The evidence's slope and the curvature [c, tasks, m, outputs]; and `_Slopes.absorbed`."""
    inference, design = network.inference, network.design(weights, batch, prior)
    start, noise = inference.apart(prior) if prior else (None, {})
    given = batch.labels, batch.row_weights, weights, {**batch.extras, **noise}
    problem, _ = pose(network.likelihood, *design[:2], *given)
    problem = start.as_prior_of(problem) if start else problem
    # Each part of a long task has a head of its own, and its share of the prior's precision.
    problem = problem._replace(design=problem.design * math.sqrt(parts))
    solution = inference.solver_on(batch.mask.device)(problem, None)
    pull = vecmat(solution.curvature, problem.design)
    taken = (pull * factorise(problem.design, solution.curvature).solve(pull)).sum(-1)
    shape = len(design.offset), len(batch.mask), -1
    slope, bend = (x.unflatten(0, shape).mT for x in (solution.offset_gradient, solution.curvature))
    return slope, bend, taken.view(shape)
