"""The safeguard on every step of a head's mean."""

from collections.abc import Callable
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

# Lengths above one matter: the sigmoid is most curved at zero, so cold steps fall short.
_LENGTHS = (1.0, 1.2, 1.5, 2.0, 0.75, 0.5, 0.2, 0.03, 0.002, 0.0)


def best_length(
    log_prob: Callable[[Tensor], Tensor],
    u: Float[Tensor, "heads n"],
    direction: Float[Tensor, "heads n"],
    z: Float[Tensor, "heads m"],
    change: Float[Tensor, "heads m"],
) -> Float[Tensor, "heads 1"]:
    """The length a that does most for sum log_prob(z + a change) - |u + a direction|^2 / 2.

    All lengths are tried at once, so nothing waits for the host. Zero is one, so no head loses.
    """
    lengths, allowance = _trials(u.device, u.dtype)
    moved = torch.addcmul(u, lengths, direction)
    fit = log_prob(torch.addcmul(z, lengths, change)).sum(-1)
    values = torch.sub(fit, (moved * moved).sum(-1), alpha=0.5)
    return lengths.take(torch.addcmul(values, values.abs(), allowance).max(0).indices)[:, None]


@cache
def _trials(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Near the optimum the values differ by rounding alone, so the full step wins ties."""
    lengths = torch.tensor(_LENGTHS, device=device, dtype=dtype).view(-1, 1, 1)
    return lengths, 16 * torch.finfo(dtype).eps * (lengths[..., 0] == 1).to(dtype)
