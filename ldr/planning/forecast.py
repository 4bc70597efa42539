"""The change in held-out loss that more data would bring. docs/planning.md has the method."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.evaluation.intervals import Interval
from ldr.fitted.state import ModelState
from ldr.likelihoods.predictive import Predictive
from ldr.planning import fisher, simulation
from ldr.planning.rows import ENOUGH, known_tasks, share
from ldr.planning.simulation import Linearised
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks

log = logging.getLogger(__name__)

Array = NDArray[np.float64]

MULTIPLES = (1, 2, 4, 8, 16)
_FRACTIONS = (0.5, 0.25)

_TRUTHS, _TASKS, _SAMPLE_ROWS, _QUERY_ROWS = 6, 96, 192, 16
_FEWEST_SIMULATED, _GRADIENT_NUMBERS, _INPUT_NUMBERS = 16, 10**9, 1 << 24
_FEWEST_TASKS, _FEWEST_ROWS, _FEWEST_DRAWS = 4, 100, 4
_NEAR, _Z = 0.9, 1.645
# Chosen on environments and tables that the back-test does not use.
_OWN_ERROR, _SHARED_ERROR, _RETRAINING, _UNMEASURED = 0.35, 0.8, 0.003, 0.6


@dataclass(frozen=True)
class Forecast:
    """Each array has a leading axis over the draws that were taken as the truth."""

    tasks: int
    rows: float
    """The mean over tasks."""
    labels: list[int]
    own: Array
    shared: Array
    new_task: Array
    a: Array
    b: Array
    multiples: tuple[float, ...] = MULTIPLES
    """Along the other axes of `own` and `shared`. They lead away from the first, which is one."""

    @property
    def today(self) -> Array:
        """The risk at today's sizes."""
        return self.own[:, 0] + self.shared[:, 0, 0]

    def risks(self, tasks: float, rows: float) -> Array:
        """[2, draws]: the heads' part and the shared part, at these multiples of today's sizes."""
        shared = self._between(self._between(self.shared, rows), tasks)
        return np.stack([self._between(self.own, rows), shared])

    def change(self, tasks: float, rows: float) -> Interval:
        """In log loss, with so many times the tasks and so many times the rows of each."""
        own, shared = self.risks(1, 1) - self.risks(tasks, rows)
        # The errors are factors, and may well have one cause, so their ends are added.
        ends = sum(
            max(gain.mean(), 0) * np.exp(np.array([0, _Z, -_Z]) * _spread(gain, error))
            for gain, error in ((own, _OWN_ERROR), (shared, _SHARED_ERROR))
        )
        value, most, least = np.asarray(ends).tolist()
        luck = _Z * _RETRAINING * (tasks * rows > 1)
        best, worst = (
            value + math.hypot(most - value, luck),
            value - math.hypot(value - least, luck),
        )
        return Interval(0 - value, 0 - best, 0 - worst)

    @property
    def new_task_gap(self) -> float:
        """How much more a task with no labels loses than a trained one."""
        return float((self.new_task[:, 0] - self.today).mean())

    def with_labels(self, counts: Indices) -> Array:
        """The risk of a task that has each of these numbers of rows, among today's tasks."""
        logs = np.log(self.new_task.mean(0).clip(1e-12))
        return np.asarray(np.exp(np.interp(np.log1p(counts), np.log1p(self.labels), logs)))

    def labels_needed(self) -> Interval:
        """For a new task to close nine tenths of the gap between the prior and a trained task."""
        targets = self.today + (1 - _NEAR) * (self.new_task[:, 0] - self.today)
        needed = [
            np.interp(-target, -risks, np.log1p(self.labels))
            for target, risks in zip(targets, self.new_task, strict=True)
        ]
        return _spanned(np.expm1(needed), _OWN_ERROR)

    def dimensions(self) -> tuple[Interval, Interval]:
        """Baxter's a and b, counting only the directions that today's rows resolve."""
        return _spanned(self.a), _spanned(self.b)

    def _between(self, risks: Array, multiple: float) -> Array:
        """Along the last axis. Risks fall nearly as powers."""
        places, logs = np.log(self.multiples), np.log(risks.clip(1e-12))
        side = places >= 0 if multiple >= 1 else places <= 0
        curve = PchipInterpolator(np.abs(places[side]), logs[..., side], axis=-1)
        return np.asarray(np.exp(curve(abs(math.log(multiple)))))


def _spread(values: Array, error: float) -> float:
    return math.hypot(error, min(values.std() / max(values.mean(), 1e-12), 1))


def _spanned(values: Array, error: float = 0.0) -> Interval:
    mean, factor = float(values.mean()), math.exp(_Z * _spread(values, error))
    return Interval(mean, mean / factor, mean * factor)


