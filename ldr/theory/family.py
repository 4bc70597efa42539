"""What the estimators need to know about a model."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from ldr.errors import LDRError


class Family(ABC):
    """A prior over rules theta, and for each rule a distribution of labels y given inputs x.

    Binary labels need only `sample_prior` and `log_likelihood`. R runs over repeats, P over the
    candidate rules of one repeat, and n over its examples.
    """

    binary = True
    """Whether labels are 0 or 1. If not, define `sample_labels`."""
    deterministic = False
    """Whether a binary label follows from its input and the rule, with no noise."""
    dimension: float | None = None
    """The d that theory predicts in I ~ d log n, if it is known."""
    repeats = 400
    """How many true rules are drawn, unless a caller says."""
    probe_inputs = 256
    """The inputs on which the bounds estimate a distance. A rule with sharp edges needs more."""

    @abstractmethod
    def sample_prior(self, count: int, generator: Generator) -> Float[Tensor, "count N"]:
        """So many rules from the prior."""

    @abstractmethod
    def log_likelihood(
        self, theta: Float[Tensor, "R P N"], x: Float[Tensor, "R n D"], y: Tensor
    ) -> Float[Tensor, "R P n"]:
        """log p(y | x, theta), where y is [R, n] or [R, n, ...]. It may be minus infinity."""

    def sample_inputs(self, repeats: int, n: int, generator: Generator) -> Float[Tensor, "R n D"]:
        """By default there are none."""
        return torch.zeros(repeats, n, 0)

    def sample_labels(
        self, theta: Float[Tensor, "R N"], x: Float[Tensor, "R n D"], generator: Generator
    ) -> Tensor:
        """[R, n, ...]: a label for each input, under the rule of its repeat."""
        if not self.binary:
            raise LDRError(f"{type(self).__name__} is not binary, so it needs sample_labels.")
        ones = x.new_ones(x.shape[:2])
        chance = self.log_likelihood(theta.unsqueeze(1), x, ones).squeeze(1).exp()
        return (torch.rand(ones.shape, generator=generator) < chance).to(x.dtype)

    def log_prior(self, theta: Float[Tensor, "R P N"]) -> Float[Tensor, "R P"] | None:
        """Up to a constant. With it, candidates follow the posterior, and n can be large."""
        return None

    def exact_hellinger(
        self, truth: Float[Tensor, "R 1 N"], theta: Float[Tensor, "R P N"]
    ) -> Float[Tensor, "R P"] | None:
        """A closed form makes the bounds faster. Without one it is estimated on sampled inputs."""
        return None

    def exact_kl(
        self, truth: Float[Tensor, "R 1 N"], theta: Float[Tensor, "R P N"]
    ) -> Float[Tensor, "R P"] | None:
        """As `exact_hellinger`, for the KL distance."""
        return None


def check(family: Family) -> None:
    """A family that is not what its flags say would give wrong figures in silence."""
    if not family.binary:
        return
    generator, name = Generator().manual_seed(0), type(family).__name__
    theta = family.sample_prior(8, generator).unsqueeze(1)
    x = family.sample_inputs(8, 8, generator).to(theta.dtype)
    zero, one = (family.log_likelihood(theta, x, x.new_full((8, 8), y)).exp() for y in (0, 1))
    if not ((zero + one - 1).abs() < 1e-3).all():
        raise LDRError(
            f"The probabilities of the labels 0 and 1 do not add up to one in {name}. "
            "For other labels, set binary = False and define sample_labels."
        )
    if not family.deterministic and not (zero * one).any():
        raise LDRError(f"{name} has no noise in its labels. Set deterministic = True.")
