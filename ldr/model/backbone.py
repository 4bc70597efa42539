"""Any `nn.Module` as the LDR, run under weights that it does not own."""

import copy
import math
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _NormBase

from ldr.errors import LDRError

_PREFIX = "ldr.module."
_PROBE_ROWS = 3
_CHUNK_NUMBERS, _GPU_FACTOR = 1 << 18, 16


class Backbone(nn.Module):
    """A private copy of a module that maps [rows, *shape] to [rows, features].

    The copy's parameters never change: they are the centre of the prior. Each call takes the
    trainable ones from `weights`, whose leading axis runs over chains or draws.

    Args:
        integer: Whether the module takes integers, such as token ids.
        kind: The module's name in `BUILT_IN`, or `custom`.
    """

    _like: Tensor

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], integer: bool = False, kind: str = "custom"
    ) -> None:
        super().__init__()
        try:
            self.module = copy.deepcopy(module).float().cpu()
        except (RuntimeError, TypeError) as error:
            raise LDRError(
                f"The backbone {type(module).__name__} cannot be copied: {error}"
            ) from error
        self.shape, self.integer = shape, integer
        self.name, self.kind = type(module).__name__, kind
        self.register_buffer("_like", torch.zeros((), dtype=torch.float32), persistent=False)
        # What was handed over in eval mode, such as a frozen BatchNorm, stays in it.
        self._trains = [part.training for part in self.module.modules()]
        self.features = self._probe()

    def centres(self) -> dict[str, Tensor]:
        """The trainable parameters, under their names among the weights."""
        named = self.module.named_parameters()
        return {_PREFIX + name: value.detach() for name, value in named if value.requires_grad}

    def forward(
        self, weights: dict[str, Tensor], inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        """Outside training, a row's features do not depend on the rows beside it."""
        self._set_mode(training and len(inputs) > 1)  # BatchNorm refuses to train on one row
        rows = inputs.to(torch.long if self.integer else self._like.dtype).view(-1, *self.shape)
        numbers = _CHUNK_NUMBERS * (1 if inputs.is_cpu else _GPU_FACTOR)
        chunks = [rows] if training else rows.split(numbers // inputs.shape[1] + 1)
        features = [
            torch.cat([self._run(own, chunk) for chunk in chunks]) for own in self._copies(weights)
        ]
        return torch.stack(features).to(inputs.dtype)

    @torch.no_grad()
    def statistics(
        self, weights: dict[str, Tensor], batches: Iterable[Tensor]
    ) -> dict[str, Tensor]:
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

    def restore(self, state: dict[str, Tensor], trained: Iterable[str]) -> None:
        """Become the module that a model was trained with: its values, and what was frozen."""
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

    def _run(self, own: dict[str, Tensor], rows: Tensor) -> Tensor:
        """A module may change its input in place, and may squeeze a single row's axis away."""
        return functional_call(self.module, own, rows.clone()).reshape(len(rows), -1)

    def _copies(self, weights: dict[str, Tensor]) -> list[dict[str, Tensor]]:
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
