"""The tanh network and its heads in one pass over a chunk, whose rows then stay in the cache.

This serves the usual model, with `sharing=hard`. Any other runs its LDR in torch, and gives its
regression to `solver.solve`.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference.kernels.cpu import network, posteriors, surrogate, threads
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.effects import EffectsMap
from ldr.inference.kernels.cpu.lanes import empty
from ldr.inference.kernels.cpu.layout import Chunk, chunks, gather, scatter
from ldr.inference.kernels.cpu.network import Activations, Parameters
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.kernels.cpu.prior import PriorMap
from ldr.inference.kernels.cpu.solver import solve_blocks
from ldr.inference.kernels.cpu.vector import LANES
from ldr.inference.surrogate import learns_extras
from ldr.likelihoods.base import Likelihood, Weights
from ldr.ragged.batch import Batch

if TYPE_CHECKING:
    from ldr.nn.prior import ModelPrior


class Arranged(NamedTuple):
    """Shared weights as the kernels take them."""

    parameters: Parameters
    diagonal: bool
    """Whether the heads' factor is."""
    direct: np.ndarray
    """The places of the inputs that the heads see."""


def arrange(weights: Weights, inputs: int, direct: np.ndarray) -> Arranged:
    """Each layer's biases become the last row of its matrix."""
    mean, factor = (weights[name].detach().contiguous() for name in ("head.mean", "head.factor"))
    layers = [mean.new_zeros(len(mean), fan_in + 1, 0) for fan_in in (inputs, 0)]
    if "ldr.weight1" in weights:  # a linear model may have none
        pairs = ((weights[f"ldr.weight{i}"], weights[f"ldr.bias{i}"]) for i in (1, 2))
        layers = [torch.cat([weight, bias.unsqueeze(1)], 1).detach() for weight, bias in pairs]
    parameters = Parameters(*(x.numpy() for x in (*layers, mean, factor)))
    return Arranged(parameters, not factor.tril(-1).any(), direct)


class _Network:
    """Some copies of the shared weights, and the batch that they are to run on.

    Any `shift` [copies, tasks, m] is added to the logits.
    """

    def __init__(self, weights: Arranged, batch: Batch, shift: np.ndarray | None = None) -> None:
        (self.parameters, self.diagonal, self.direct), self.shift = weights, shift
        self.inputs, self.index = batch.inputs.detach().numpy(), batch.index.numpy()

    def chunks(self, copies: int) -> list[Chunk]:
        (_, inputs, hidden), mean = self.parameters.layer1.shape, self.parameters.mean
        row_bytes = (inputs + 2 * hidden + 3 * mean.shape[1]) * mean.itemsize
        return chunks(copies, *self.index.shape, mean.shape[1], row_bytes)

    def activations(self, chunk: Chunk, copies: int) -> Activations:
        """The chunk's inputs, and room for the rest."""
        mean = self.parameters.mean
        rows, size, dtype = len(chunk.slots), mean.shape[1], mean.dtype
        places = self.index[chunk.tasks].take(chunk.slots)  # idle lanes repeat the last row
        return Activations(
            inputs=gather(self.inputs[None], places, dtype, spare=1)[0],
            hidden=empty(copies, rows, self.parameters.layer2.shape[1], dtype=dtype),
            features=empty(copies, rows, size, dtype=dtype),
            offset=empty(copies, rows, dtype=dtype),
            design=empty(copies, rows, size, dtype=dtype),
            direct=self.direct,
        )

    def forward(self, chunk: Chunk) -> tuple[Parameters, Activations]:
        own = Parameters(*(part[chunk.copies] for part in self.parameters))
        activations = self.activations(chunk, len(own.mean))
        network.forward(own, self.diagonal, activations)
        if self.shift is not None:
            shift = self.shift[chunk.copies, chunk.tasks].reshape(len(own.mean), -1, 1)
            activations.offset[...] += gather(shift, chunk.slots, own.mean.dtype)[:, :, 0]
        return own, activations


