"""Made-up tasks like a model's own, and how their logits move with every unknown weight."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.data.tasks import Indices, Tasks
from ldr.fitted.contents import Contents
from ldr.inference.memory import recall
from ldr.model.architecture import Architecture, Weights
from ldr.model.batch import Batch
from ldr.model.network import deviation_inputs, head_inputs, row_features
from ldr.model.prior import Prior

_POOL_ROWS, _POOL_NUMBERS, _POOL_ROWS_A_TASK = 20_000, 1 << 24, 256
_MOST_DIRECTIONS = 1024
_GRADIENT_NUMBERS = 1 << 22


class Linearised(NamedTuple):
    """Slopes of each row's logit, in coordinates whose prior is N(0, I)."""

    own: Float[Tensor, "tasks rows a"]
    shared: Float[Tensor, "tasks rows b"]
    curvature: Float[Tensor, "tasks rows"]
    """The Fisher information that a row's label holds about its logit."""


class Inputs:
    """A source of new rows, in which tasks differ from one another as much as the real ones do."""

    def __init__(self, tasks: Tasks, shifted: bool, rng: np.random.Generator) -> None:
        shuffled = rng.permutation(len(tasks.order))
        owners = pd.Series(tasks.owners[shuffled])
        kept = (owners.groupby(owners).cumcount() < _POOL_ROWS_A_TASK).to_numpy()
        whole_tasks = np.argsort(rng.permutation(len(tasks))[owners[kept]], kind="stable")
        most = min(_POOL_ROWS, _POOL_NUMBERS // max(tasks.inputs.shape[1], 1))
        chosen = shuffled[kept][whole_tasks[:most]]
        rows = tasks.inputs[tasks.rows_of(tasks.order[chosen])].double()
        places, self._numbers = pd.factorize(tasks.owners[chosen])
        owner, sizes = torch.from_numpy(places), tasks.lengths[self._numbers]
        self._chances = sizes / sizes.sum()
        self._centres = _task_centres(rows, owner) * shifted
        self._rest = rows - self._centres[owner]

    def sample(self, tasks: int, rows: int, rng: np.random.Generator) -> tuple[Tensor, Indices]:
        """[tasks, rows, d], and the numbers of the real tasks that they take after."""
        chosen = rng.choice(len(self._chances), tasks, p=self._chances)
        rest = self._rest[rng.integers(len(self._rest), size=(tasks, rows))]
        return self._centres[chosen].unsqueeze(1) + rest, self._numbers[chosen]


def _task_centres(rows: Tensor, owner: Tensor) -> Tensor:
    """Each task's mean inputs, less the part of their spread that chance explains."""
    rows, sizes = rows - rows.mean(0), owner.bincount().unsqueeze(1)
    means = rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, owner, rows) / sizes
    within = (rows - means[owner]).square().sum(0) / max(len(rows) - len(sizes), 1)
    between = (means.square() - within / sizes).mean(0).clamp(min=0)
    return means * between / (between + within / sizes).clamp(min=1e-12)


def sizes(rows: Indices, count: int) -> tuple[Tensor, Tensor]:
    """The sizes of `count` typical tasks, and how many real ones each stands for.

    Half go by the task and half by the row, so that a few long tasks are not missed.
    """
    rows = np.sort(rows[rows > 0])
    chance = (1 / len(rows) + rows / rows.sum()) / 2
    chosen = np.searchsorted(chance.cumsum(), (np.arange(count) + 0.5) / count)
    return torch.tensor(rows[chosen]).double(), torch.tensor(1 / (count * chance[chosen]))


def prior_spreads(model: Contents) -> Weights:
    """The prior s.d. of each shared weight, given the scales at which training ended."""
    settings, memory = model.settings, model.memory()
    prior = Prior(
        model.inference.architecture,
        model.schema.columns,
        len(model.tasks),
        settings["covariance"],
        deviation=settings["deviation"],
        intercept=float(memory["intercept"]),
    )
    position = recall(prior, memory, torch.zeros(1, prior.size)).position
    moved, here = position.clone(), prior.weights(position)
    names = [name for name in prior.shapes if name in here and name.startswith(("ldr.", "head."))]
    for name in names:  # each weight is linear in its own coordinate
        prior.split(moved)[name].add_(1)
    there = prior.weights(moved)
    return {name: (there[name] - here[name]).double() for name in names}


