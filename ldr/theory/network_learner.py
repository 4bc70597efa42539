"""Baxter's network fitted to counts, for many environments and restarts at once.

Inputs come from a finite set, so a sample of any size is two counts for each task and input.
Weights and heads are whitened: their prior is N(0, I). The leading axis B runs over problems.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Generator, Tensor
from torch.linalg import solve
from torch.nn.functional import logsigmoid

from ldr.inference import laplace
from ldr.inference.heads import log_evidence
from ldr.inference.regression import Regression
from ldr.likelihoods.base import Targets
from ldr.likelihoods.bernoulli import PAPER_TO_LOGIT, Bernoulli
from ldr.nn.encoders.tanh import Activations, activations
from ldr.nn.sharing import with_one

_CONVERGED = 0.01  # nats
_CHUNK_NUMBERS = 1 << 20


class Sample(NamedTuple):
    """For each task and each of G inputs, how many rows there are and how many are positive."""

    inputs: Float[Tensor, "B G d"]
    rows: Float[Tensor, "B n G"]
    positives: Float[Tensor, "B n G"]

    def pick(self, index: Tensor) -> "Sample":
        """Of these problems alone."""
        return Sample(*(part[index] for part in self))


class Curvature(NamedTuple):
    """The blocks of the Fisher information, and the logits' Jacobians that they come from."""

    heads: Float[Tensor, "B n a a"]
    cross: Float[Tensor, "B n a b"]
    shared: Float[Tensor, "B b b"]
    design: Float[Tensor, "B G a"]
    jacobian: Float[Tensor, "B n G b"]

    def eliminated(self, ridge: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With `ridge` [B] on the diagonal: the heads' block; how heads follow the weights; and
        the weights' precision when they do."""
        heads = _plus_identity(self.heads, ridge)
        follow = solve(heads, self.cross)
        schur = self.shared - self.cross.flatten(1, 2).mT @ follow.flatten(1, 2)
        return heads, follow, _plus_identity(schur, ridge)


@dataclass(frozen=True)
class Network:
    """The sizes of Baxter's LDR."""

    inputs: int
    hidden: int
    features: int

    @property
    def a(self) -> int:
        """The weights in a head."""
        return self.features + 1

    @property
    def b(self) -> int:
        """The weights in the LDR."""
        return (self.inputs + 1) * self.hidden + (self.hidden + 1) * self.features

    def design(self, weights: Float[Tensor, "B b"], inputs: Tensor) -> Float[Tensor, "B G a"]:
        """The slope of each input's logit in a head's weights."""
        return PAPER_TO_LOGIT * with_one(self._forward(weights, inputs)[0].features)

    def curvature(
        self, weights: Tensor, heads: Float[Tensor, "B n a"], sample: Sample
    ) -> Curvature:
        """The sample's Fisher information at these weights and heads."""
        (inputs, hidden, features), weight2 = self._forward(weights, sample.inputs)
        design, outer = (
            PAPER_TO_LOGIT * with_one(features),
            PAPER_TO_LOGIT * (1 - features.square()),
        )
        inner = outer[..., None] * weight2.mT[:, None] * (1 - hidden.square())[:, :, None]
        by_layer = (
            with_one(inputs)[:, :, None, :, None] * inner[:, :, :, None],
            with_one(hidden)[:, :, None, :, None] * outer.diag_embed()[:, :, :, None],
        )
        by_feature = torch.cat([part.flatten(3) for part in by_layer], -1).transpose(1, 2)
        jacobian = (heads[..., :-1] @ by_feature.flatten(2)).unflatten(2, (-1, self.b))
        probability = (heads @ design.mT).sigmoid()
        weight = sample.rows * probability * (1 - probability)
        weighted = weight.unsqueeze(2) * design.mT.unsqueeze(1)
        shared = (jacobian * weight.unsqueeze(-1)).flatten(1, 2).mT @ jacobian.flatten(1, 2)
        return Curvature(
            weighted @ design.unsqueeze(1), weighted @ jacobian, shared, design, jacobian
        )

    def _forward(self, weights: Tensor, inputs: Tensor) -> tuple[Activations, Tensor]:
        first, second = weights.tensor_split([(self.inputs + 1) * self.hidden], dim=1)
        first, second = (
            first.unflatten(1, (-1, self.hidden)),
            second.unflatten(1, (-1, self.features)),
        )
        named = {
            "ldr.weight1": first[:, :-1],
            "ldr.bias1": first[:, -1],
            "ldr.weight2": second[:, :-1],
            "ldr.bias2": second[:, -1],
        }
        return activations(named, inputs), named["ldr.weight2"]


class Search:
    """Restarts that follow the posterior's modes as the sample grows. It never sees the teacher."""

    def __init__(self, network: Network, shape: tuple[int, int, int], generator: Generator) -> None:
        """`shape` is environments, restarts and tasks."""
        self.network, self.generator = network, generator
        self.weights = torch.zeros(*shape[:2], network.b, dtype=torch.float64)
        self.heads = torch.zeros(*shape, network.a, dtype=torch.float64)
        self._kept = 0

    def best(self, sample: Sample, steps: int) -> Float[Tensor, "B b"]:
        """The better half of the restarts go on, and the others start afresh."""
        repeats, restarts = self.weights.shape[:2]
        self.weights[:, self._kept :].normal_(0, 0.5, generator=self.generator)
        self.heads[:, self._kept :].normal_(0, 0.3, generator=self.generator)
        weights, heads = self.weights.flatten(0, 1), self.heads.flatten(0, 1)
        values = weights.new_empty(len(weights))
        chunk = _CHUNK_NUMBERS // (sample.rows[0].numel() * self.network.b) + 1
        for some in torch.arange(len(weights)).split(chunk):
            own = sample.pick(some // restarts)
            weights[some], heads[some], values[some] = _climb(
                self.network, weights[some], heads[some], own, steps
            )
        order = torch.arange(repeats)[:, None], values.view(repeats, -1).argsort(descending=True)
        self.weights, self.heads, self._kept = (
            self.weights[order],
            self.heads[order],
            (restarts + 1) // 2,
        )
        return _polish(self.network, self.weights[:, 0], self.heads[:, 0], sample)


def predict(
    network: Network, weights: Tensor, sample: Sample, known: bool
) -> tuple[Tensor, Tensor]:
    """The mean and variance [B, n, G] of each logit under the Laplace approximation.

    Unless the weights are `known`, the variance includes theirs, to first order.
    """
    problem = _regression(network.design(weights, sample.inputs), sample)
    heads = laplace.solve(problem, None).mean.unflatten(0, sample.rows.shape[:2])
    curvature = network.curvature(weights, heads, sample)
    own, follow, shared = curvature.eliminated(torch.ones_like(weights[:, 0]))
    design = curvature.design.unsqueeze(1)
    variance = (design @ own.inverse() * design).sum(-1)
    if not known:
        moved = curvature.jacobian - design @ follow
        variance += (moved @ shared.inverse().unsqueeze(1) * moved).sum(-1)
    return heads @ curvature.design.mT, variance


def _regression(design: Float[Tensor, "B G a"], sample: Sample) -> Regression:
    """Every input twice, with each label, weighted by its number of rows."""
    counts = torch.cat([sample.rows - sample.positives, sample.positives], -1)
    labels = torch.arange(2).repeat_interleave(design.shape[1]).to(counts).expand_as(counts)
    both = design.repeat(1, 2, 1).unsqueeze(1).expand(*counts.shape, -1).flatten(0, 1)
    targets = Targets(labels.flatten(0, 1), counts.flatten(0, 1))
    return Regression(Bernoulli(), targets, torch.zeros_like(targets.weight), both)


def _climb(
    network: Network, weights: Tensor, heads: Tensor, sample: Sample, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Levenberg-Marquardt steps on the log joint of weights and heads, until each has converged."""
    values = _log_joint(weights, heads, network.design(weights, sample.inputs), sample)
    damping = (sample.rows.sum(-1).mean() ** 0.5).expand_as(values).clone()
    active = torch.arange(len(values))
    for _ in range(steps):
        w, u, own, ridge = weights[active], heads[active], sample.pick(active), 1 + damping[active]
        curvature = network.curvature(w, u, own)
        block, follow, schur = curvature.eliminated(ridge)
        residual = own.positives - own.rows * (u @ curvature.design.mT).sigmoid()
        head_slope = residual @ curvature.design - u
        slope = (residual.flatten(1)[:, None] @ curvature.jacobian.flatten(1, 2))[:, 0] - w
        step = solve(schur, slope - (head_slope.unsqueeze(-1) * follow).sum((1, 2)))
        w, u = w + step, u + solve(block, head_slope) - (follow * step[:, None, None]).sum(-1)
        # The valleys are curved, and a second step of the heads alone keeps to their floor.
        design = network.design(w, own.inputs)
        u = u + solve(block, (own.positives - own.rows * (u @ design.mT).sigmoid()) @ design - u)
        gain = _log_joint(w, u, design, own) - values[active]
        better = active[gain > 0]
        weights[better], heads[better] = w[gain > 0], u[gain > 0]
        values[better] += gain[gain > 0]
        damping[active] = torch.where(gain > 0, damping[active] / 5, 4 * ridge)
        active = active[~((gain.abs() < _CONVERGED) & (ridge < 3))]
        if not len(active):
            break
    return weights, heads, values


def _polish(network: Network, weights: Tensor, heads: Tensor, sample: Sample) -> Tensor:
    """From the joint mode to that of training's objective, in which heads are integrated out."""

    def objective(at: Tensor) -> tuple[Tensor, Tensor]:
        at = at.detach().requires_grad_()
        problem = _regression(network.design(at, sample.inputs), sample)
        evidence = log_evidence(problem, laplace.solve, None)[0].view(len(at), -1)
        value = evidence.sum(-1) - at.square().sum(-1) / 2
        return value.detach(), torch.autograd.grad(value.sum(), at)[0]

    length = torch.ones_like(weights[:, :1])
    precision = network.curvature(weights, heads, sample).eliminated(length[:, 0])[2]
    value, slope = objective(weights)
    for _ in range(3):
        trial = weights + length * solve(precision, slope)
        new_value, new_slope = objective(trial)
        better = (new_value > value).unsqueeze(1)
        weights, slope = trial.where(better, weights), new_slope.where(better, slope)
        value, length = value.maximum(new_value), length.where(better, length / 4)
    return weights


def _log_joint(weights: Tensor, heads: Tensor, design: Tensor, sample: Sample) -> Tensor:
    logits = heads @ design.mT
    fit = sample.rows * logsigmoid(logits) - (sample.rows - sample.positives) * logits
    return fit.sum((1, 2)) - (weights.square().sum(1) + heads.square().sum((1, 2))) / 2


def _plus_identity(matrices: Tensor, ridge: Tensor) -> Tensor:
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype)
    return matrices + ridge.view(-1, *[1] * (matrices.ndim - 1)) * identity
