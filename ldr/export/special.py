"""Special functions that onnxruntime lacks in float64, from those that it has.

A node costs more than its arithmetic, so each is a few operations along an extra last axis.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ldr.likelihoods.mixture import BISECTIONS, NormalMixture
from ldr.likelihoods.recordable import iterate

_ERF_STEP, _ERF_TERMS = 0.6, 9  # which leave an error of exp(-(pi / step)^2) = 1e-12
_SHIFT = 12  # from where Stirling's series is good to 1e-13
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_TAIL_STEP, _TAIL_RANGE = 0.14, (-3.1, 5.2)
_SETTLED = 1e-5  # standard deviations; the error after such a Newton step is about its square


def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1, with all its digits near zero."""
    return (x / 2).tanh() * (x.exp() + 1)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x), corrected for the rounding of the sum."""
    rounded = 1 + x
    return rounded.log() - (rounded - 1 - x) / rounded


def erf(x: Tensor) -> Tensor:
    """By the midpoint rule on an integral for erfc, with the term that its poles add."""
    nodes = (torch.arange(_ERF_TERMS, dtype=x.dtype) + 0.5) * _ERF_STEP
    weights = 2 * _ERF_STEP / math.pi * (-nodes.square()).exp()
    x = x.clamp(-10, 10)
    square = x * x
    total = (square.unsqueeze(-1) + nodes.square()).reciprocal() @ weights
    return (math.pi / _ERF_STEP * x).tanh() - x * (-square).exp() * total


def lgamma(x: Tensor) -> Tensor:
    """For x > 0, as are `digamma` and `trigamma`."""
    steps, far, powers, terms = _stirling(x)
    series = far.unsqueeze(-1).pow(-powers) @ terms
    leading = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2
    return leading + series - steps.log().sum(-1)


def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    steps, far, powers, terms = _stirling(x)
    series = far.unsqueeze(-1).pow(-powers - 1) @ (terms * powers)
    return far.log() - 0.5 / far - series - steps.reciprocal().sum(-1)


def trigamma(x: Tensor) -> Tensor:
    """The derivative of `digamma`."""
    steps, far, powers, terms = _stirling(x)
    series = far.unsqueeze(-1).pow(-powers - 2) @ (terms * powers * (powers + 1))
    return (1 + 0.5 / far) / far + series + steps.square().reciprocal().sum(-1)


def gammaincc(a: Tensor, x: Tensor) -> Tensor:
    """P(G > x) for G ~ Gamma(a), from the density of log G on the side away from its mode."""
    above = x > a
    distances, weights = _tail_rule(a - x, x)
    t = x.log().unsqueeze(-1) + (2 * above.double() - 1).unsqueeze(-1) * distances
    density = (a.unsqueeze(-1) * t - t.exp() - lgamma(a).unsqueeze(-1)).exp()
    tail = (density * weights).sum(-1)
    return tail.where(above, 1 - tail)


def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """P(B < x) for B ~ Beta(a, b), in the same way from the density of logit B."""
    total = a + b
    above, logit = x * total > a, (x.log() - log1p(-x).where(x < 1, -math.inf)).clamp(-700, 700)
    distances, weights = _tail_rule(a - total * x, total * x * (1 - x))
    # Below the mode, a and b change places and so does the sign, so t always runs upward.
    t, decay = logit.where(above, -logit).unsqueeze(-1) + distances, b.where(above, a)
    logs = lgamma(torch.stack([a, b, total]))
    log_beta = (logs[0] + logs[1] - logs[2]).unsqueeze(-1)
    softplus = (1 + (-t).exp()).log()
    density = (-log_beta - decay.unsqueeze(-1) * t - total.unsqueeze(-1) * softplus).exp()
    tail = (density * weights).sum(-1)
    return (1 - tail).where(above, tail)


def sample_quantiles(sample: Tensor, levels: tuple[float, ...]) -> Tensor:
    """As NumPy interpolates them, along the first axis."""
    ordered, found = sample.sort(0).values, []
    for level in levels:
        place, share = divmod(level * (len(sample) - 1), 1)
        below, above = ordered[int(place)], ordered[min(int(place) + 1, len(sample) - 1)]
        found.append(below + share * (above - below))
    return torch.stack(found)


@dataclass(frozen=True)
class RecordedMixture(NormalMixture):
    """A mixture whose quantiles take a few turns of one loop."""

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """Newton's method between the components' quantiles, and bisection wherever that fails."""
        std = self.variance.sqrt().clamp(min=1e-30)
        level = std.new_tensor(levels).view(-1, 1, 1)
        each = self.mean + std * torch.special.ndtri(level)
        low, high = each.amin(1, keepdim=True), each.amax(1, keepdim=True)
        resolution, tolerance = (high - low) * 0.5**BISECTIONS, _SETTLED * std.amin(0)
        scale = math.sqrt(0.5) / std

        def step(x: Tensor, low: Tensor, high: Tensor, open_: Tensor) -> tuple[Tensor, ...]:
            t = ((x - self.mean) * scale).clamp(-10, 10)
            excess = t.erf().mean(1, keepdim=True) - (2 * level - 1)
            slope = (scale * (-(t * t)).exp()).mean(1, keepdim=True) * (2 / math.sqrt(math.pi))
            low, high = x.where(excess < 0, low), high.where(excess < 0, x)
            newton, middle = excess / slope, (low + high) / 2
            guess, close = x - newton, (newton.abs() < tolerance) & (excess != 0)
            moved = guess.where(close | (guess > low) & (guess < high), middle)
            return moved.where(open_, x), low, high, open_ & ~close & (high - low > resolution)

        start = each.mean(1, keepdim=True), low, high, high > low
        return iterate(step, lambda *state: state[-1], *start)[0].squeeze(1)


def _stirling(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The steps x, x + 1, ... that lead to a far point; that point; and the series there."""
    steps = x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=x.dtype)
    powers = 2 * torch.arange(len(_STIRLING), dtype=x.dtype) + 1
    return steps, x + _SHIFT, powers, x.new_tensor(_STIRLING)


def _tail_rule(slope: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
    """Distances and weights that integrate a falling density, given those of its logarithm.

    It is the double exponential rule for a half-line, in units in which the density falls by e.
    """
    v = torch.arange(*_TAIL_RANGE, _TAIL_STEP, dtype=slope.dtype)
    nodes = (v - (-v).exp()).exp()
    unit = (slope.square() + curvature).rsqrt().unsqueeze(-1)
    return unit * nodes, unit * (_TAIL_STEP * nodes * (1 + (-v).exp()))
