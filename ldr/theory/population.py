"""Sequential Monte Carlo: log E_theta exp(potential), for many repeats at once.

Plain averaging over P draws from the prior cannot see past log P nats. So the potential grows in
small steps, and whenever the weights become uneven the candidates are resampled and moved. That
needs the prior's density; without one this is plain averaging. Either way it knows when it fails.
"""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from ldr.theory.family import Family

Potential = Callable[[Tensor, slice], Tensor]
"""From the candidates [r, P, N] of a slice of the repeats, and that slice, to [r, P]."""

_CHUNK_NUMBERS = 1 << 18
_LARGEST_SHARE = 0.04
_ACCEPTANCE = 0.3


class Population:
    """Weighted candidates for each repeat.

    The `truth` that made the data is an exact draw from the posterior. If it is given, it rides
    along as candidate zero: it keeps the average finite when no other rule fits, and the weight
    that it takes shows when the others have fallen behind. It has no offspring while any survive.
    """

    def __init__(
        self, family: Family, repeats: int, size: int, generator: Generator, truth: Tensor | None
    ) -> None:
        self.family, self.generator, self._first = family, generator, int(truth is not None)
        self.theta = family.sample_prior(repeats * size, generator).view(repeats, size, -1)
        if truth is not None:
            self.theta = torch.cat([truth.unsqueeze(1), self.theta], dim=1)
        self.potential = self.theta.new_zeros(self.theta.shape[:2])
        self._settled = self.potential.clone()
        self._log_mean, self._failed = self.potential[:, 0].double(), False
        self._step = self.theta.new_full((repeats, 1, 1), self.theta.shape[-1] ** -0.5)

    def evaluate(self, potential: Potential, cost: int, theta: Tensor | None = None) -> Tensor:
        """A few repeats at a time, so that `cost` numbers for each candidate stay in the cache."""
        theta = self.theta if theta is None else theta
        step = _CHUNK_NUMBERS // (theta.shape[1] * cost) + 1
        parts = (slice(start, start + step) for start in range(0, len(theta), step))
        return torch.cat([potential(theta[some], some) for some in parts])

    def weights(self, tilt: Tensor | float = 0.0) -> Float[Tensor, "R P"]:
        return (self.potential - self._settled + tilt).softmax(-1)

    def log_mean(self, tilt: Tensor | float = 0.0) -> tuple[Float[Tensor, " R"], bool]:
        """log E exp(potential + tilt) under the prior, and whether the samples have run out."""
        logs, weights = (self.potential - self._settled + tilt).double(), self.weights(tilt)
        size = logs.shape[1]
        # The log of an average is off by half its relative variance: down, or with the truth up.
        variance = weights.square().sum(-1) - 1 / size
        latest = logs.logsumexp(-1) - math.log(size) + (0.5 - self._first) * variance
        share = max(variance.mean(), weights[:, 0].mean() - 1 / size if self._first else 0)
        return self._log_mean + latest, self._failed or not share <= _LARGEST_SHARE

    def refresh(self, potential: Potential, cost: int) -> None:
        """If the weights have become uneven, resample, and take Metropolis steps on `potential`."""
        weights, first = self.weights(), self._first
        uneven = weights.square().sum(-1).mean() * weights.shape[1] > 1.7
        if not uneven or not weights.isfinite().all() or self.family.log_prior(self.theta) is None:
            return
        self._log_mean, self._failed = self.log_mean()
        weights[:, :first] = 1e-30
        chosen = torch.multinomial(
            weights, weights.shape[1] - first, True, generator=self.generator
        )
        donors = self.theta[:, first:].clone()  # from before, when they were all different
        theta, values = _take(self.theta, chosen), self.potential.gather(1, chosen)
        for _ in range(3 + 2 * theta.shape[-1]):
            theta, values = self._move(theta, values, donors, potential, cost)
        self.theta[:, first:], self.potential[:, first:] = theta, values
        self._settled = self.potential.clone()

    def _move(
        self, theta: Tensor, values: Tensor, donors: Tensor, potential: Potential, cost: int
    ) -> tuple[Tensor, Tensor]:
        """Differences between candidates have the posterior's own shape, and make the proposals."""
        generator = self.generator
        one, other = torch.randint(theta.shape[1], (2, *values.shape), generator=generator)
        lengths = self._step * torch.randn(*values.shape, 1, generator=generator).mul_(0.5).exp_()
        proposal = torch.addcmul(theta, lengths, _take(donors, one) - _take(donors, other))
        before, after = self.family.log_prior(theta), self.family.log_prior(proposal)
        assert before is not None and after is not None
        proposal = torch.where(after.unsqueeze(-1) > -math.inf, proposal, theta)
        proposed = self.evaluate(potential, cost, proposal)
        threshold = torch.rand(values.shape, generator=generator).log_()
        accepted = proposed + after - values - before > threshold
        self._step = self._step * (accepted.float().mean(1) - _ACCEPTANCE).exp().view(-1, 1, 1)
        return torch.where(accepted[..., None], proposal, theta), proposed.where(accepted, values)


def _take(theta: Tensor, index: Tensor) -> Tensor:
    return theta.take_along_dim(index.unsqueeze(-1), dim=1)