def linearise(
    architecture: Architecture,
    weights: Weights,
    spreads: Weights,
    inputs: Float[Tensor, "tasks rows d"],
    generator: torch.Generator,
) -> Linearised:
    """With one draw of the `weights` as the truth, and each task's head drawn from their prior."""
    tasks, rows, _ = inputs.shape
    mean, factor, flat = weights["head.mean"][0], weights["head.factor"][0], inputs.flatten(0, 1)
    heads = mean + torch.randn(tasks, len(mean), generator=generator, dtype=mean.dtype) @ factor.T
    ones, index = inputs.new_ones(tasks, rows), torch.arange(len(flat)).view(tasks, rows)
    batch = Batch(flat, index, ones, ones, ones[:, 0], index[:, 0])
    features = head_inputs(architecture, weights, batch)[0]
    own, on_features = features @ factor, heads[:, : architecture.features]
    if architecture.sharing == "soft":
        deviation = deviation_inputs(architecture, weights, batch, on_features[None])[0]
        own = torch.cat([own, weights["deviation"] * deviation], -1)
    shared = features * spreads["head.mean"]
    if network := {k: s for k, s in spreads.items() if k != "head.mean" and s.numel()}:
        by_row = on_features.repeat_interleave(rows, 0)
        slopes = _network_slopes(architecture, weights, network, flat, by_row, generator)
        shared = torch.cat([shared, slopes.unflatten(0, (tasks, rows))], -1)
    if "noise" in weights:
        return Linearised(own, shared, ones / weights["noise"].square())
    probability = (features @ heads.unsqueeze(-1)).squeeze(-1).sigmoid()
    # Twice as fast, and only numeric labels can hold enough information to need more digits.
    return Linearised(own.float(), shared.float(), (probability * (1 - probability)).float())


def _network_slopes(
    architecture: Architecture,
    weights: Weights,
    spreads: Weights,
    inputs: Float[Tensor, "rows d"],
    heads: Float[Tensor, "rows k"],
    generator: torch.Generator,
) -> Float[Tensor, "rows b"]:
    """Many weights are added up in groups with random signs, which keeps inner products."""

    def logit(varied: Weights, row: Tensor, head: Tensor) -> Tensor:
        return row_features(architecture, weights | varied, row[None])[0, 0, : len(head)] @ head

    @torch.enable_grad()
    def one_row(row: Tensor, head: Tensor) -> Tensor:
        leaves = {name: weight.detach().requires_grad_() for name, weight in varied.items()}
        found = torch.autograd.grad(
            logit(leaves, row, head), list(leaves.values()), materialize_grads=True
        )
        return torch.cat([gradient.flatten() for gradient in found])

    varied = {name: weights[name] for name in spreads}
    each_row = torch.func.vmap(torch.func.grad(logit), (None, 0, 0))
    spread = torch.cat([s.flatten() for s in spreads.values()])
    signed = spread * torch.randn(len(spread), generator=generator).sign()
    slopes = inputs.new_zeros(len(inputs), min(len(spread), _MOST_DIRECTIONS))
    groups = torch.randperm(len(spread), generator=generator) % slopes.shape[1]
    step = max(_GRADIENT_NUMBERS // len(spread), 1)
    for out, *some in zip(slopes.split(step), inputs.split(step), heads.split(step), strict=True):
        try:
            gradients = torch.cat([g.flatten(1) for g in each_row(varied, *some).values()], 1)
        except RuntimeError:  # vmap cannot batch every layer: not recurrent ones, for example
            gradients = torch.stack([one_row(*pair) for pair in zip(*some, strict=True)])
        out.index_add_(1, groups, gradients * signed)
    return slopes
