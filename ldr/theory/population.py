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

from ldr.errors import LDRError
from ldr.theory.family import Family

Potential = Callable[[Tensor, slice], Tensor]
"""From the candidates [r, P, N] of a slice of the repeats, and that slice, to [r, P]."""

_CHUNK_NUMBERS = 1 << 18
_LARGEST_SHARE = 0.04
_UNEVEN, _SMALLEST_PART = 1.7, 1e-6
_ACCEPTANCE = 0.3


class Population:
    """Weighted candidates for each repeat.

    The `truth` that made the data, if it is given, rides along as candidate zero. Usually it has
    no weight. But one noiseless example can rule out all the others, so there it counts as the
    exact posterior draw that it is. It has offspring only if no other survives.
    """

    def __init__(
        self, family: Family, repeats: int, size: int, generator: Generator, truth: Tensor | None
    ) -> None:
        self.family, self.generator, self._first = family, generator, int(truth is not None)
        self._counted = truth is not None and family.deterministic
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
        values = torch.cat([potential(theta[some], some) for some in parts])
        if values.isnan().any():
            raise LDRError(
                f"{type(self.family).__name__} gives NaN for a rule that its prior allows."
            )
        return values

    def weights(self, tilt: Tensor | float = 0.0) -> Float[Tensor, "R P"]:
        """Normalised, with `tilt` added to the potential."""
        return self._log_weights(tilt).softmax(-1)

    def log_mean(self, tilt: Tensor | float = 0.0) -> tuple[Float[Tensor, " R"], bool]:
        """log E exp(potential + tilt) under the prior, and whether the samples have run out."""
        logs, size = self._log_weights(tilt).double(), self._size
        weights = logs.softmax(-1)
        # The log of an average is off by half its relative variance: down, or with the truth up.
        variance = weights.square().sum(-1) - 1 / size
        latest = logs.logsumexp(-1) - math.log(size) + (0.5 - self._counted) * variance
        share = max(variance.mean(), weights[:, 0].mean() - 1 / size if self._counted else 0)
        return self._log_mean + latest, self._failed or not share <= _LARGEST_SHARE

    def absorb(self, old: Potential, new: Potential, cost: int) -> None:
        """Add `new` to the potential, which is `old`: in parts, if at once would be too much."""
        gradual = not self.family.deterministic and self.family.log_prior(self.theta) is not None
        done = 0.0

        def partial(theta: Tensor, some: slice) -> Tensor:
            return old(theta, some) + done * new(theta, some) if done else old(theta, some)

        while done < 1:
            self.refresh(partial, cost)
            gain, part = self.evaluate(new, cost // 16 + 1), 1 - done
            while gradual and part > _SMALLEST_PART and self._unevenness(part * gain) > 2 * _UNEVEN:
                part /= 2
            self.potential, done = self.potential + part * gain, done + part

    @property
    def _size(self) -> int:
        return self.theta.shape[1] - self._first + self._counted

    def _log_weights(self, tilt: Tensor | float) -> Tensor:
        logs = self.potential - self._settled + tilt
        logs[:, : self._first - self._counted] = -math.inf
        return logs

    def _unevenness(self, tilt: Tensor | float = 0.0) -> float:
        """The number of candidates over their effective number."""
        return float(self.weights(tilt).square().sum(-1).mean()) * self._size

    def refresh(self, potential: Potential, cost: int) -> None:
        """If the weights have become uneven, resample, and take Metropolis steps on `potential`."""
        if not self._unevenness() > _UNEVEN or self.family.log_prior(self.theta) is None:
            return
        weights, first = self.weights(), self._first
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
