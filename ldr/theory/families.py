"""The families that `ldr bounds` knows by name."""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid, normalize

from ldr.errors import check_at_least
from ldr.likelihoods.bernoulli import PAPER_TO_LOGIT
from ldr.nn.encoders.tanh import activations
from ldr.theory.family import Family


class Coin(Family):
    """A bias that is uniform on [0, 1]."""

    dimension: float | None = 0.5

    def sample_prior(self, count: int, generator: Generator) -> Tensor:
        return torch.rand(count, 1, generator=generator).clamp(min=1e-7)

    def log_prior(self, theta: Tensor) -> Tensor:
        return _log_indicator(((theta > 0) & (theta < 1)).squeeze(-1))

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(y.unsqueeze(1) == 1, theta.log(), (1 - theta).log())


class Threshold(Coin):
    """y = [x > theta], with theta and x uniform on [0, 1]."""

    deterministic, dimension = True, 1.0

    def sample_inputs(self, repeats: int, n: int, generator: Generator) -> Tensor:
        return torch.rand(repeats, n, 1, generator=generator)

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _log_indicator((x.mT > theta) == y.bool().unsqueeze(1))

    def exact_hellinger(self, truth: Tensor, theta: Tensor) -> Tensor:
        return (theta - truth).abs().squeeze(-1)


class _NormalPrior(Family):
    """theta ~ N(0, I), on inputs that are N(0, I) too."""

    def __init__(self, parameters: int, inputs: int) -> None:
        check_at_least("size", parameters, 1)
        self.parameters, self.inputs, self.dimension = parameters, inputs, parameters / 2

    def sample_prior(self, count: int, generator: Generator) -> Tensor:
        return torch.randn(count, self.parameters, generator=generator)

    def log_prior(self, theta: Tensor) -> Tensor:
        return -0.5 * theta.square().sum(-1)

    def sample_inputs(self, repeats: int, n: int, generator: Generator) -> Tensor:
        return torch.randn(repeats, n, self.inputs, generator=generator)


class Gaussian(_NormalPrior):
    """y ~ N(theta, noise^2 I), in `size` dimensions."""

    binary = False

    def __init__(self, size: int = 3, noise: float = 1.0) -> None:
        super().__init__(size, 0)
        check_at_least("noise", noise, 1e-6)
        self.noise = noise

    def sample_labels(self, theta: Tensor, x: Tensor, generator: Generator) -> Tensor:
        errors = torch.randn(*x.shape[:2], self.parameters, generator=generator)
        return theta.unsqueeze(1) + self.noise * errors

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        origin = theta[:, :1].detach()  # near the labels, or the expanded square would lose digits
        theta, y = (theta - origin) / self.noise, (y - origin) / self.noise
        constant = self.parameters * math.log(2 * math.pi * self.noise**2)
        squares = theta.square().sum(-1, keepdim=True) + (y.square().sum(-1) + constant).unsqueeze(
            1
        )
        return torch.baddbmm(squares, theta, y.mT, beta=-0.5)

    def exact_hellinger(self, truth: Tensor, theta: Tensor) -> Tensor:
        """Half of Baxter's eq. 38, where theta is the mean of a prior over LDRs."""
        return -torch.expm1(-self.exact_kl(truth, theta) / 4)

    def exact_kl(self, truth: Tensor, theta: Tensor) -> Tensor:
        """Baxter's eq. 39."""
        return (theta - truth).square().sum(-1) / (2 * self.noise**2)


class Logistic(_NormalPrior):
    """P(y = 1 | x) = sigmoid(theta . x), on `size` inputs."""

    repeats = 200

    def __init__(self, size: int = 3) -> None:
        super().__init__(size, size)

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(theta @ _signed(x, y).mT)


class Perceptron(_NormalPrior):
    """y = [theta . x > 0], on `size` inputs. Only the direction of theta counts."""

    deterministic = True

    def __init__(self, size: int = 3) -> None:
        check_at_least("size", size, 2)
        super().__init__(size, size)
        self.dimension = size - 1

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _log_indicator(theta @ _signed(x, y).mT >= 0)

    def exact_hellinger(self, truth: Tensor, theta: Tensor) -> Tensor:
        """The angle over pi, by its chord, because an arccosine loses the small ones."""
        chord = (normalize(theta, dim=-1) - normalize(truth, dim=-1)).norm(dim=-1)
        return 2 / math.pi * (chord / 2).clamp(max=1).asin()


class TanhNetwork(_NormalPrior):
    """One task on Baxter's network: an LDR of `size` -> 2 -> 1 units, under a sigmoid head."""

    repeats = 32

    def __init__(self, size: int = 2) -> None:
        check_at_least("size", size, 1)
        self._sizes = [2 * size, 2, 2, 1, 1, 1]
        super().__init__(sum(self._sizes), size)

    def log_likelihood(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
        weight1, bias1, weight2, bias2, slope, intercept = theta.split(self._sizes, dim=-1)
        weights = {
            "ldr.weight1": weight1.unflatten(-1, (self.inputs, 2)),
            "ldr.bias1": bias1,
            "ldr.weight2": weight2.unsqueeze(-1),
            "ldr.bias2": bias2,
        }
        feature = activations(weights, x.unsqueeze(1)).features.squeeze(-1)
        gain = PAPER_TO_LOGIT * (2 * y - 1).unsqueeze(1)
        return logsigmoid(torch.addcmul(intercept, slope, feature) * gain)


FAMILIES: dict[str, type[Family]] = {
    "coin": Coin,
    "threshold": Threshold,
    "gaussian": Gaussian,
    "perceptron": Perceptron,
    "logistic": Logistic,
    "ldr": TanhNetwork,
}


def _signed(x: Tensor, y: Tensor) -> Tensor:
    return x * (2 * y - 1).unsqueeze(-1)


def _log_indicator(holds: Tensor) -> Tensor:
    return torch.where(holds, 0.0, -math.inf)