class _Labels:
    """A batch's targets [copies, tasks, m, 2 + extras], and its tasks' constants."""

    def __init__(self, likelihood: Likelihood, batch: Batch, weights: Weights, copies: int) -> None:
        self.likelihood = likelihood
        given = batch.labels, batch.row_weights, weights, batch.extras
        self._tensors, self._constant = likelihood.targets(*given)
        self.constant = self._constant.detach().numpy().sum(-1)
        (value, weight, extras), shape = self._tensors, (copies, *batch.mask.shape)
        self.targets = np.empty((*shape, 2 + len(extras)), weight.numpy().dtype)
        for i, part in enumerate((value, weight, *extras)):
            self.targets[..., i] = part.detach().numpy()

    def backward(
        self, by_extra: np.ndarray, by_task: Tensor, weights: Weights
    ) -> dict[str, np.ndarray]:
        """The gradient in the `weights`, from each task's in its extras and each task's weight."""
        by_row = by_task.unsqueeze(1)
        slopes = [
            *(torch.from_numpy(by_extra).movedim(-1, 0) * by_row),
            by_row.expand_as(self._constant),
        ]
        pairs = zip((*self._tensors.extras, self._constant), slopes, strict=True)
        learned = [(x, slope.sum_to_size(x.shape).to(x)) for x, slope in pairs if x.requires_grad]
        outputs, upstream = zip(*learned, strict=True)
        found = torch.autograd.grad(outputs, list(weights.values()), upstream)
        return {name: slope.numpy() for name, slope in zip(weights, found, strict=True)}

    def solve(
        self, posterior: str, chunk: Chunk, given: Activations, steps: int | None, to_save: bool
    ) -> Blocks:
        own = self.targets[chunk.copies, chunk.tasks]
        targets = gather(own.reshape(len(own), -1, own.shape[-1]), chunk.slots)
        offset, design = (_as(x, targets.dtype) for x in (given.offset, given.design))
        coarse = steps is None or given.design.dtype == np.float32
        rows = targets, offset, design
        return solve_blocks(
            posterior, self.likelihood, chunk, *rows, steps=steps, to_save=to_save, coarse=coarse
        )


