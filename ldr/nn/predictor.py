"""A trained model on tensors. It works in float64, so no answer depends on the rows beside it."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ldr.inference.gaussians import Heads
from ldr.inference.kernels import cpu, few_rows
from ldr.likelihoods.base import Weights
from ldr.likelihoods.extras import NO_EXTRAS, Extras, group_keys
from ldr.likelihoods.predictive import Predictive
from ldr.nn.network import Network
from ldr.nn.store import HeadStore
from ldr.nn.traceable import exported
from ldr.progress import Progress
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import sweep
from ldr.ragged.tasks import Indices, Tasks

Statistic = Callable[[Predictive, Tensor], list[Tensor]]
"""Some numbers for each of a batch's rows, from their predictive and their places in the whole."""

_BATCH_CELLS, _FUSED_CELLS = 1 << 15, 1 << 17  # a cell is a row under one draw
_LONGEST_RUN = 512
_HEAD_NUMBERS = 1 << 24
_FEWEST_COMPILED_CELLS = 1 << 14
_FEW_ROWS, _GPU_FACTOR = 16, 16


class Predictor(nn.Module):
    """Draws of the shared weights, made ready once, and every task's head under each.

    A task is its number in the store of heads. The number -1 is answered by the prior. The work
    is done on the weights' device, to which each batch of rows is sent with its heads.
    """

    def __init__(self, network: Network, weights: Weights, heads: HeadStore) -> None:
        super().__init__()
        self.network, self.heads = network, heads
        self.weights = network.encoder.in_double(weights)
        self.device = weights["head.mean"].device

    def forward(
        self,
        inputs: Float[Tensor, "rows d"],
        task: Int[Tensor, " rows"],
        extras: Extras = NO_EXTRAS,
    ) -> Predictive:
        """The predictive distribution of each row of encoded inputs, under its task's head."""
        if torch.compiler.is_exporting():
            return exported(self.network, self.weights, self.heads, inputs, task, extras)
        network, draws = self.network_for(len(inputs)), self.heads.draws
        noise = ["noise_mean", "noise_variance"] * network.likelihood.task_noise

        def parts(predictive: Predictive, _: Tensor) -> list[Tensor]:
            found = [predictive.logits.mean, predictive.logits.variance]
            found += [predictive.extras[name] for name in noise]
            return [row for x in found for row in x.movedim(1, -1).flatten(0, -2)]

        on_host = {name: x.cpu() for name, x in extras.items()}
        rows = self.each_row(inputs.detach().cpu(), task.cpu().numpy(), parts, None, on_host)
        found = torch.from_numpy(rows).to(self.device)
        shape = -1, draws, *network.likelihood.base_logits.shape
        mean, variance, *others = found.unflatten(0, shape).movedim(-1, 2)
        extras = {name: x.to(self.device) for name, x in extras.items()}
        extras |= dict(zip(noise, others, strict=True))
        return network.inference.predictive(self.weights, mean, variance, extras)

    def with_heads(self, heads: HeadStore) -> "Predictor":
        """One for other heads, which shares the weights that this one has made ready."""
        other = copy.copy(self)
        other.heads = heads
        return other

    def network_for(self, answers: int) -> Network:
        """torch gives a few answers sooner than the compiled kernels can be loaded."""
        few = answers * self.heads.draws < _FEWEST_COMPILED_CELLS
        in_torch = few or self.device.type != "cpu"
        return self.network.inferring(solver="torch") if in_torch else self.network

    def each_row(
        self,
        inputs: Tensor,
        task: Indices,
        statistic: Statistic,
        progress: Progress | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> np.ndarray:
        """[statistics, rows], a batch at a time."""
        if 0 < len(task) <= _FEW_ROWS and self.device.type == "cpu" and self.network.fusible:
            return self._few_rows(inputs, task, statistic, extras)
        count = int(task.max(initial=-1)) + 2
        tasks = Tasks.unlabelled(inputs, task + 1, count, extras=extras)
        return self.each_example(tasks, np.arange(count) - 1, statistic, progress)

    def each_example(
        self, tasks: Tasks, owners: Indices, statistic: Statistic, progress: Progress | None = None
    ) -> np.ndarray:
        """[statistics, examples], where task i is answered by the head `owners[i]`."""
        results, network = (
            self._blank(statistic, len(tasks.labels)),
            self.network_for(len(tasks.order)),
        )
        # Rows are independent given their head, so a long task can be cut anywhere.
        cuts = np.union1d(tasks.offsets, np.arange(0, len(tasks.order), _LONGEST_RUN))
        runs, owners = replace(tasks, offsets=cuts), owners[tasks.owners[cuts[:-1]]]
        slots, done = (_FUSED_CELLS if network.fusible else self._cells) // self._copies, 0
        for group in sweep(runs.lengths, slots, network.latent_size // 4):
            batch, examples = runs.batch(group)
            batch = batch._replace(tasks=torch.from_numpy(owners[group]))
            predictive = self._predict(network, batch, self._heads(owners[group]))
            results[:, examples] = torch.stack(statistic(predictive, examples)).cpu()
            done += len(examples)
            if progress:
                progress(done, len(tasks.order))
        return results.numpy()

    def each_pair(
        self,
        inputs: Tensor,
        owners: Indices,
        statistic: Statistic,
        progress: Progress | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> np.ndarray:
        """[statistics, tasks, rows]: these tasks on every row, to which the extras broadcast."""
        results, draws = self._blank(statistic, len(owners), len(inputs)), self._copies
        extras = {name: x.expand(len(owners), len(inputs)) for name, x in extras.items()}
        network = self.network_for(len(owners) * len(inputs))
        for some in slices(len(owners), _HEAD_NUMBERS // (draws * network.latent_size**2)):
            heads, tasks = self._heads(owners[some]), torch.from_numpy(owners[some])
            for rows in slices(len(inputs), max(self._cells // (draws * len(tasks)), 8)):
                index = torch.arange(rows.stop - rows.start).expand(len(tasks), -1)
                batch = Batch.unlabelled(inputs[rows], index, tasks)
                batch = batch._replace(extras={name: x[some, rows] for name, x in extras.items()})
                values = statistic(self._predict(network, batch, heads), rows.start + index.ravel())
                results[:, some, rows] = torch.stack(values).view(-1, *index.shape).cpu()
                if progress:
                    progress(some.start * len(inputs) + len(tasks) * rows.stop, results[0].numel())
        return results.numpy()

    @property
    def _copies(self) -> int:
        """The logits of one row."""
        return self.heads.draws * self.network.likelihood.outputs

    @property
    def _cells(self) -> int:
        """In a batch that torch works on."""
        return _BATCH_CELLS * (1 if self.device.type == "cpu" else _GPU_FACTOR)

    def _few_rows(
        self, inputs: Tensor, task: Indices, statistic: Statistic, extras: Extras
    ) -> np.ndarray:
        """In NumPy, where each row has its own copy of its head."""
        network, packed = self.network, self.heads.packed(task)
        rows = torch.from_numpy(np.arange(len(task)))
        if network.likelihood.task_noise:
            given = torch.from_numpy(packed)
            heads, noise = Heads(given, given[..., :0]).without_noise()
            packed = heads.packed.numpy()
            extras = {**extras, **{name: x.squeeze(-1).T for name, x in noise.items()}}
        moments = self._few_logits(inputs.numpy().astype(np.float64), packed)
        mean, variance = map(torch.from_numpy, moments)
        if effects := network.effects:
            batch = Batch.unlabelled(inputs.double(), rows.unsqueeze(1), torch.from_numpy(task))
            batch = batch._replace(extras={k: extras[k].unsqueeze(1) for k in group_keys(extras)})
            mean += effects.shift(self.weights, batch).squeeze(-1)
            variance += effects.variance(self.weights, batch).squeeze(-1) if effects.levels else 0
        predictive = network.inference.predictive(
            self.weights, mean, variance, extras, few_rows.SmallMixture
        )
        return np.array([x.numpy() for x in statistic(predictive, rows)], np.float64)

    def _heads(self, tasks: Indices) -> Heads:
        return self.heads.select(tasks, self.device)

    def _predict(self, network: Network, batch: Batch, heads: Heads) -> Predictive:
        batch = batch.to(self.device, torch.float64)
        return network.predict(self.weights, batch, heads, network.fusible and self._arranged)

    @cached_property
    def _few_logits(self) -> few_rows.Logits:
        return few_rows.Logits(self.weights, self.network.direct_places)

    @cached_property
    def _arranged(self) -> Any:
        return cpu.fused.arrange(self.weights, self.network.inputs, self.network.direct_places)

    def _blank(self, statistic: Statistic, *shape: int) -> Tensor:
        """Room for the results. Trying the statistic on no rows shows how many it has."""
        likelihood = self.network.likelihood
        none = torch.zeros(self.heads.draws, 0, dtype=torch.float64, device=self.device)
        logits = none.new_zeros(*none.shape, *likelihood.base_logits.shape)
        noise = {"noise_mean": none, "noise_variance": none}
        predictive = self.network_for(0).inference.predictive(self.weights, logits, logits, noise)
        count = len(statistic(predictive, torch.arange(0)))
        return torch.zeros(count, *shape, dtype=torch.float64)


def slices(length: int, step: int) -> Iterator[slice]:
    """Consecutive ones of at most `step`, or of one if that is less."""
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
