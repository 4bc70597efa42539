"""The quantiles of a count whose logit is normal.

Each kind of count is at most k exactly when its logit lies below a random threshold T_k, which is
the logarithm of a gamma variable or of a ratio of two.
"""

from collections.abc import Callable

import torch
from scipy import special
from torch import Tensor

from ldr.likelihoods.quadrature import average, normal_points

LARGEST_LOGIT = 35.0  # past which float64 cannot count in ones
_ORDER = 16


def count_quantiles(
    cdf: Callable[..., Tensor], levels: tuple[float, ...], highest: Tensor, *given: Tensor
) -> Tensor:
    """[levels, rows]: the least counts at which `cdf(count, *given)` reaches the levels."""
    level = highest.new_tensor(levels).unsqueeze(1).expand(-1, len(highest))
    low, high = -torch.ones_like(level), highest.expand_as(level).clone()
    while (open_ := high - low > 1).any():  # the quantile is above `low` and at most `high`
        above, upto = low[open_], high[open_]
        # Halving the range of the logarithm settles small counts in a few steps.
        middle = ((above + 2).sqrt() * (upto + 2).sqrt() - 2).floor().clamp(above + 1, upto - 1)
        below = cdf(middle, *(x.expand_as(level)[open_] for x in given)) < level[open_]
        low[open_], high[open_] = middle.where(below, above), upto.where(below, middle)
    return high


def below_log_gamma(a: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """P(z < log G) for z ~ N(mean, std^2) and G ~ Gamma(a)."""

    def survival(z: Tensor, rows: Tensor) -> Tensor:
        return torch.special.gammaincc(a[rows], z.clamp(max=LARGEST_LOGIT).exp())

    def log_density(t: Tensor, rows: Tensor) -> Tensor:
        excess = t - a[rows].log()
        return a[rows] * (excess - excess.expm1())

    return _below(mean, std, a.digamma(), a.polygamma(1), survival, log_density)


def below_logit_beta(a: Tensor, b: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """P(z < logit B) for z ~ N(mean, std^2) and B ~ Beta(a, b)."""

    def survival(z: Tensor, rows: Tensor) -> Tensor:
        given = (x.cpu().numpy() for x in (b[rows], a[rows], (-z).sigmoid()))
        return z.new_tensor(special.betainc(*given))  # which torch lacks

    def log_density(t: Tensor, rows: Tensor) -> Tensor:
        return a[rows] * t.sigmoid().log() + b[rows] * (-t).sigmoid().log()

    centre, variance = a.digamma() - b.digamma(), a.polygamma(1) + b.polygamma(1)
    return _below(mean, std, centre, variance, survival, log_density)


def _below(
    mean: Tensor,
    std: Tensor,
    centre: Tensor,
    variance: Tensor,
    survival: Callable[[Tensor, Tensor], Tensor],
    log_density: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """P(z < T), given T's moments, its survival function, and its log density up to a constant.

    Quadrature needs a smooth integrand, so it runs over whichever of z and T is narrower.
    """
    chance, narrow = torch.empty_like(mean), std.square() < variance
    z, weights = normal_points(mean[narrow], std[narrow].square(), _ORDER)
    chance[narrow] = average(survival(z, narrow), weights)

    wide = ~narrow
    t, _ = normal_points(centre[wide], variance[wide], _ORDER)
    # T is only nearly normal, so the points are reweighted.
    ratio = (log_density(t, wide) + (t - centre[wide]).square() / variance[wide] / 2).softmax(0)
    later = torch.special.ndtr((t - mean[wide]) / std[wide])
    chance[wide] = average(ratio * later, weights) / average(ratio, weights)
    return chance
