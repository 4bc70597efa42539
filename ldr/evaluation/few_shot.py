"""How quickly tasks that were kept out of training are learned, from 0, 1, 2, 4, ... examples."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ldr.data.examples import Examples
from ldr.data.layouts.classes import exactly_one
from ldr.fitted.final_pass import solve
from ldr.fitted.state import ModelState
from ldr.likelihoods.predictive import Predictive
from ldr.nn.predictor import Predictor
from ldr.nn.store import HeadStore
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks

_TRIALS, _MOST_REPEATS = 100, 10
_MOST_EXAMPLES = _MOST_QUERIES = 256
_WAYS = 5


class _Split(NamedTuple):
    """One task's examples in a random order: those to learn from, and those to be scored on."""

    task: int
    support: Indices
    query: Indices


def curve(
    model: ModelState, examples: Examples, seed: int = 0, progress: Progress | None = None
) -> pd.DataFrame:
    """A row for each number of `examples`: the mean over tasks of `log_loss`, and its `stderr`.

    Every point scores the same rows of the same tasks. A task with too few examples gives all
    that it has, which `mean_examples` shows. Classes are told apart five at a time, with so many
    examples of each, and also get an `accuracy`.
    """
    local, ids = pd.factorize(examples.tasks)
    # A task with units of its own takes them from all the rows that it may learn from.
    learnable = examples.for_training | ~examples.tasks.isin(examples.tasks[examples.for_training])
    schema = model.schema.including(examples.where(learnable), ids)
    tasks = schema.tasks(examples, local.astype(np.int64), len(ids), warn=False)
    rng, classes = np.random.default_rng(seed), model.schema.layout.exclusive
    ways = min(_WAYS, len(ids)) if classes else 1
    repeats = min(math.ceil(_TRIALS * ways / len(ids)), _MOST_REPEATS)
    trials = [
        trial for _ in range(repeats) for trial in _trials(tasks, examples.for_training, ways, rng)
    ]
    most = min(
        np.median([len(split.support) for trial in trials for split in trial]), _MOST_EXAMPLES
    )
    counts, points = [0, *(2**k for k in range(int(most).bit_length()))], []
    for done, count in enumerate(counts, 1):
        scores = _scores(model, tasks, trials, count, classes).groupby("task").mean()
        point = {
            "examples": count,
            "mean_examples": scores["examples"].mean(),
            "tasks": len(scores),
        }
        point |= {"log_loss": scores["log_loss"].mean(), "stderr": scores["log_loss"].sem()}
        if classes:
            point |= {"ways": ways, "accuracy": scores["accuracy"].mean()}
        points.append(point)
        if progress:
            progress(done, len(counts))
    return pd.DataFrame(points)


def _trials(
    tasks: Tasks, for_training: np.ndarray, ways: int, rng: np.random.Generator
) -> Iterator[list[_Split]]:
    """A task's own split is kept if it has one. Otherwise its rows are halved."""

    def split(task: int) -> _Split:
        own = rng.permutation(tasks.order[tasks.offsets[task] : tasks.offsets[task + 1]])
        support = for_training[own]
        if support.all() or not support.any():
            support = np.arange(len(own)) < len(own) // 2
        return _Split(task, own[support], own[~support][: _MOST_QUERIES // ways])

    order = np.resize(rng.permutation(len(tasks)), (math.ceil(len(tasks) / ways), ways))
    return ([split(task) for task in group] for group in order)


def _scores(
    model: ModelState, tasks: Tasks, trials: list[list[_Split]], count: int, classes: bool
) -> pd.DataFrame:
    """Each task's scores in each trial."""
    support = _posed(tasks, [[s.support[:count] for s in trial] for trial in trials], classes)
    query = _posed(tasks, [[s.query for s in trial] for trial in trials], classes)
    packed, _ = solve(model.network, model.weights, support)
    predictor = Predictor(model.network, model.weights, HeadStore.holding(model.network, packed))
    labels = query.labels.double()

    def statistic(predictive: Predictive, places: torch.Tensor) -> list[torch.Tensor]:
        return [predictive.mean if classes else -predictive.log_density(labels[places])]

    owners = np.where(support.lengths > 0, np.arange(len(support)), -1)
    values = predictor.each_example(query, owners, statistic)[0]
    rows, ways = [], len(trials[0])
    for trial, part in zip(trials, np.split(values, query.offsets[ways:-1:ways]), strict=True):
        truth = np.repeat(np.arange(ways), [len(split.query) for split in trial])
        if classes:
            chances = exactly_one(part.reshape(ways, -1))
            best = np.isclose(chances, chances.max(0))  # a tie is a guess
            picked = truth, np.arange(len(truth))
            scores = {"log_loss": -np.log(chances[picked]), "accuracy": best[picked] / best.sum(0)}
        else:
            scores = {"log_loss": part}
        rows += [
            {"task": split.task, "examples": min(count, len(split.support))}
            | {name: value[truth == way].mean() for name, value in scores.items()}
            for way, split in enumerate(trial)
        ]
    return pd.DataFrame(rows)


def _posed(tasks: Tasks, trials: list[list[Indices]], classes: bool) -> Tasks:
    """A task for each member of each trial, on all the examples of its trial."""
    examples, labels = [], []
    for trial in trials:
        pooled = np.concatenate(trial)
        for own in trial:
            examples.append(pooled)
            labels.append(np.isin(pooled, own) if classes else tasks.labels.numpy()[pooled])
    owners = np.repeat(np.arange(len(examples)), list(map(len, examples)))
    encoded, rows = torch.tensor(np.concatenate(labels)).float(), np.concatenate(examples)
    extras = {name: extra[rows] for name, extra in tasks.extras.items()}
    return Tasks.group(tasks.inputs, encoded, owners, len(examples), tasks.rows_of(rows), extras)
