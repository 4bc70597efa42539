"""The likelihoods, each as a few elementwise formulas in a row's logit z and its targets.

The formulas ignore a row's weight, which the solvers apply. The CPU kernels compile these same
formulas, so they keep to the operations of `kernels.cpu.vector.Vector` and never work in place.
"""

import math
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

PAPER_TO_LOGIT = 2.0
"""Baxter's output unit is (1 + tanh z) / 2 = sigmoid(2z). All else here works in logits."""


class Targets(NamedTuple):
    """What is known of each row besides its inputs. All the tensors have one shape."""

    value: Tensor
    weight: Tensor
    """Multiplies the row's log likelihood. Zero for padding."""
    extras: tuple[Tensor, ...] = ()
    """Any further numbers that the likelihood needs, such as an exposure."""


@runtime_checkable
class Likelihood(Protocol):
    """log p(y | z) = weight f(z) + constant, where f is concave."""

    quadratic: bool
    """Whether f is quadratic, so that one Newton step is exact."""

    def targets(self, labels: Tensor, mask: Tensor, noise: Tensor | None) -> tuple[Targets, Tensor]:
        """Each row's targets and constant. The heads are solved in the dtype of the weights."""

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        """f(z)."""

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        """r = f'(z)."""

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        """W = -f''(z)."""

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        """dW/dz."""

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        """A point at which r is near its average over N(z, variance). Only speed depends on it."""


class Bernoulli:
    """P(y | z) = sigmoid((2y - 1) z)."""

    quadratic = False

    def targets(self, labels: Tensor, mask: Tensor, noise: Tensor | None) -> tuple[Targets, Tensor]:
        return Targets(labels, mask), torch.zeros_like(mask)

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        return logsigmoid((2 * targets.value - 1) * z)

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return (2 * targets.value - 1) * self._miss(z, targets)

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        miss = self._miss(z, targets)
        return miss * (1 - miss)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        miss = self._miss(z, targets)
        return (2 * targets.value - 1) * miss * (1 - miss) * (2 * miss - 1)

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z * (1 + 0.35 * variance).rsqrt()

    def _miss(self, z: Tensor, targets: Targets) -> Tensor:
        """The probability of the other label, which keeps its digits when it is tiny."""
        return (-((2 * targets.value - 1) * z)).sigmoid()


class Gaussian:
    """y ~ N(z, noise^2). A row's weight is its precision."""

    quadratic = True

    def targets(self, labels: Tensor, mask: Tensor, noise: Tensor | None) -> tuple[Targets, Tensor]:
        assert noise is not None
        # The heads' condition number grows as 1 / noise^2, past what float32 can factorise.
        noise = noise.double()
        constant = -mask * torch.log(math.sqrt(2 * math.pi) * noise)
        return Targets(labels, mask / noise.square()), constant

    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        return -0.5 * (targets.value - z).square()

    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        return targets.value - z

    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        return torch.ones_like(z)

    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        return torch.zeros_like(z)

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        return z


LIKELIHOODS: dict[str, Likelihood] = {"bernoulli": Bernoulli(), "gaussian": Gaussian()}
