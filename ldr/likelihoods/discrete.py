"""The quantiles of a count whose logit is normal.

Each kind of count is at most k exactly when its logit lies below a random threshold T_k, which is
the logarithm of a gamma variable or of a ratio of two.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ldr.likelihoods.quadrature import average, normal_points
from ldr.likelihoods.recordable import betainc, iterate, only_where

LARGEST_LOGIT = 35.0  # past which float64 cannot count in ones
_ORDER = 16


def count_quantiles(
    cdf: Callable[..., Tensor], levels: tuple[float, ...], highest: Tensor, *given: Tensor
) -> Tensor:
    """[levels, rows]: the least counts at which `cdf(count, *given)` reaches the levels."""
    level = highest.new_tensor(levels).repeat_interleave(len(highest))
    highest, *by_level = (x.repeat(len(levels)) for x in (highest, *given))

    def is_open(low: Tensor, high: Tensor) -> Tensor:
        return high - low > 1  # the quantile is above `low` and at most `high`

    def halve(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        # Halving the range of the logarithm settles small counts in a few steps.
        middle = ((low + 2).sqrt() * (high + 2).sqrt() - 2).floor().clamp(low + 1, high - 1)
        open_ = is_open(low, high)
        below = only_where(open_, cdf, level, middle, *by_level) < level
        return middle.where(below, low), middle.where(open_ & ~below, high)

    _, high = iterate(halve, is_open, -torch.ones_like(level), highest)
    return high.unflatten(0, (len(levels), -1))


def below_log_gamma(a: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """P(z < log G) for z ~ N(mean, std^2) and G ~ Gamma(a)."""

    def survival(z: Tensor, a: Tensor) -> Tensor:
        return torch.special.gammaincc(a, z.clamp(max=LARGEST_LOGIT).exp())

    def log_density(t: Tensor, a: Tensor) -> Tensor:
        excess = t - a.log()
        return a * (excess - excess.expm1())

    return _below(mean, std, a.digamma(), a.polygamma(1), survival, log_density, a)


def below_logit_beta(a: Tensor, b: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """P(z < logit B) for z ~ N(mean, std^2) and B ~ Beta(a, b)."""

    def survival(z: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return betainc(b, a, (-z).sigmoid())

    def log_density(t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return a * t.sigmoid().log() + b * (-t).sigmoid().log()

    centre, variance = a.digamma() - b.digamma(), a.polygamma(1) + b.polygamma(1)
    return _below(mean, std, centre, variance, survival, log_density, a, b)


def _below(
    mean: Tensor,
    std: Tensor,
    centre: Tensor,
    variance: Tensor,
    survival: Callable[..., Tensor],
    log_density: Callable[..., Tensor],
    *shapes: Tensor,
) -> Tensor:
    """P(z < T), given T's moments, its survival function, and its log density up to a constant.

    Those two also take T's `shapes`. Quadrature needs a smooth integrand, so it runs over whichever
    of z and T is narrower.
    """

    def over_z(mean: Tensor, std: Tensor, *shapes: Tensor) -> Tensor:
        z, weights = normal_points(mean, std.square(), _ORDER)
        return average(survival(z, *shapes), weights)

    def over_t(
        mean: Tensor, std: Tensor, centre: Tensor, variance: Tensor, *shapes: Tensor
    ) -> Tensor:
        t, weights = normal_points(centre, variance, _ORDER)
        # T is only nearly normal, so the points are reweighted.
        ratio = (log_density(t, *shapes) + (t - centre).square() / variance / 2).softmax(0)
        later = torch.special.ndtr((t - mean) / std)
        return average(ratio * later, weights) / average(ratio, weights)

    narrow = std.square() < variance
    chance = only_where(narrow, over_z, torch.zeros_like(mean), mean, std, *shapes)
    return only_where(~narrow, over_t, chance, mean, std, centre, variance, *shapes)
