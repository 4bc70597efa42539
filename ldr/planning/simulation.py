"""Made-up tasks like a model's own, and how their logits move with every unknown weight."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.state import ModelState
from ldr.inference.heads import Design
from ldr.likelihoods.base import Weights
from ldr.nn.laplace_prior import LaplacePrior
from ldr.nn.network import Network
from ldr.nn.prior import ModelPrior
from ldr.ragged.batch import Batch
from ldr.ragged.tasks import Indices, Tasks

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


def prior_spreads(model: ModelState) -> Weights:
    """The prior s.d. of each shared weight, given the scales at which training ended."""
    saved, covariance = model.laplace_prior(), model.settings["covariance"]
    sizes = model.network, model.schema.columns, len(model.tasks)
    prior = ModelPrior(*sizes, covariance, intercept=float(saved["intercept"]))
    position = LaplacePrior.restored(prior, saved, torch.zeros(1, prior.size)).position
    moved, here = position.clone(), prior.weights(position)
    names = [name for name in prior.blocks if name in here and name.startswith(("ldr.", "head."))]
    for name in names:  # each weight is linear in its own coordinate
        prior.split(moved)[name].add_(1)
    there = prior.weights(moved)
    return {name: (there[name] - here[name]).double() for name in names}


def linearise(
    network: Network,
    weights: Weights,
    spreads: Weights,
    inputs: Float[Tensor, "tasks rows d"],
    generator: torch.Generator,
) -> Linearised:
    """With one draw of the `weights` as the truth, and each task's head drawn from their prior."""
    tasks, rows, _ = inputs.shape
    encoder, sharing, flat = network.encoder, network.sharing, inputs.flatten(0, 1)
    whitened = torch.randn(tasks, network.head_size, generator=generator, dtype=inputs.dtype)
    heads = weights["head.mean"] + whitened @ weights["head.factor"][0].T
    index = torch.arange(len(flat)).view(tasks, rows)
    batch = Batch.unlabelled(flat, index, index[:, 0])
    features = sharing.head_inputs(network, weights, batch, training=False)
    design = Design.of(features, weights)
    own = sharing.with_deviation(network, weights, batch, design, whitened[None]).matrix[0]
    shared = features[0] * spreads["head.mean"]
    if varied := {k: s for k, s in spreads.items() if k != "head.mean" and s.numel()}:
        by_row = heads[:, : encoder.features].repeat_interleave(rows, 0)
        slopes = _network_slopes(network, weights, varied, flat, by_row, generator)
        shared = torch.cat([shared, slopes.unflatten(0, (tasks, rows))], -1)
    logits = (features @ heads.unsqueeze(-1)).flatten(1)
    curvature = network.likelihood.information(logits, weights).view(tasks, rows)
    # Single precision is twice as fast, and a binary label holds too little to need more digits.
    dtype = torch.float32 if network.likelihood.binary else torch.float64
    return Linearised(own.to(dtype), shared.to(dtype), curvature.to(dtype))


def _network_slopes(
    network: Network,
    weights: Weights,
    spreads: Weights,
    inputs: Float[Tensor, "rows d"],
    heads: Float[Tensor, "rows k"],
    generator: torch.Generator,
) -> Float[Tensor, "rows b"]:
    """Many weights are added up in groups with random signs, which keeps inner products."""

    def logit(varied: Weights, row: Tensor, head: Tensor) -> Tensor:
        return network.row_features(weights | varied, row[None])[0, 0, : len(head)] @ head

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