@np.errstate(all="ignore")
@torch.enable_grad()
def gradient(
    prior: "ModelPrior",
    position: Tensor,
    batch: Batch,
    posterior: str,
    likelihood: Likelihood,
    steps: int,
) -> tuple[Tensor, ...]:
    """The gradient in the position, and then the fields of `nn.gradient.Diagnostics`."""
    mapped, chains = PriorMap(prior, position.detach().numpy()), len(position)
    effects = EffectsMap(prior, position.detach().numpy(), batch) if prior.network.effects else None
    arranged = Arranged(mapped.parameters, mapped.diagonal, prior.network.direct_places)
    shared = _Network(arranged, batch, effects.shift if effects else None)
    by_autograd = learns_extras(likelihood)
    parameters = {
        name: torch.from_numpy(value).requires_grad_(by_autograd)
        for name, value in mapped.likelihood_parameters.items()
    }
    labels, weight = _Labels(likelihood, batch, parameters, chains), batch.weight.numpy()
    totals = np.empty((chains, len(weight), at.TOTALS), labels.targets.dtype)
    by_extra = np.empty_like(labels.targets[..., 2:])
    by_offset = np.empty(labels.targets.shape[:-1], mapped.parameters.mean.dtype)

    def work(chunk: Chunk) -> tuple[Parameters, np.ndarray]:
        own, activations = shared.forward(chunk)
        solved = labels.solve(posterior, chunk, activations, steps, to_save=False)
        scatter(solved.totals, chunk.owners, totals[chunk.copies, chunk.tasks])
        if by_autograd:
            found = surrogate.gradient(likelihood, posterior, solved)
            scatter(found, chunk.slots, by_extra[chunk.copies, chunk.tasks])
        (copies, rows, size, _), dtype = activations.design.shape, own.mean.dtype
        owners = chunk.owners.repeat(rows // len(chunk.owners), axis=0)
        by_task = gather(weight[None, chunk.tasks, None], owners, dtype).reshape(rows, LANES)
        upstream = (
            _as(solved.by_row[:, at.OFFSET_GRADIENT], dtype).reshape(copies, rows, LANES),
            _as(solved.gradient, dtype).reshape(copies, rows, size, LANES),
            by_task,
        )
        if effects:
            scatter(upstream[0], chunk.slots, by_offset[chunk.copies, chunk.tasks])
        part = Parameters(*(np.zeros(x.shape, dtype) for x in own))
        scratch = empty(rows, own.layer2.shape[1], dtype=dtype)
        network.backward(own, mapped.diagonal, activations, upstream, scratch, part)
        if not likelihood.quadratic:
            return part, np.zeros(copies)
        by_log_weight = solved.by_row[:, at.WEIGHT_GRADIENT] * solved.targets[:, :, at.WEIGHT]
        return part, (by_log_weight.reshape(copies, rows, LANES) * by_task).sum((1, 2))

    summed = Parameters(*(np.zeros(x.shape, x.dtype) for x in mapped.parameters))
    by_log_weight, jobs = np.zeros(chains), shared.chunks(chains)
    for chunk, (part, more) in zip(jobs, threads.each(work, jobs), strict=True):
        for whole, addition in zip(summed, part, strict=True):
            whole[chunk.copies] += addition
        by_log_weight[chunk.copies] += more

    slopes = {}
    if by_autograd:
        slopes = labels.backward(by_extra, batch.weight, parameters)
    elif parameters:  # a Gaussian row's weight is noise^-2, and its constant -log(noise)
        rows = batch.row_weights.numpy().sum(1) @ weight
        slopes = {"noise": (-2 * by_log_weight - rows) / mapped.likelihood_parameters["noise"]}
    by_position = mapped.backward(summed, slopes)
    if effects:
        effects.backward(by_offset * weight[:, None], by_position)
    results = (
        by_position,
        ((totals[..., at.EVIDENCE] + labels.constant) @ weight).astype(summed.mean.dtype),
        totals[..., at.LAST_GAIN].sum(1) / np.count_nonzero(weight),
        (~np.isfinite(totals[..., at.LOGDET])).sum(1, np.float32),
    )
    return tuple(map(torch.from_numpy, results))


def fit(
    weights: Weights,
    direct: np.ndarray,
    batch: Batch,
    shift: Tensor | None,
    start: Tensor | None,
    posterior: str,
    likelihood: Likelihood,
) -> tuple[Tensor, ...]:
    """Each head as `Heads.packed` has it; its evidence; its residual; and any noise level.

    Given heads to `start` from, the new ones are in the coordinates where those are N(0, I).
    """
    arranged = arrange(weights, batch.inputs.shape[1], direct)
    shared = _Network(arranged, batch, None if shift is None else shift.numpy())
    copies, size = weights["head.mean"].shape
    labels, tasks = _Labels(likelihood, batch, weights, copies), len(batch.mask)
    numbers = size * (size + 3) // 2
    packed, totals = np.empty((copies, tasks, numbers)), np.empty((copies, tasks, at.TOTALS))

    def work(chunk: Chunk) -> None:
        _, activations = shared.forward(chunk)
        if start is not None:
            earlier = gather(start[chunk.copies, chunk.tasks].numpy(), chunk.owners)
            scratch = empty(size, size, dtype=activations.design.dtype)
            posteriors.recentre(activations, earlier, scratch)
        solved = labels.solve(posterior, chunk, activations, None, to_save=True)
        heads = empty(len(solved.design), numbers, dtype=solved.design.dtype)
        posteriors.pack(solved, heads)
        scatter(heads, chunk.owners, packed[chunk.copies, chunk.tasks])
        scatter(solved.totals, chunk.owners, totals[chunk.copies, chunk.tasks])

    list(threads.each(work, shared.chunks(copies)))
    results = packed, totals[..., at.EVIDENCE] + labels.constant, totals[..., at.LAST_GAIN]
    return tuple(map(torch.from_numpy, (*results, totals[..., at.NOISE_MEAN :])))


def logits(weights: Arranged, batch: Batch, packed: Tensor) -> Tensor:
    """[c, tasks, m, 2]: the mean and variance of each row's logit under these heads."""
    shared, (copies, size) = _Network(weights, batch), weights.parameters.mean.shape
    by_task, dtype = packed.transpose(0, 1).flatten(1).numpy(), shared.parameters.mean.dtype
    moments = np.empty((copies, *batch.mask.shape, 2), dtype)

    def work(chunk: Chunk) -> None:
        heads = gather(by_task[None, chunk.tasks], chunk.owners)
        heads = heads.reshape(len(chunk.owners), copies, -1, LANES)
        activations, scratch = shared.activations(chunk, 1), empty(size, size, dtype=dtype)
        out = empty(copies, len(chunk.slots), 2, dtype=dtype)
        posteriors.logits(shared.parameters, shared.diagonal, activations, heads, scratch, out)
        scatter(out, chunk.slots, moments[:, chunk.tasks])

    list(threads.each(work, shared.chunks(1)))
    return torch.from_numpy(moments)


def _as(source: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Vectors of that precision, one after another."""
    if source.dtype == dtype and source.flags.c_contiguous:
        return source
    copy = empty(*source.shape[:-1], dtype=dtype)
    copy[...] = source
    return copy
