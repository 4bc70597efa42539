"""A trained model as tensor operations alone, which `torch.export` and `ldr.export` can record.

Nothing here looks at a value or at the number of rows to decide what to do.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.utils import _pytree as pytree

from ldr.errors import LDRError
from ldr.inference.gaussians import Heads
from ldr.likelihoods import likelihood_from_json
from ldr.likelihoods.base import Weights
from ldr.likelihoods.extras import Extras
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.predictive import Predictive
from ldr.nn.encoders import Encoder, TanhEncoder
from ldr.nn.encoders.module import ModuleEncoder
from ldr.nn.encoders.tanh import activations
from ldr.nn.grids import Grids
from ldr.nn.network import Network
from ldr.nn.store import HeadStore
from ldr.ragged.batch import Batch

_NUMBERS_AT_ONCE = 1 << 22


class HeadTable(NamedTuple):
    """Every task's heads, ready to be looked up. The first row is the prior's.

    All is in float64, since rounding the roots would show in the intervals of large labels. The
    draws come last, so that unpacking a triangle copies them all at once.
    """

    mean: Float[Tensor, "tasks n c outputs"]
    root: Float[Tensor, "tasks triangle c outputs"]
    """A zero, then the lower triangle of `Heads.factor`'s inverse, which saves solving a system."""
    linearisation: Float[Tensor, "tasks k c outputs"]
    noise: Float[Tensor, "tasks moments c outputs"]
    """The mean and the variance of a task's noise level, if it has one."""

    @classmethod
    def of(cls, network: Network, store: HeadStore) -> "HeadTable":
        """Built a few tasks at a time, as the factors are inverted whole."""
        size, outputs = network.latent_size, network.likelihood.outputs
        step = _NUMBERS_AT_ONCE // (store.draws * outputs * size**2) + 1
        numbers, parts = np.arange(-1, store.tasks), []
        rows, columns = torch.tril_indices(size, size)
        for start in range(0, len(numbers), step):
            heads, noise = network.inference.apart(store.select(numbers[start : start + step]))
            identity = torch.eye(size, dtype=torch.float64)
            root = torch.linalg.solve_triangular(heads.factor, identity, upper=False)
            moments = torch.cat([heads.mean[..., :0], *noise.values()], -1)
            own = heads.mean, pad(root[..., rows, columns], (1, 0)), heads.linearisation, moments
            parts.append([x.unflatten(1, (-1, outputs)).permute(1, 3, 0, 2) for x in own])
        return cls(*(torch.cat(each).contiguous() for each in zip(*parts, strict=True)))


class TraceablePredictor:
    """The answers of a `Predictor`, from the same parts."""

    def __init__(self, network: Network, weights: Weights, heads: HeadStore) -> None:
        self.network, self.weights = _traceable(network), weights
        self.table = HeadTable.of(network, heads)
        size = network.latent_size
        lower = torch.ones(size, size, dtype=torch.long).tril().flatten()
        self._places = lower.cumsum(0) * lower

    def __call__(
        self,
        inputs: Float[Tensor, "rows d"],
        index: Int[Tensor, "tasks m"],
        task: Int[Tensor, " tasks"],
        extras: Extras,
    ) -> Predictive:
        """Of the rows of `inputs` that `index` gives each task, task after task.

        The extras are [tasks, m].
        """
        network, weights, outputs = self.network, self.weights, self.network.likelihood.outputs
        batch = Batch.unlabelled(inputs.double(), index, task)._replace(extras=extras)
        own = HeadTable(*(x.index_select(0, task + 1) for x in self.table))
        own = own._replace(root=own.root.index_select(1, self._places))
        # Swapping two neighbouring axes at a time is several times faster in onnxruntime.
        by_task = (x.flatten(2).mT.unflatten(1, x.shape[2:]) for x in own)
        head, root, linearisation, noise = (x.transpose(0, 1).flatten(1, 2) for x in by_task)
        root = root.unflatten(2, (network.latent_size, -1))
        offset, matrix, _ = network.design(weights, batch, Heads(head, linearisation))
        mean = offset + (matrix * head.unsqueeze(2)).sum(-1)
        variance = (root @ matrix.mT).square().sum(-2)
        if network.effects.levels:
            variance = variance + network.effects.variance(weights, batch)

        def by_row(x: Tensor) -> Tensor:
            rows = x.unflatten(1, (-1, outputs)).mT.flatten(1, 2)
            return rows if outputs > 1 else rows.squeeze(-1)

        given = {name: x.flatten() for name, x in extras.items()}
        if network.likelihood.task_noise:
            moments = (by_row(x.expand_as(mean)) for x in noise.split(1, -1))
            given |= dict(zip(("noise_mean", "noise_variance"), moments, strict=True))
        return network.inference.predictive(weights, by_row(mean), by_row(variance), given)

    def each_row(self, inputs: Tensor, task: Tensor, extras: Extras) -> Predictive:
        """Of each row under its own task's head."""
        index = torch.arange(inputs.shape[0]).unsqueeze(1)
        return self(inputs, index, task, {name: x.unsqueeze(1) for name, x in extras.items()})


