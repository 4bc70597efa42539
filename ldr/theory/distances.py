"""How far apart two rules are, averaged over inputs; and the Fisher information.

The Hellinger distance is Opper and Haussler's (eq. 6), which is half of Baxter's (eq. 22).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Generator, Tensor

from ldr.errors import LDRError, check_at_least
from ldr.theory.estimate import Estimate, check_effort
from ldr.theory.family import Family, check

# Below these, the form of the integrand that is never negative is the less noisy one.
_NEAR_HELLINGER, _NEAR_KL = 0.2, 1.0


class Probe(NamedTuple):
    """Fresh inputs under true rules. A binary label takes both its values, and others a draw."""

    family: Family
    x: Float[Tensor, "R n D"]
    labels: list[Tensor]
    truth: Float[Tensor, "labels R 1 n"]
    """Their log likelihoods."""

    @classmethod
    def draw(
        cls, family: Family, truth: Float[Tensor, "R N"], n: int, generator: Generator
    ) -> "Probe":
        """With n inputs for each true rule."""
        x = family.sample_inputs(len(truth), n, generator).to(truth.dtype)
        if not family.binary:
            labels = [family.sample_labels(truth, x, generator)]
        else:
            x = x if x.shape[-1] else x[:, :1]  # with no inputs, one example is exact
            labels = [x.new_full(x.shape[:2], label) for label in (0, 1)]
        each = [family.log_likelihood(truth.unsqueeze(1), x, y) for y in labels]
        return cls(family, x, labels, torch.stack(each))

    def rows(self, some: slice) -> "Probe":
        """Only these repeats."""
        return Probe(self.family, self.x[some], [y[some] for y in self.labels], self.truth[:, some])

    def under(self, theta: Float[Tensor, "R P N"]) -> Float[Tensor, "labels R P n"]:
        """The log likelihoods of its labels under other rules."""
        return torch.stack([self.family.log_likelihood(theta, self.x, y) for y in self.labels])

    def hellinger(self, other: Float[Tensor, "labels R P n"]) -> Float[Tensor, "R P n"]:
        """Terms whose mean is the distance to the rules with these log likelihoods."""
        if self.family.binary:
            return (other.div(2).exp_() - self.truth.div(2).exp_()).square_().sum(0) / 2
        excess = torch.expm1((other[0] - self.truth[0]) / 2)
        return _steadier(excess.square() / 2, -excess, _NEAR_HELLINGER)

    def kl(
        self, other: Float[Tensor, "labels R P n"], pooled: bool = False
    ) -> Float[Tensor, "R P n"]:
        """`pooled` is for a few inputs in each of many repeats, too few to judge one by."""
        ratio = self.truth - other
        if self.family.binary:
            return torch.where(self.truth > -math.inf, self.truth.exp() * ratio, 0).sum(0)
        near = torch.expm1(-ratio[0]) + ratio[0]
        if pooled:
            return _steadier(near.flatten(), ratio.flatten(), _NEAR_KL / 10).view_as(near)
        return _steadier(near, ratio[0], _NEAR_KL)


def hellinger(
    family: Family, theta: ArrayLike, other: ArrayLike, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """E_x sum_y (sqrt p(y | x, theta) - sqrt p(y | x, other))^2 / 2."""
    return _distance(Probe.hellinger, family, theta, other, samples, seed)


def kl(
    family: Family, theta: ArrayLike, other: ArrayLike, samples: int = 100_000, seed: int = 0
) -> Estimate:
    """E_x KL(p(. | x, theta) || p(. | x, other))."""
    return _distance(Probe.kl, family, theta, other, samples, seed)


def fisher_information(
    family: Family, theta: ArrayLike, samples: int = 20_000, seed: int = 0
) -> Estimate:
    """The covariance of one example's score (Baxter eq. 68), in the dtype of the family's prior."""
    if family.deterministic:
        raise LDRError("A deterministic rule's likelihood jumps, so it has no Fisher information.")
    rule = _rule(family, theta)
    probe = _probe(family, rule, samples, seed)
    scores = torch.func.jacfwd(lambda at: probe.under(at[None, None])[:, 0, 0])(rule[0])
    if family.binary:
        scores = scores * probe.truth[:, 0, 0, :, None].div(2).exp()
    groups = scores.tensor_split(min(scores.shape[1], 100), dim=1)  # to bound the memory
    return Estimate.of(torch.stack([(s.mT @ s).sum(0) / s.shape[1] for s in groups]))


def _distance(
    terms: Callable[[Probe, Tensor], Tensor],
    family: Family,
    theta: ArrayLike,
    other: ArrayLike,
    samples: int,
    seed: int,
) -> Estimate:
    first, second = _rule(family, theta), _rule(family, other)
    probe = _probe(family, first, samples, seed)
    found = terms(probe, probe.under(second[None]))[0, 0]
    unresolved = not found.any() and not torch.equal(first, second)
    return Estimate.of(found, unresolved, "The distance")


def _steadier(near: Tensor, plain: Tensor, limit: float) -> Tensor:
    """`near` has heavy tails between distant rules, and another mean if their supports differ."""
    gap = plain - near
    agree = gap.mean(-1).abs() <= 4 * gap.std(-1) / math.sqrt(gap.shape[-1])
    return torch.where((agree & (near.mean(-1) < limit)).unsqueeze(-1), near, plain)


def _probe(family: Family, rule: Tensor, samples: int, seed: int) -> Probe:
    check_at_least("samples", samples, 2)
    check_effort(None, seed)
    check(family)
    return Probe.draw(family, rule, samples, Generator().manual_seed(seed))


def _rule(family: Family, theta: ArrayLike) -> Float[Tensor, "1 N"]:
    example = family.sample_prior(1, Generator())
    rule = torch.as_tensor(theta, dtype=example.dtype).detach().reshape(1, -1)
    if rule.shape != example.shape:
        size = example.shape[1]
        raise LDRError(f"A rule of this family has {size} parameters; got {rule.shape[1]}.")
    return rule
