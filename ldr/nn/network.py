"""An encoder under Bayesian heads: from shared weights and a batch to evidence and predictions."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ldr.inference.arithmetic import full_precision
from ldr.inference.gaussians import Heads
from ldr.inference.heads import Design, Fit, HeadInference
from ldr.inference.kernels import cpu
from ldr.inference.regression import Solution
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.predictive import Predictive
from ldr.nn.effects import Effects
from ldr.nn.encoders import Encoder, encoder_from_json
from ldr.nn.sharing import Sharing, sharing_named
from ldr.ragged.batch import Batch

_LARGEST_FUSED_HEAD, _MOST_FUSED_OVERLAP = 128, 3
_CHEAP_NETWORK = 4096  # weights, which cost the kernels less than a row of a head costs torch


@dataclass(frozen=True)
class Network:
    """Heads on [phi(x), `direct` inputs, 1], where phi is the encoder; and shared effects."""

    encoder: Encoder
    direct: int
    inference: HeadInference
    sharing: Sharing = field(default_factory=Sharing)
    effects: Effects = field(default_factory=Effects)
    selected: tuple[int, ...] = ()
    """The places of the direct inputs, unless they are the first."""
    fixed: tuple[int, ...] = ()
    """The places in a head of the weights that are the same in every task."""

    def __post_init__(self) -> None:
        self.sharing.check(self.encoder, self.likelihood)

    def to_json(self) -> dict[str, Any]:
        """The `architecture` of a saved model."""
        sizes = {"inputs": self.inputs, "hidden": self.hidden, "features": self.features}
        names = {"likelihood": self.likelihood.name, "sharing": self.sharing.name}
        saved: dict[str, Any] = {
            **sizes,
            "direct": self.direct,
            **names,
            "backbone": self.encoder.to_json(),
        }
        saved |= {"effects": self.effects.to_json()} if self.effects else {}
        saved |= {"fixed": list(self.fixed)} if self.fixed else {}
        return saved | ({"selected": list(self.selected)} if self.selected else {})

    @classmethod
    def from_json(
        cls,
        saved: dict[str, Any],
        inference: HeadInference,
        deviation: float | None,
        module: nn.Module | None,
    ) -> "Network":
        """The inverse of `to_json`, given the user's `module` if the LDR was one."""
        sharing = sharing_named(saved["sharing"], deviation)
        return cls(encoder_from_json(saved, module), 0, inference, sharing).laid_out_as(saved)

    def laid_out_as(self, saved: dict[str, Any]) -> "Network":
        """With the direct inputs and the effects of what `to_json` wrote."""
        effects = Effects.from_json(saved.get("effects"))
        selected, fixed = (tuple(saved.get(name, ())) for name in ("selected", "fixed"))
        return replace(
            self, direct=saved["direct"], effects=effects, selected=selected, fixed=fixed
        )

    def inferring(self, **changes: Any) -> "Network":
        """With these fields of its `inference` changed."""
        return replace(self, inference=replace(self.inference, **changes))

    @property
    def likelihood(self) -> Likelihood:
        """Of the labels."""
        return self.inference.likelihood

    @property
    def inputs(self) -> int:
        """The encoder's."""
        return self.encoder.inputs

    @property
    def hidden(self) -> int:
        """The encoder's units."""
        return self.encoder.hidden

    @property
    def features(self) -> int:
        """The encoder's outputs."""
        return self.encoder.features

    @cached_property
    def direct_places(self) -> np.ndarray:
        """Of the direct inputs among all."""
        return np.array(self.selected or range(self.direct), np.int64)

    @property
    def head_size(self) -> int:
        """Weights in a head: Baxter's a."""
        return self.features + self.direct + 1

    @property
    def latent_size(self) -> int:
        """The dimension of a task's posterior: its head and its deviation from the LDR."""
        return self.head_size + self.sharing.deviation_size(self.encoder)

    @property
    def fusible(self) -> bool:
        """Whether the CPU kernels can run the encoder as well as the heads."""
        usual = self.encoder.compiled and self.sharing.identical and self.likelihood.outputs == 1
        return usual and self.inference.compiles and self.head_size <= _LARGEST_FUSED_HEAD

    def fuses(self, batch: Batch) -> bool:
        """Whether they do on this batch. They run the encoder for each task that shares a row."""
        if not (self.fusible and batch.inputs.is_cpu) or torch.is_autocast_enabled("cpu"):
            return False
        if (self.inputs + self.features) * self.hidden <= _CHEAP_NETWORK:
            return True
        return int(batch.mask.count_nonzero()) <= _MOST_FUSED_OVERLAP * len(batch.inputs)

    def row_features(
        self, weights: Weights, inputs: Float[Tensor, "rows d"]
    ) -> Float[Tensor, "c rows n"]:
        """[phi(x), the direct inputs] under the shared LDR."""
        return self.with_inputs(self.encoder(weights, inputs), inputs)

    def with_inputs(self, features: Tensor, inputs: Tensor) -> Tensor:
        """The features, and then the direct inputs."""
        if not self.direct:
            return features
        places = _on(self.selected, inputs.device) if self.selected else slice(self.direct)
        return torch.cat([features, inputs[..., places].expand(*features.shape[:-1], -1)], dim=-1)

    def design(
        self, weights: Weights, batch: Batch, earlier: Heads | None = None, training: bool = False
    ) -> Design:
        """The batch's logits, as linear in each task's posterior. `earlier` heads fix its basis."""
        inputs = self.sharing.head_inputs(self, weights, batch, training)
        rigid, at = Design.of(inputs, weights), earlier.linearisation if earlier else None
        if (shift := self._shift(weights, batch)) is not None:
            rigid = rigid._replace(offset=rigid.offset + shift)
        with full_precision(batch.mask.device):
            return self.sharing.with_deviation(self, weights, batch, rigid, at)

    def evidence(self, weights: Weights, batch: Batch) -> tuple[Float[Tensor, "c tasks"], Solution]:
        """Each task's log evidence or ELBO in training, differentiable in the weights."""
        design = self.design(weights, batch, training=True)
        return self.inference.evidence(
            weights, design, batch.labels, batch.row_weights, batch.extras
        )

    @torch.no_grad()
    def fit(self, weights: Weights, batch: Batch, prior: Heads | None = None) -> Fit:
        """`HeadInference.fit` on a batch in float64, under weights from `Encoder.in_double`."""
        if not self.fuses(batch):
            design = self.design(weights, batch, prior)
            given = batch.labels, batch.row_weights, prior, batch.extras
            return self.inference.fit(weights, design, *given)
        start, method = None, (self.inference.posterior, self.likelihood)
        if prior:
            (start, _), earlier_noise = self.inference.apart(prior)
            batch = batch._replace(extras={**batch.extras, **earlier_noise})
        problem = weights, self.direct_places, batch, self._shift(weights, batch), start
        packed, *results, noise = cpu.fused.fit(*problem, *method)
        heads = Heads(packed, packed[..., :0])
        heads = heads.with_noise(noise) if self.likelihood.task_noise else heads
        return Fit(prior.updated(heads) if prior else heads, *results)

    @torch.no_grad()
    def predict(
        self, weights: Weights, batch: Batch, heads: Heads, arranged: Any = None
    ) -> Predictive:
        """Of each row that is not padding, task after task.

        Args:
            arranged: What `cpu.fused.arrange` makes of the weights, if that is at hand.
        """
        heads, noise = self.inference.apart(heads)
        if self.fuses(batch):
            arranged = arranged or cpu.fused.arrange(weights, self.inputs, self.direct_places)
            mean, variance = cpu.fused.logits(arranged, batch, heads.packed).unbind(-1)
            if (shift := self._shift(weights, batch)) is not None:
                mean = mean + shift
        else:
            mean, variance = heads.logits(*self.design(weights, batch, heads)[:2])
        if self.effects.levels:
            variance = variance + self.effects.variance(weights, batch)
        real = batch.mask.flatten().bool()
        padded = not real.all()

        def by_row(x: Tensor) -> Tensor:
            flat = x.expand(*x.shape[:-2], *batch.mask.shape).flatten(-2)
            return flat[..., real] if padded else flat

        def by_output(x: Tensor) -> Tensor:
            if (outputs := self.likelihood.outputs) == 1:
                return by_row(x)
            return by_row(x.unflatten(1, (-1, outputs)).transpose(1, 2)).mT

        extras = {name: by_row(x) for name, x in {**batch.extras, **noise}.items()}
        return self.inference.predictive(weights, by_output(mean), by_output(variance), extras)

    def _shift(self, weights: Weights, batch: Batch) -> Tensor | None:
        return self.effects.shift(weights, batch) if self.effects else None


@lru_cache(maxsize=64)
def _on(places: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept there, since a CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor(places, device=device)
