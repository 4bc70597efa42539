"""Any `nn.Module` as the LDR, run under weights that it does not own."""

import copy
import inspect
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.func import functional_call

from ldr.errors import LDRError
from ldr.inference.arithmetic import without_tf32
from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Block, inverse_gamma_scale
from ldr.nn.encoders.base import Encoder
from ldr.nn.encoders.frozen import FeatureCache, standardisation
from ldr.ragged.packing import Inputs, Packing

PREFIX = "ldr.module."
"""Of the names of the module's tensors among the weights."""

_STANDARD = ".standard."  # in a saved state, where none of a module's names can begin with a dot
_PROBE_ROWS, _SAMPLE_ROWS = 3, 2048
_CHUNK_NUMBERS, _GPU_FACTOR = 1 << 18, 16
_ROWS_TIMES_WEIGHTS, _FEWEST_ROWS = 1 << 31, 16


class ModuleEncoder(Encoder):
    """A private copy of a module that maps [rows, *shape] to [rows, features].

    The copy's parameters never change: they are the centre of the prior. Each call takes the
    trainable ones from the weights `ldr.module.*`. A module that has none is `frozen`.

    Args:
        integer: Whether the module takes integers, such as token ids.
        packing: How the rows hold its inputs, if those are not one tensor of one shape.
    """

    kind, custom = "custom", True

    def __init__(
        self,
        module: nn.Module,
        shape: tuple[int, ...],
        hidden: int = 0,
        integer: bool = False,
        packing: Packing | None = None,
    ) -> None:
        super().__init__(math.prod(shape), hidden, features=0)
        self.name, self.shape, self.integer = type(module).__name__, shape, integer
        self.packing = packing
        try:
            self.module = copy.deepcopy(module).float().cpu()
        except (RuntimeError, TypeError) as error:
            raise LDRError(f"The backbone {self.name} cannot be copied: {error}") from error
        self.remember_modes()
        self.features = self._probe()
        self._trained, self._cache = self.trained(), FeatureCache()
        self._standard: dict[str, Tensor] = {}
        weights = sum(parameter.numel() for parameter in self.module.parameters())
        self.most_rows = max(_ROWS_TIMES_WEIGHTS // (weights + 1), _FEWEST_ROWS)
        """To run at once. Nothing but its weights hints at the memory that a module needs."""

    @property
    def frozen(self) -> bool:
        """Whether it was given with no parameter to train."""
        return not self._trained

    def blocks(self, columns: int, copies: tuple[int, ...]) -> dict[str, Block]:
        centres = {name: weight.detach() for name, weight in self.trainable().items()}
        blocks = {k: Block(tuple(w.shape), spread(w), w.cpu()) for k, w in centres.items()}
        return blocks | {"ldr.scales": Block((len(blocks),), 1.0, optimisable=False)}

    def weights(self, values: Weights, centres: Weights, columns: Tensor) -> Weights:
        """w ~ N(w0, s^2 spread^2) in each tensor, where w0 is the module as it was given."""
        names = [name for name in values if name.startswith(PREFIX)]
        scales = inverse_gamma_scale(values["ldr.scales"]).unbind(-1)
        return {
            name: centres[name].lerp(values[name], scale.view(-1, *[1] * centres[name][0].ndim))
            for name, scale in zip(names, scales, strict=True)
        }

    def forward(
        self, weights: Weights, inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        copies = self._copies(weights)
        if self.frozen and not copies[0]:
            return self._frozen_features(inputs).to(inputs.dtype).expand(len(copies), -1, -1)
        return torch.stack([self.run(own, inputs, training) for own in copies]).to(inputs.dtype)

    def all_at_once(self, weights: Weights, inputs: Tensor) -> Float[Tensor, "c rows k"]:
        """`forward` outside training, with no chunks and no cache, so that it can be recorded."""
        copies = self._copies(weights)

        def run(own: dict[str, Tensor]) -> Tensor:
            return self._call(own, inputs, training=False).reshape(-1, self.features)

        if self.frozen and not copies[0]:
            return self._standardised(run({})).to(inputs.dtype).expand(len(copies), -1, -1)
        return torch.stack([run(own) for own in copies]).to(inputs.dtype)

    def run(self, own: dict[str, Tensor], inputs: Tensor, training: bool) -> Tensor:
        """[rows, features], with these tensors in place of the module's."""
        numbers = _CHUNK_NUMBERS * (1 if inputs.is_cpu else _GPU_FACTOR)
        most = len(inputs) if training else min(numbers // inputs.shape[1] + 1, self.most_rows)
        if not (self.packing and self.packing.ragged):
            return torch.cat([self._run(own, rows, training) for rows in inputs.split(most)])
        parts = [part for group in self.packing.groups(inputs) for part in group.split(most)]
        features = torch.cat([self._run(own, inputs[part], training) for part in parts])
        return features[torch.cat(parts).argsort()]

    def prepare(self, rows: int, batches: Iterable[Tensor]) -> None:
        """A frozen module's features are standardised, since no weight of its can rescale them."""
        self._cache.reserve(2 * rows)  # a row may be padded in more than one way
        sample: list[Tensor] = []
        for inputs in batches if self.frozen else ():
            sample.append(self._frozen_features(inputs))
            if sum(map(len, sample)) >= _SAMPLE_ROWS:
                break
        if sample:
            self._standard = standardisation(torch.cat(sample))

    @torch.no_grad()
    def statistics(self, weights: Weights, batches: Iterable[Tensor]) -> Weights:
        """BatchNorm's means and variances under each draw. Running ones mix all the draws."""
        if self.frozen or not self._norms():
            return {}
        probe = copy.deepcopy(self)
        norms, inputs, found = probe._norms(), list(batches), []
        for draw in range(len(weights["head.mean"])):
            for norm in norms.values():
                norm.reset_running_stats()
            for count, batch in enumerate(inputs, 1):
                for norm in norms.values():
                    norm.momentum = 1 / count  # a plain mean
                probe({k: w[draw : draw + 1] for k, w in weights.items()}, batch, training=True)
            found.append(
                {
                    PREFIX + f"{name}.{kind}".lstrip("."): getattr(norm, kind).clone()
                    for name, norm in norms.items()
                    for kind in ("running_mean", "running_var")
                }
            )
        return {name: torch.stack([each[name] for each in found]) for name in found[0]}

    def describe(self) -> str:
        return f"LDR {self.name} {'x'.join(map(str, self.shape))}-{self.features}"

    def in_double(self, weights: Weights) -> Weights:
        """The module itself runs in float32."""
        others = {name: x for name, x in weights.items() if not name.startswith(PREFIX)}
        return weights | super().in_double(others)

    def batch_rows(self, usual: int) -> int:
        return min(usual, self.most_rows) if self.custom and not self.frozen else usual

    def gpu_batch_rows(self, cpu_rows: int, affordable: int) -> int:
        """Nothing says what memory a user's module needs."""
        return cpu_rows

    def to_json(self) -> dict[str, Any]:
        """The module's name is only ever shown in a message."""
        record = {"kind": self.kind, "name": self.name, "shape": list(self.shape)}
        packing = {"packing": asdict(self.packing)} if self.packing else {}
        return record | {"integer": self.integer} | packing

    def saved_state(self) -> dict[str, Tensor]:
        return self.module.state_dict() | {_STANDARD + k: x for k, x in self._standard.items()}

    def user_module(self) -> nn.Module | None:
        self._set_modes(self._trains)  # as it was given
        return self.module if self.custom else None

    def check_frozen(self) -> None:
        if self.trained() != self._trained:
            raise LDRError(
                f"The parameters of {self.name} cannot be frozen or unfrozen during this run. For "
                "that, give the backbone unfrozen, and use hyperposterior='point'."
            )

    def as_rows(self, inputs: Any) -> Tensor:
        if not self.packing:
            return super().as_rows(inputs)
        given = Packing.of(inputs)
        # A training batch's packed rows are floats, and would otherwise pass for ragged integers.
        floats, usual = (each.dtypes.count("float") for each in (given, self.packing))
        if floats > usual or not self.packing.accepts(given):
            raise LDRError(
                f"Give a whole training batch, or {self.packing.describe()} as in training."
            )
        return torch.from_numpy(self.packing.pack([self.packing.fields(inputs)]))

    def exposed(self) -> nn.Module:
        return self.module

    def trained(self) -> list[str]:
        return list(self.trainable())

    def trainable(self) -> dict[str, nn.Parameter]:
        """The module's parameters that require gradients, by their names among the weights."""
        named = self.module.named_parameters()
        return {PREFIX + name: value for name, value in named if value.requires_grad}

    def restore(self, state: dict[str, Tensor], trained: Iterable[str]) -> None:
        own = self.module.state_dict()
        standard = {name: x for name, x in state.items() if name.startswith(_STANDARD)}
        state = {name: x for name, x in state.items() if name not in standard}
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
            value.requires_grad_(PREFIX + name in names)
        self._trained, self._cache = self.trained(), FeatureCache()
        self._standard = {name.removeprefix(_STANDARD): x.cpu() for name, x in standard.items()}

    def remembering(self, other: Encoder) -> Encoder:
        if not isinstance(other, ModuleEncoder):
            return self
        shallow = copy.copy(self)
        shallow._cache = other._cache
        return shallow

    def remember_modes(self) -> None:
        """What is now in eval mode, such as a frozen BatchNorm, stays in it through training."""
        self._trains = [part.training for part in self.module.modules()]

    @property
    def _dtype(self) -> torch.dtype:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)

    @torch.no_grad()
    def _frozen_features(self, inputs: Tensor) -> Tensor:
        # In full precision, since the final pass uses what training has remembered.
        with torch.autocast(inputs.device.type, enabled=False):
            features = self._cache(lambda rows: self.run({}, rows, training=False), inputs)
        return self._standardised(features)

    def _standardised(self, features: Tensor) -> Tensor:
        if not self._standard:
            return features
        return (features - self._standard["centre"].to(features)) / self._standard["scale"]

    def _run(self, own: dict[str, Tensor], rows: Tensor, training: bool) -> Tensor:
        """A module may squeeze a single row's axis away, and BatchNorm refuses to train on one."""
        with nullcontext() if training or rows.is_cpu else without_tf32():
            return self._call(own, rows, training and len(rows) > 1).reshape(len(rows), -1)

    def _call(self, own: dict[str, Tensor], rows: Tensor, training: bool) -> Any:
        """On a copy of the rows, which a module may change in place."""
        inputs: Inputs
        if self.packing:
            inputs = self.packing.unpack(rows, self._dtype)
        else:
            inputs = rows.to(torch.long if self.integer else self._dtype, copy=True)
            inputs = inputs.view(-1, *self.shape)
        positional, named = _arguments(self.module, inputs)
        with self._in_mode(training):
            if own:
                return functional_call(self.module, own, positional, named)
            return self.module(*positional, **named)

    def _copies(self, weights: Weights) -> list[dict[str, Tensor]]:
        dtype = self._dtype
        own = {
            name.removeprefix(PREFIX): value.to(dtype).unbind()
            for name, value in weights.items()
            if name.startswith(PREFIX)
        }
        return [{k: w[i] for k, w in own.items()} for i in range(len(weights["head.mean"]))]

    def _norms(self) -> dict[str, Any]:
        parts = zip(self.module.named_modules(), self._trains, strict=True)
        tracking = (named for named, trains in parts if trains)
        return {name: x for name, x in tracking if getattr(x, "track_running_stats", False)}

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        before = [part.training for part in self.module.modules()]
        self._set_modes([training and trains for trains in self._trains])
        try:
            yield
        finally:
            self._set_modes(before)

    def _set_modes(self, modes: list[bool]) -> None:
        for part, training in zip(self.module.modules(), modes, strict=True):
            part.training = training

    def _probe(self) -> int:
        """The number of features. This call also gives lazy layers their sizes."""
        rows, given = torch.zeros(_PROBE_ROWS, self.inputs), str([_PROBE_ROWS, *self.shape])
        described = f"of shape {given}"
        if self.packing:
            rows, given = self.packing.ones(_PROBE_ROWS), self.packing.describe()
            described = f"each {given}"
        try:
            with torch.no_grad():
                output = self._call({}, rows, training=False)
        except Exception as error:
            raise LDRError(
                f"The backbone {self.name} fails on {_PROBE_ROWS} rows of inputs, {described}: "
                f"{error}"
            ) from error
        shape = list(output.shape) if isinstance(output, Tensor) else []
        if len(shape) != 2 or shape[0] != _PROBE_ROWS or not math.prod(shape):
            found = f"the shape {shape}" if shape else f"a {type(output).__name__}"
            raise LDRError(
                f"A backbone must return a tensor of shape [rows, features], but {self.name} "
                f"turned {given} into {found}."
                + (" End it with nn.Flatten()." if len(shape) > 2 else "")
            )
        return shape[1]


def spread(given: Tensor) -> float:
    """A tensor's prior s.d.: as in the tanh network, unless it starts wider, as embeddings do."""
    if given.dim() < 2 or not given.numel():
        return 0.3
    return max(given[0].numel() ** -0.5, float(given.detach().square().mean().sqrt()))


def _arguments(module: nn.Module, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict or a tuple is spread over `forward`'s parameters if they fit, or else passed whole."""
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    positional, named = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    try:
        inspect.signature(module.forward).bind(*positional, **named)
    except TypeError:
        return (inputs,), {}
    return positional, named
