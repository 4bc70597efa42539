"""The likelihoods, each in the form log p(y | z) = f(gain z + shift) + constant.

The label and the noise level enter through the gain and the shift alone. So the solvers see one
fixed function f, and padding is a row whose gain and shift are zero.
"""

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

PAPER_TO_LOGIT = 2.0
"""Baxter's output unit is (1 + tanh z) / 2 = sigmoid(2z). All else here works in logits."""


@runtime_checkable
class Likelihood(Protocol):
    quadratic: bool
    """Whether f is quadratic, so that one Newton step is exact."""

    def standardise(
        self, labels: Tensor, mask: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Each row's gain, shift and constant. On padding the constant cancels f(0)."""

    def log_prob(self, z: Tensor) -> Tensor:
        """f(z)."""

    def residual(self, z: Tensor) -> Tensor:
        """r = f'(z), as a new tensor."""

    def curvature(self, residual: Tensor) -> Tensor:
        """W = -f''(z)."""

    def curvature_slope(self, residual: Tensor, curvature: Tensor) -> Tensor:
        """dW/dz."""


class Bernoulli:
    """P(y | z) = sigmoid((2y - 1) z)."""

    quadratic = False

    def standardise(
        self, labels: Tensor, mask: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        return (2 * labels - 1) * mask, None, (1 - mask) * math.log(2)

    def log_prob(self, z: Tensor) -> Tensor:
        return logsigmoid(z)

    def residual(self, z: Tensor) -> Tensor:
        return z.neg().sigmoid_()

    def curvature(self, residual: Tensor) -> Tensor:
        return torch.addcmul(residual, residual, residual, value=-1)

    def curvature_slope(self, residual: Tensor, curvature: Tensor) -> Tensor:
        return torch.addcmul(-curvature, curvature, residual, value=2)


class Gaussian:
    """y ~ N(z, noise^2)."""

    quadratic = True

    def standardise(
        self, labels: Tensor, mask: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        assert noise is not None
        # The heads' condition number grows as 1 / noise^2, past what float32 can factorise.
        noise = noise.double()
        gain = mask / noise
        return gain, -gain * labels, -mask * torch.log(math.sqrt(2 * math.pi) * noise)

    def log_prob(self, z: Tensor) -> Tensor:
        return -0.5 * z.square()

    def residual(self, z: Tensor) -> Tensor:
        return -z

    def curvature(self, residual: Tensor) -> Tensor:
        return torch.ones_like(residual)

    def curvature_slope(self, residual: Tensor, curvature: Tensor) -> Tensor:
        return torch.zeros_like(curvature)


LIKELIHOODS: dict[str, Likelihood] = {"bernoulli": Bernoulli(), "gaussian": Gaussian()}
