"""What halving the tasks, or the rows of each, really costs: measured by training again."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from ldr.errors import LDRError
from ldr.fitted.state import ModelState
from ldr.likelihoods.predictive import Predictive
from ldr.planning import rows
from ldr.planning.forecast import Forecast
from ldr.progress import Progress
from ldr.ragged.tasks import Tasks

Mask = NDArray[np.bool_]
Refit = Callable[[Tasks, Progress | None], ModelState]
"""Trains a model like the run's on these tasks, which keep their numbers."""

FITS = 4

_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 300, 1_000_000, 1 << 28
# In each task the rows take these parts in turn, so that every subsample has its share of each.
_TURNS, _ASIDE, _HALF = 8, (0, 4), (1, 3, 6)

KEPT = 1 - len(_ASIDE) / _TURNS
"""The share of the rows that is not set aside."""


class Step(NamedTuple):
    """The change in log loss from a smaller sample to one of twice the size."""

    own: float
    shared: float
    """The two parts of what the Fisher information predicts."""
    measured: float
    """On the rows that were set aside."""
    error: float
    """Its standard error."""

    @property
    def predicted(self) -> float:
        """With no correction."""
        return self.own + self.shared


class Check(NamedTuple):
    """A doubling of the tasks and one of the rows, which both end a little short of today."""

    tasks: Step
    rows: Step
    rows_aside: int


class Subsamples(NamedTuple):
    """Masks over the `order` of some tasks."""

    aside: Mask
    """A quarter of each task's rows, which no fit sees."""
    half_rows: Mask
    """Half of the others."""
    half_tasks: Mask
    """All the rows of half the tasks."""


def obstacle(model: ModelState, real: Tasks) -> str | None:
    """Why refits on these rows could not check the model's forecast."""
    count, encoder = int(model.tasks["rows"].sum()), model.network.encoder
    saved = model.laplace_prior()
    if count < _FEWEST_ROWS:
        return f"refits need {_FEWEST_ROWS} training rows, and the run has {count}"
    if count > _MOST_ROWS or real.inputs.numel() > _MOST_NUMBERS:
        return f"the run's {count:,} rows are too much data to train on {FITS} more times"
    if (share := rows.share(model, real)) < rows.NEARLY_ALL:
        return f"only {share:.0%} of the run's training rows could be found"
    if saved["task_rows"].sum() < rows.NEARLY_ALL * saved["rows"]:
        return "the run began from another with init, and refits would lack that one's rows"
    if encoder.custom and encoder.trained() and model.settings["hyperposterior"] == "point":
        return "the run keeps its backbone only as it was tuned, which has seen every row"
    return None


def subsamples(tasks: Tasks, rng: np.random.Generator) -> Subsamples:
    """A row's chance of being in each is the same whatever the size of its task."""
    owners = tasks.owners
    shuffled = np.lexsort((rng.random(len(owners)), owners)).argsort() - tasks.offsets[owners]
    turns = (shuffled + rng.integers(_TURNS, size=len(tasks))[owners]) % _TURNS
    # Tasks are paired by size, so that the halves have about as many rows.
    places = np.lexsort((rng.random(len(tasks)), tasks.lengths)).argsort()
    return Subsamples(np.isin(turns, _ASIDE), np.isin(turns, _HALF), places[owners] % 2 == 0)


def measure(
    model: ModelState,
    real: Tasks,
    forecast: Forecast,
    refit: Refit,
    seed: int = 0,
    progress: Progress | None = None,
) -> Check:
    """Train on all but the rows set aside, on half of those rows, and on each half of the tasks.

    The forecast must reach `backwards`.
    """
    rng = np.random.default_rng(seed)
    real = real.first(model.tasks["rows"].to_numpy())  # the table may have grown since
    aside, half_rows, half_tasks = subsamples(real, rng)
    scored, numbers = rows.part(real, aside)
    labels = scored.labels.double()

    def loss(predictive: Predictive, places: Tensor) -> list[Tensor]:
        return [-predictive.log_density(labels[places])]

    def losses(done: int, chosen: Mask) -> NDArray[np.float64]:
        def told(step: int, steps: int) -> None:
            if progress:
                progress(done * steps + step, FITS * steps)

        tasks, known = rows.part(real, chosen)
        owners = np.where(np.isin(numbers, known), known.searchsorted(numbers), -1)
        found = refit(tasks, told).predictor.each_example(scored, owners, loss)[0]
        if not np.isfinite(found).all():
            raise LDRError("its loss is not finite")
        return np.asarray(found)

    samples = ~aside, half_rows, ~aside & half_tasks, ~aside & ~half_tasks
    rest, fewer_rows, first, second = (losses(*each) for each in enumerate(samples))
    fewer_tasks = np.where(half_tasks[aside], first, second)

    def head_risk(chosen: Mask) -> float:
        """By each task's real count, since one row or none is far from half a row."""
        counts = np.bincount(real.owners[chosen], minlength=len(real))
        return float(forecast.with_labels(counts[real.owners[aside]]).mean())

    def shared_change(*start: float) -> float:
        return float((forecast.risks(1, KEPT) - forecast.risks(*start))[1].mean())

    heads = head_risk(~aside) - head_risk(half_rows)
    return Check(
        Step(0.0, shared_change(0.5, KEPT), *_mean(rest - fewer_tasks, scored)),
        Step(heads, shared_change(1, KEPT / 2), *_mean(rest - fewer_rows, scored)),
        len(labels),
    )


def _mean(changes: NDArray[np.float64], scored: Tasks) -> tuple[float, float]:
    """And its standard error. A task's rows share its luck, as do the cells of a wide row."""
    centred = pd.Series(changes - changes.mean())
    groupings = scored.owners, scored.rows_of(scored.order)
    squares = max(float(centred.groupby(each).sum().pow(2).sum()) for each in groupings)
    return float(changes.mean()), squares**0.5 / len(changes)
