"""The shape of a model: what turns weights into logits, and no weights."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

from ldr.errors import LDRError, check_at_least, check_choice
from ldr.model.backbone import Backbone
from ldr.model.built_in import BUILT_IN
from ldr.model.likelihoods import LIKELIHOODS

Weights = dict[str, Tensor]
"""Named weights with one leading axis, over chains in training and over draws afterwards.

    ldr.weight1 [c, d, l], ldr.bias1 [c, l], ldr.weight2 [c, l, k], ldr.bias2 [c, k]
    head.mean [c, a], head.factor [c, a, a]      theta ~ N(mean, factor factor')
    noise [c]                                    Gaussian labels only
    deviation [c]                                sigma_Pi, soft sharing only

Without sharing, the `ldr.*` entries have a second axis over tasks. With a backbone they are
`ldr.module.<name>`, for its trainable parameters and, after training, its BatchNorm statistics.
"""

SHARINGS = ("hard", "soft", "none")

_WIDEST_DEVIATING_LAYER = 64


@dataclass(frozen=True)
class Architecture:
    """An LDR phi under heads on [phi(x), the first `direct` inputs, 1].

    Unless there is a `backbone`, phi is a tanh network, inputs -> hidden -> features.
    """

    inputs: int
    hidden: int
    features: int
    """Zero leaves the network out, which gives a linear mixed model."""
    direct: int = 0
    likelihood: str = "bernoulli"
    sharing: str = "hard"
    backbone: Backbone | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_at_least("features", self.features, 0)
        check_at_least("hidden", self.hidden, 1 if self.features and not self.backbone else 0)
        check_choice("likelihood", self.likelihood, LIKELIHOODS)
        check_choice("sharing", self.sharing, SHARINGS)
        if self.backbone and self.sharing != "hard":
            raise LDRError(f"sharing={self.sharing} needs the tanh network: model.backbone=tanh.")
        if self.sharing == "soft" and not self.features:
            raise LDRError("sharing=soft varies the LDR's weights, and this model has no LDR.")
        if self.sharing == "soft" and not self.deviating_layers:
            raise LDRError(
                f"sharing=soft needs a layer with at most {_WIDEST_DEVIATING_LAYER} inputs, "
                f"but these have {self.inputs} and {self.hidden}. Lower model.hidden."
            )

    def to_json(self) -> dict[str, Any]:
        """A user's module is recorded by its name, which is only ever shown in a message."""
        sizes = {f.name: getattr(self, f.name) for f in fields(self)}
        if not (backbone := self.backbone):
            return sizes
        return sizes | {
            "backbone": {
                "kind": backbone.kind,
                "name": backbone.name,
                "shape": list(backbone.shape),
                "integer": backbone.integer,
            }
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], module: nn.Module | None = None) -> "Architecture":
        record = data["backbone"]
        custom = bool(record) and record["kind"] == "custom"
        if custom and module is None:
            raise LDRError(
                f"This model's LDR is a custom module, {record['name']!r}, and no code is run from "
                "a saved file. Pass one in: backbone=module in Python, or "
                "backbone._target_=package.Class on the command line."
            )
        if not custom and module is not None:
            raise LDRError("This model's LDR is built in, so it takes no backbone.")
        if not record:
            return cls(**data)
        shape = tuple(record["shape"])
        if module is None:
            with torch.random.fork_rng(devices=[]):
                module = BUILT_IN[record["kind"]](shape, data["hidden"], data["features"])
        backbone = Backbone(module, shape, record["integer"], record["kind"])
        if backbone.features != data["features"]:
            raise LDRError(
                f"This {backbone.name} returns {backbone.features} features, but the model was "
                f"trained on {data['features']}."
            )
        return cls(**{**data, "backbone": backbone})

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