def exported(
    network: Network,
    weights: Weights,
    heads: HeadStore,
    inputs: Tensor,
    task: Tensor,
    extras: Extras,
) -> Predictive:
    """`Predictor.forward` while `torch.export` records it."""
    if not weights["head.mean"].is_cpu:
        raise LDRError('torch.export needs the model on the CPU: use model.to("cpu").predictor.')

    @torch.no_grad()
    def prepare() -> TraceablePredictor:
        predictor = TraceablePredictor(network, weights, heads)
        # One real call fills the caches that would otherwise keep the recorder's fake tensors.
        predictor.each_row(torch.zeros(1, network.inputs), torch.tensor([-1]), {})
        return predictor

    # The recorder sees only its own thread, so what another computes is a constant of the program.
    with ThreadPoolExecutor(1) as thread:
        predictor = thread.submit(prepare).result()
    return predictor.each_row(inputs, task.long(), extras)


def _traceable(network: Network) -> Network:
    """With parts that take all rows at once, and with no compiled kernel."""
    encoder, effects = network.encoder, network.effects
    if isinstance(encoder, ModuleEncoder):
        encoder = _Module(encoder)
    else:
        encoder = _Tanh(encoder.inputs, encoder.hidden, encoder.features)
    effects = replace(effects, grids=_Grids(effects.grids.grids), inner=_Grids(effects.inner.grids))
    return replace(network, encoder=encoder, effects=effects).inferring(solver="torch")


class _Tanh(TanhEncoder):
    def forward(self, weights: Weights, inputs: Tensor, training: bool = False) -> Tensor:
        if not self.features:
            return inputs.new_zeros(len(weights["head.mean"]), inputs.shape[0], 0)
        return activations(weights, inputs).features


class _Module(_Tanh):
    def __init__(self, encoder: ModuleEncoder) -> None:
        if encoder.packing:
            raise LDRError(
                f"The backbone {encoder.name} takes {encoder.packing.describe()}, and only one "
                "that takes a single tensor of a fixed shape can be exported."
            )
        Encoder.__init__(self, encoder.inputs, encoder.hidden, encoder.features)
        self.original = encoder

    def forward(self, weights: Weights, inputs: Tensor, training: bool = False) -> Tensor:
        return self.original.all_at_once(weights, inputs)


class _Grids(Grids):
    def cells(self, inputs: Tensor) -> Tensor:
        grid, places, thresholds, strides = self.splits
        steps = np.eye(len(self))[grid] * strides[:, None]
        exceeded = inputs.index_select(1, torch.tensor(places)) > torch.tensor(thresholds)
        return (exceeded.double() @ torch.tensor(steps)).long()


def _flatten(predictive: Predictive) -> tuple[list[object], str]:
    likelihood, logits = predictive.likelihood, predictive.logits
    parameters = {name: predictive.weights[name] for name in likelihood.parameters}
    parts = [logits.mean, logits.variance, parameters, dict(predictive.extras)]
    return parts, json.dumps(likelihood.to_json())


def _unflatten(parts: list, likelihood: str) -> Predictive:
    mean, variance, parameters, extras = parts
    logits = NormalMixture(mean, variance)
    return Predictive(
        likelihood_from_json(**json.loads(likelihood)), logits, parameters, extras=extras
    )


def _flatten_with_keys(predictive: Predictive) -> tuple[list, str]:
    parts, likelihood = _flatten(predictive)
    return [(pytree.SequenceKey(i), part) for i, part in enumerate(parts)], likelihood


# So that an exported program returns what the module does, even after it is saved and loaded.
pytree.register_pytree_node(
    Predictive,
    _flatten,
    _unflatten,  # type: ignore[arg-type]
    serialized_type_name="ldr.Predictive",
    flatten_with_keys_fn=_flatten_with_keys,
)
