"""The safeguard on every step of a head's mean."""

import math
from collections.abc import Callable
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.regression import Regression, matvec

# Lengths above one matter: the sigmoid is most curved at zero, so cold steps fall short.
LENGTHS = (0.002, 0.03, 0.2, 0.5, 1.0, 1.4, 2.4)


def best_length(
    residual: Callable[[Tensor], Tensor],
    u: Float[Tensor, "heads n"],
    direction: Float[Tensor, "heads n"],
    z: Float[Tensor, "heads m"],
    change: Float[Tensor, "heads m"],
) -> Float[Tensor, "heads 1"]:
    """About the a that maximises sum f(z + a change) - |u + a direction|^2 / 2, given f'.

    The slope is taken at every trial length at once, so nothing waits for the host, and its root
    is interpolated. As f is concave, going up to twice as far as a length whose slope is still
    positive cannot lose what was gained up to there.
    """
    lengths, gaps, furthest = _trials(u.device, u.dtype)
    rise = residual(torch.addcmul(z, lengths, change)).mul_(change).sum(-1, keepdim=True)
    rise -= torch.addcmul(u, lengths, direction).mul_(direction).sum(-1, keepdim=True)
    near, far = rise[:-1], rise[1:]
    roots = torch.addcdiv(lengths[:-1], gaps * near, (near - far).abs_()).clamp_(max=furthest)
    return roots.masked_fill_(near <= 0, 0).amax(0)


def trusted(problem: Regression, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The direction, shortened to the likelihood's trust radius, and its change to the logits.

    The 8-norm stands for the largest change, since the kernels can only add across lanes.
    """
    change, radius = matvec(problem.design, direction), problem.likelihood.trust_radius
    if math.isinf(radius):
        return direction, change
    largest = (change * (problem.targets.weight > 0)).norm(8, dim=-1, keepdim=True)
    share = radius / largest.clamp(min=radius)
    return share * direction, share * change


@cache
def _trials(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.tensor(LENGTHS, device=device, dtype=dtype).view(-1, 1, 1)
    return lengths, lengths.diff(dim=0), torch.minimum(lengths[1:], 2 * lengths[:-1])
