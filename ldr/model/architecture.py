"""The shape of a model: what turns weights into logits, and no weights."""

from dataclasses import dataclass

from torch import Tensor

from ldr.errors import LDRError, check_at_least, check_choice
from ldr.model.likelihoods import LIKELIHOODS

Weights = dict[str, Tensor]
"""Named weights with one leading axis, over chains in training and over draws afterwards.

    ldr.weight1 [c, d, l], ldr.bias1 [c, l], ldr.weight2 [c, l, k], ldr.bias2 [c, k]
    head.mean [c, a], head.factor [c, a, a]      theta ~ N(mean, factor factor')
    noise [c]                                    Gaussian labels only
    deviation [c]                                sigma_Pi, soft sharing only

Without sharing, the `ldr.*` entries have a second axis over tasks.
"""

SHARINGS = ("hard", "soft", "none")

_WIDEST_DEVIATING_LAYER = 64


@dataclass(frozen=True)
class Architecture:
    """A d -> l -> k tanh network under heads on [phi(x), the first `direct` inputs, 1]."""

    inputs: int
    hidden: int
    features: int
    """Zero leaves the network out, which gives a linear mixed model."""
    direct: int = 0
    likelihood: str = "bernoulli"
    sharing: str = "hard"

    def __post_init__(self) -> None:
        check_at_least("features", self.features, 0)
        check_at_least("hidden", self.hidden, 1 if self.features else 0)
        check_choice("likelihood", self.likelihood, LIKELIHOODS)
        check_choice("sharing", self.sharing, SHARINGS)
        if self.sharing == "soft" and not self.features:
            raise LDRError("sharing=soft varies the LDR's weights, and this model has no LDR.")
        if self.sharing == "soft" and not self.deviating_layers:
            raise LDRError(
                f"sharing=soft needs a layer with at most {_WIDEST_DEVIATING_LAYER} inputs, "
                f"but these have {self.inputs} and {self.hidden}. Lower model.hidden."
            )

    @property
    def head_size(self) -> int:
        """Weights in a head: Baxter's a."""
        return self.features + self.direct + 1

    @property
    def deviating_layers(self) -> dict[int, int]:
        """The fan-in of each layer in which a task may deviate, by layer number."""
        if self.sharing != "soft":
            return {}
        fan_in = {1: self.inputs, 2: self.hidden}
        return {layer: n for layer, n in fan_in.items() if n <= _WIDEST_DEVIATING_LAYER}

    @property
    def latent_size(self) -> int:
        """The dimension of a task's posterior: its head and its deviation from the LDR."""
        return self.head_size + sum(n + 1 for n in self.deviating_layers.values())
