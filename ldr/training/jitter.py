"""How a point estimate integrates its effects out.

At their joint mode with the effects, scales are far too large. So each whitened effect has a normal
posterior, whose mean stands in the position, and a step takes its gradient at a draw from that
(Kingma and Welling's reparameterisation). The optimiser then climbs the ELBO.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ldr.nn.effects import LOG_SPREADS
from ldr.nn.prior import ModelPrior


class Jitter:
    """The draw for one batch. It leaves alone a position that has no such posteriors."""

    def __init__(self, prior: ModelPrior, position: Tensor, seed: int, batch: int) -> None:
        self.position = position
        """Where to take the log posterior and its gradient."""
        self._offsets: Tensor | None = None
        if LOG_SPREADS not in prior.blocks:
            return
        self._log_spreads = prior.values(position)[LOG_SPREADS].flatten(1)
        count, first = self._log_spreads.shape[1], prior.starts[prior.network.effects.names[0]]
        self._effects = slice(first, first + count)
        self._spreads = slice(prior.starts[LOG_SPREADS], prior.starts[LOG_SPREADS] + count)
        # Random signs are the two-point Gauss-Hermite rule, which is exact for a normal posterior.
        # Two batches in turn take opposite ones, so that most of their noise cancels.
        key = np.random.SeedSequence([seed, batch // 2]).generate_state(1).item()
        generator = torch.Generator(position.device).manual_seed(key)
        noise = torch.empty_like(self._log_spreads).normal_(generator=generator).sign_()
        self._offsets = (-1) ** batch * noise * self._log_spreads.exp()
        self.position = position + pad(self._offsets, (first, prior.size - first - count))

    def elbo(self, log_posterior: Float[Tensor, " c"]) -> Float[Tensor, " c"]:
        """With the posteriors' entropy, up to a constant."""
        if self._offsets is None:
            return log_posterior
        return log_posterior + self._log_spreads.sum(1)

    def elbo_gradient(self, gradient: Float[Tensor, "c p"]) -> Float[Tensor, "c p"]:
        """From that of the log posterior, in place."""
        if self._offsets is not None:
            gradient[:, self._spreads] += gradient[:, self._effects] * self._offsets + 1
        return gradient
