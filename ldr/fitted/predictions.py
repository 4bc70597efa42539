"""Predictions for coded rows. In float64, so that no answer depends on the rows beside it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.data.batching import sweep
from ldr.data.tasks import Indices, Tasks
from ldr.fitted.contents import Contents
from ldr.inference import predictive
from ldr.inference.heads import HeadInference
from ldr.inference.predictive import Mixture
from ldr.model.batch import Batch
from ldr.progress import Progress

COLUMNS = ("prediction", "std", "lower", "upper")

Statistic = Callable[[Mixture, Tensor], list[Tensor]]
"""Some numbers for each example, from its predictive distribution and its coded label."""

_BATCH_CELLS, _FUSED_CELLS = 1 << 15, 1 << 17
_LONGEST_PIECE = 512
_HEAD_NUMBERS = 1 << 24
_TABLE_CELLS = 1 << 22
_FEWEST_COMPILED_CELLS = 1 << 14


def mean(mixture: Mixture, labels: Tensor) -> list[Tensor]:
    return [predictive.moments(mixture)[0]]


def log_loss(mixture: Mixture, labels: Tensor) -> list[Tensor]:
    return [-predictive.log_density(mixture, labels)]


def summary(mixture: Mixture, labels: Tensor) -> list[Tensor]:
    """The `COLUMNS`."""
    return [*predictive.moments(mixture), *predictive.interval(mixture)]


def in_label_units(model: Contents, values: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """The leading `COLUMNS`, by name."""
    centre, scale = model.schema.label.centre, model.schema.label.scale
    named = zip(COLUMNS, values, strict=False)
    return {name: scale * value + (name != "std") * centre for name, value in named}


def inference_for(model: Contents, answers: int) -> HeadInference:
    """torch gives a few answers sooner than the compiled kernels can be loaded."""
    few = answers * model.heads.draws < _FEWEST_COMPILED_CELLS
    return replace(model.inference, solver="torch") if few else model.inference


def each_example(
    model: Contents,
    tasks: Tasks,
    owners: Indices,
    statistic: Statistic,
    progress: Progress | None = None,
) -> NDArray[np.float64]:
    """[statistics, examples]. Task i is answered by the head `owners[i]`, or if -1 by the prior."""
    results = _blank(statistic, len(tasks.labels))
    weights = {name: weight.double() for name, weight in model.weights.items()}
    # Rows are independent given their head, so a long task can be cut anywhere.
    cuts = np.union1d(tasks.offsets, np.arange(0, len(tasks.order), _LONGEST_PIECE))
    pieces, owners = replace(tasks, offsets=cuts), owners[tasks.owners[cuts[:-1]]]
    inference, done = inference_for(model, len(tasks.order)), 0
    cells = _FUSED_CELLS if inference.fusible else _BATCH_CELLS
    slots, size = cells // model.heads.draws, inference.architecture.latent_size
    for group in sweep(pieces.lengths, slots, size // 4):
        batch, examples = pieces.batch(group)
        batch = batch._replace(tasks=_networks(model, owners[group])).to("cpu", torch.float64)
        mixture = inference.predict(weights, batch, model.heads.select(owners[group]))
        results[:, examples] = torch.stack(statistic(mixture, tasks.labels[examples].double()))
        done += len(examples)
        if progress:
            progress(done, len(tasks.order))
    return results.numpy()


def each_row(
    model: Contents,
    inputs: Tensor,
    numbers: Indices,
    progress: Progress | None = None,
    against: NDArray[np.float64] | None = None,
) -> NDArray[np.float64]:
    """The `summary` of each row under the head with its number, less `against` in its logit."""
    # NumPy's zeros take no memory until they are written to.
    shifts = torch.from_numpy(np.zeros(len(inputs)) if against is None else against)
    tasks = Tasks.group(inputs, shifts, numbers + 1, len(model.tasks) + 1)

    def shifted(mixture: Mixture, shift: Tensor) -> list[Tensor]:
        return summary(mixture._replace(mean=mixture.mean - shift), shift)

    return each_example(model, tasks, np.arange(-1, len(model.tasks)), shifted, progress)


def each_pair(
    model: Contents,
    inputs: Tensor,
    owners: Indices,
    statistic: Statistic,
    progress: Progress | None = None,
) -> NDArray[np.float64]:
    """[statistics, heads, rows]: these heads on every row, whose features they share."""
    results = _blank(statistic, len(owners), len(inputs))
    weights = {name: weight.double() for name, weight in model.weights.items()}
    draws, size = model.heads.draws, model.inference.architecture.latent_size
    inference = inference_for(model, len(owners) * len(inputs))
    for some in _slices(len(owners), _HEAD_NUMBERS // (draws * size**2)):
        heads, networks = model.heads.select(owners[some]), _networks(model, owners[some])
        for rows in _slices(len(inputs), max(_BATCH_CELLS // (draws * len(networks)), 8)):
            chunk = inputs[rows].double()
            ones = chunk.new_ones(len(networks), len(chunk))
            index = torch.arange(len(chunk)).expand_as(ones)
            batch = Batch(chunk, index, ones, ones, ones[:, 0], networks)
            values = statistic(inference.predict(weights, batch, heads), ones.flatten())
            results[:, some, rows] = torch.stack(values).view(-1, *ones.shape)
            if progress:
                progress(some.start * len(inputs) + len(networks) * rows.stop, results[0].numel())
    return results.numpy()


def class_odds(
    model: Contents, inputs: Tensor, owners: Indices, progress: Progress | None = None
) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """[classes, rows] for one run of rows after another."""
    for rows in _slices(len(inputs), _TABLE_CELLS // len(owners)):
        yield rows, _odds(each_pair(model, inputs[rows], owners, mean)[0])
        if progress:
            progress(rows.stop, len(inputs))


def exactly_one(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """Which of the heads on the first axis says yes, given that exactly one does."""
    odds = _odds(probabilities)
    return odds / odds.sum(0)


def _odds(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    tamed = probabilities.clip(1e-100, 1 - 1e-15)
    return tamed / (1 - tamed)


def _networks(model: Contents, owners: Indices) -> Tensor:
    """Without sharing, the last network is the one for unknown tasks."""
    return torch.from_numpy(owners % (len(model.tasks) + 1))


def _blank(statistic: Statistic, *shape: int) -> Tensor:
    one = torch.ones(1, 1, dtype=torch.float64)
    return one.new_zeros(len(statistic(Mixture("gaussian", one, one), one[0])), *shape)


def _slices(length: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
