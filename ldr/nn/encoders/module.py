"""Any `nn.Module` as the LDR, run under weights that it does not own."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _NormBase

from ldr.errors import LDRError
from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Block, inverse_gamma_scale, register
from ldr.nn.encoders.base import Encoder

_PREFIX = "ldr.module."
_PROBE_ROWS = 3
_CHUNK_NUMBERS, _GPU_FACTOR = 1 << 18, 16


class ModuleEncoder(Encoder):
    """A private copy of a module that maps [rows, *shape] to [rows, features].

    The copy's parameters never change: they are the centre of the prior. Each call takes the
    trainable ones from the weights `ldr.module.*`.

    Args:
        integer: Whether the module takes integers, such as token ids.
    """

    kind, custom = "custom", True
    _like: Tensor

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], hidden: int = 0, integer: bool = False
    ) -> None:
        super().__init__(math.prod(shape), hidden, features=0)
        self.name, self.shape, self.integer = type(module).__name__, shape, integer
        try:
            self.module = copy.deepcopy(module).float().cpu()
        except (RuntimeError, TypeError) as error:
            raise LDRError(f"The backbone {self.name} cannot be copied: {error}") from error
        register(self, _like=torch.zeros((), dtype=torch.float32))
        # What was handed over in eval mode, such as a frozen BatchNorm, stays in it.
        self._trains = [part.training for part in self.module.modules()]
        self.features = self._probe()

    def blocks(self, columns: int, copies: tuple[int, ...]) -> dict[str, Block]:
        blocks = {k: Block(tuple(w.shape), _spread(w), w.cpu()) for k, w in self._centres().items()}
        return blocks | {"ldr.scales": Block((len(blocks),), 1.0, optimisable=False)}

    def weights(self, values: Weights, centres: Weights, columns: Tensor) -> Weights:
        """w ~ N(w0, s^2 spread^2) in each tensor, where w0 is the module as it was given."""
        names = [name for name in values if name.startswith(_PREFIX)]
        scales = inverse_gamma_scale(values["ldr.scales"]).unbind(-1)
        return {
            name: centres[name].lerp(values[name], scale.view(-1, *[1] * centres[name][0].ndim))
            for name, scale in zip(names, scales, strict=True)
        }

    def forward(
        self, weights: Weights, inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        self._set_mode(training and len(inputs) > 1)  # BatchNorm refuses to train on one row
        rows = inputs.to(torch.long if self.integer else self._like.dtype).view(-1, *self.shape)
        numbers = _CHUNK_NUMBERS * (1 if inputs.is_cpu else _GPU_FACTOR)
        chunks = [rows] if training else rows.split(numbers // inputs.shape[1] + 1)
        features = [
            torch.cat([self._run(own, chunk) for chunk in chunks]) for own in self._copies(weights)
        ]
        return torch.stack(features).to(inputs.dtype)

    @torch.no_grad()
    def statistics(self, weights: Weights, batches: Iterable[Tensor]) -> Weights:
        """BatchNorm's means and variances under each draw. Running ones mix all the draws."""
        probe = copy.deepcopy(self)
        probe._set_mode(True)
        norms = {
            name: part
            for name, part in probe.module.named_modules()
            if isinstance(part, _NormBase) and part.training and part.track_running_stats
        }
        if not norms:
            return {}
        inputs, found = list(batches), []
        for draw in range(len(weights["head.mean"])):
            for norm in norms.values():
                norm.reset_running_stats()
            for count, batch in enumerate(inputs, 1):
                for norm in norms.values():
                    norm.momentum = 1 / count  # a plain mean
                probe({k: w[draw : draw + 1] for k, w in weights.items()}, batch, training=True)
            found.append(
                {
                    _PREFIX + f"{name}.{kind}".lstrip("."): getattr(norm, kind).clone()
                    for name, norm in norms.items()
                    for kind in ("running_mean", "running_var")
                }
            )
        return {name: torch.stack([each[name] for each in found]) for name in found[0]}

    def describe(self) -> str:
        return f"LDR {self.name} {'x'.join(map(str, self.shape))}-{self.features}"

    def in_double(self, weights: Weights) -> Weights:
        """The module itself runs in float32."""
        others = {name: x for name, x in weights.items() if not name.startswith(_PREFIX)}
        return weights | super().in_double(others)

    def gpu_batch_rows(self, cpu_rows: int, affordable: int) -> int:
        """Nothing says what memory a user's module needs."""
        return cpu_rows

    def to_json(self) -> dict[str, Any]:
        """The module's name is only ever shown in a message."""
        shape = list(self.shape)
        return {"kind": self.kind, "name": self.name, "shape": shape, "integer": self.integer}

    def saved_state(self) -> dict[str, Tensor]:
        return self.module.state_dict()

    def user_module(self) -> nn.Module | None:
        self._set_mode(True)  # as it was given
        return self.module if self.custom else None

    def trained(self) -> list[str]:
        return list(self._centres())

    def restore(self, state: dict[str, Tensor], trained: Iterable[str]) -> None:
        own = self.module.state_dict()
        for name in sorted(own.keys() | state.keys()):
            given, saved = (list(x[name].shape) if name in x else "absent" for x in (own, state))
            if given != saved:
                raise LDRError(
                    f"This {self.name} is not the backbone that was trained: its {name!r} is "
                    f"{given}, and the saved one is {saved}."
                )
        self.module.load_state_dict(state)
        names = set(trained)
        for name, value in self.module.named_parameters():
            value.requires_grad_(_PREFIX + name in names)

    def _centres(self) -> Weights:
        named = self.module.named_parameters()
        return {_PREFIX + name: value.detach() for name, value in named if value.requires_grad}

    def _run(self, own: dict[str, Tensor], rows: Tensor) -> Tensor:
        """A module may change its input in place, and may squeeze a single row's axis away."""
        return functional_call(self.module, own, rows.clone()).reshape(len(rows), -1)

    def _copies(self, weights: Weights) -> list[dict[str, Tensor]]:
        own = {
            name.removeprefix(_PREFIX): value.to(self._like.dtype).unbind()
            for name, value in weights.items()
            if name.startswith(_PREFIX)
        }
        return [{k: w[i] for k, w in own.items()} for i in range(len(weights["head.mean"]))]

    def _set_mode(self, training: bool) -> None:
        for part, trains in zip(self.module.modules(), self._trains, strict=True):
            part.training = training and trains

    def _probe(self) -> int:
        """The number of features. This call also gives lazy layers their sizes."""
        rows = torch.zeros(
            _PROBE_ROWS, *self.shape, dtype=torch.long if self.integer else torch.float32
        )
        self._set_mode(False)
        try:
            with torch.no_grad():
                output = self.module(rows)
        except Exception as error:
            raise LDRError(
                f"The backbone {self.name} fails on {_PROBE_ROWS} rows of inputs, of shape "
                f"{list(rows.shape)}: {error}"
            ) from error
        self._set_mode(True)
        shape = list(output.shape) if isinstance(output, Tensor) else []
        if len(shape) != 2 or shape[0] != _PROBE_ROWS or not math.prod(shape):
            found = f"the shape {shape}" if shape else f"a {type(output).__name__}"
            raise LDRError(
                f"A backbone must return a tensor of shape [rows, features], but {self.name} "
                f"turned {list(rows.shape)} into {found}."
                + (" End it with nn.Flatten()." if len(shape) > 2 else "")
            )
        return shape[1]


def _spread(given: Tensor) -> float:
    """As in the tanh network, unless a matrix starts wider, as an embedding does."""
    if given.dim() < 2 or not given.numel():
        return 0.3
    return max(given[0].numel() ** -0.5, float(given.square().mean().sqrt()))