def too_thin(model: ModelState) -> str | None:
    """Why no forecast from this model should be trusted. Raises if its kind has none."""
    model.network.sharing.require_shared("A forecast")
    if model.schema.layout.exclusive:
        raise LDRError(
            "More classes would change the question, so there is no forecast for them. "
            "Training with data.holdout_tasks measures the examples that a new class needs."
        )
    if (likelihood := model.schema.likelihood).outputs > 1:
        raise LDRError(
            f"The forecast follows one head a task, and likelihood={likelihood.name} has one for "
            "each class. Training with data.holdout_tasks measures the rows that a new task needs."
        )
    tasks, rows = len(model.tasks), int(model.tasks["rows"].sum())
    if tasks < _FEWEST_TASKS:
        return f"it takes {_FEWEST_TASKS} tasks to see what tasks share, and the run has {tasks}"
    if rows < _FEWEST_ROWS:
        return f"it takes {_FEWEST_ROWS} training rows, and the run has {rows}"
    if rows < 1.5 * tasks:
        return "most tasks have one row, so their differences cannot be told from noise"
    saved = model.laplace_prior()
    return likelihood.shortage(float(saved["rows"]), float(saved["intercept"]))


def forecast(
    model: ModelState,
    table: Table | Tasks,
    seed: int = 0,
    progress: Progress | None = None,
    backwards: bool = False,
) -> Forecast:
    """The table shows what the tasks' inputs look like. All else comes from the model.

    Args:
        backwards: Whether it also reaches down to a quarter of today's sizes, for a check.
    """
    network, lengths = model.network, model.tasks["rows"].to_numpy()
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    real = known_tasks(model, table) if isinstance(table, Table) else table
    if (seen := share(model, real)) < ENOUGH:
        log.warning(
            f"The forecast has the inputs of only {seen:.0%} of the run's {lengths.sum():,} rows. "
            "Unless they are a large and fair sample, set data.path to a table of them all."
        )
    source = simulation.Inputs(real, network.encoder.pure, rng)
    spreads = simulation.prior_spreads(model)
    sampled = min(MULTIPLES[-1] * lengths.max(), max(_SAMPLE_ROWS, 3 * network.latent_size))
    cost = (sampled + _QUERY_ROWS) * sum(spread.numel() for spread in spreads.values())
    room = _INPUT_NUMBERS // max(network.inputs, 1)
    count = min(max(_GRADIENT_NUMBERS // cost, _FEWEST_SIMULATED), _TASKS, room // sampled + 2)
    rows, copies = simulation.sizes(lengths, count)
    labels = [0, *(2**k for k in range(int(lengths.max()).bit_length() + 1))]
    found, multiples = [], MULTIPLES + _FRACTIONS * backwards
    for done, draw in enumerate(np.linspace(0, model.heads.draws - 1, _TRUTHS).astype(int), 1):
        weights = {name: weight[draw : draw + 1].double() for name, weight in model.weights.items()}
        inputs, _ = source.sample(count, sampled + _QUERY_ROWS, rng)
        both = simulation.linearise(network, weights, spreads, inputs, generator)
        sample = Linearised(*(part[:, :sampled] for part in both))
        query = Linearised(*(part[:, sampled:] for part in both))
        found.append(fisher.risks(sample, query, rows, copies, multiples, labels))
        if progress:
            progress(done, _TRUTHS)
    own, shared, new_own, new_shared, a, b = (
        torch.stack(part).double().numpy() for part in zip(*found, strict=True)
    )
    # A straight line overstates how far a saturating network can move, and gives only the shape.
    scale = np.full(_TRUTHS, _UNMEASURED)
    if model.heads.draws >= _FEWEST_DRAWS:
        measured = _disagreement(
            model, *source.sample(min(2 * _TASKS, 12 * count), _QUERY_ROWS, rng)
        )
        scale = measured / shared[:, 0, 0].clip(1e-12)
    scale = scale[:, None]
    new_task, shared = new_own + scale * new_shared, scale[:, None] * shared
    today = len(lengths), float(lengths.mean())
    return Forecast(*today, labels, own, shared, new_task, a, b, multiples)


def _disagreement(model: ModelState, inputs: Tensor, owners: Indices) -> float:
    """The risk that the shared weights add today, from how far the draws differ on new rows."""

    def added(predictive: Predictive, _: Tensor) -> list[Tensor]:
        mean, variance = predictive.logits.mean, predictive.logits.variance
        information = predictive.likelihood.information(mean, predictive.weights)
        squares = (mean - mean.mean(0)).square().sum(0) / (model.heads.draws - 1)
        variance = variance.mean(0) + 1 / information.clamp(min=1e-12)
        return [0.5 * torch.log1p(squares / variance).mean(0)]

    rows = inputs.flatten(0, 1), owners.repeat(inputs.shape[1])
    return float(model.predictor.each_row(*rows, added).mean())
