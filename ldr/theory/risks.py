"""From instantaneous risks on a grid to the tables that every experiment gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import digamma

from ldr.errors import LDRError
from ldr.progress import Progress
from ldr.theory.estimate import Estimate, grid

Array = NDArray[np.float64]

EXAMPLES = tuple(round(10 ** (power / 2)) for power in range(13))
TASKS = (1, 2, 4, 16, 64)
MOST_TASKS = 1024


@dataclass(frozen=True)
class Counts:
    """A grid of sample sizes from 0, with the parts that were asked for and that give slopes.

    It has two points a decade whatever was asked for, or the sums over it would be biased.
    """

    values: NDArray[np.int64]
    asked: NDArray[np.bool_]
    fitted: NDArray[np.bool_]

    @classmethod
    def checked(cls, name: str, given: Sequence[int], fit_from: int | None) -> "Counts":
        """From the settings `name` and `fit_from`."""
        counts = grid(name, given, fewest=2)
        start = min(counts[-1] // 100, counts[-2]) if fit_from is None else fit_from
        if start > counts[-2]:
            raise LDRError(f"A slope needs two points, so fit_from can be at most {counts[-2]:,}.")
        filling = np.round(10 ** np.arange(0, np.log10(counts[-1]), 0.5)).astype(np.int64)
        values = np.union1d([0, *filling], counts)
        return cls(values, np.isin(values, counts), values >= max(start, counts[0]))

    def cumulative(self, risks: Array) -> Array:
        """The sum of risk(k) over k < m (eq. 34 and 50), with k risk(k) linear in log k."""
        k = self.values[1:]
        scaled, middle = risks[:, 1:] * k, np.array(list(map(_centroid, k[:-1], k[1:])))
        pieces = (scaled[:, :-1] + middle * np.diff(scaled)) * np.diff(digamma(k))
        return np.c_[np.zeros(len(risks)), risks[:, 0], pieces].cumsum(1)

    def slope(self, cumulative: Array) -> Estimate:
        """Each repeat's least-squares coefficient of half the logarithm."""
        half_log = np.log(self.values[self.fitted]) / 2
        return Estimate(np.polyfit(half_log, cumulative[:, self.fitted].T, 1)[0])


def _centroid(start: int, end: int) -> float:
    """How far log k lies from `start` toward `end`, on average under the weights 1 / k."""
    if end > 10_000 and end - start > 100:
        return 0.5
    k = np.arange(start, end)
    return float(np.average(np.log(k / start), weights=1 / k) / np.log(end / start))


class Curve(NamedTuple):
    """One learner's risks over a grid of `Counts`."""

    risks: Array
    """[repeats, counts]: the instantaneous risk, a task, after so many examples."""
    effective: Array | None = None
    """[counts]: the directions a task that so many examples resolve, by the Fisher information."""


def columns(**samples: Array) -> dict[str, Array]:
    """The mean and standard error of each."""
    return {
        name + suffix: figure
        for name, estimate in zip(samples, map(Estimate, samples.values()), strict=True)
        for suffix, figure in (("", estimate.value), ("_stderr", estimate.stderr))
    }


def tabulate(
    curve: Curve, counts: Counts, axis: str, predicted: float, **names: object
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One learner's rows of results.csv and of slopes.csv."""
    cumulative = counts.cumulative(curve.risks)
    slope, span = counts.slope(cumulative), counts.values[counts.fitted]
    results = (
        names | {axis: counts.values} | columns(instantaneous=curve.risks, cumulative=cumulative)
    )
    slopes = names | {"predicted": predicted, "measured": slope.value, "stderr": slope.stderr}
    slopes |= {"from": span[0], "to": span[-1], "repeats": len(cumulative)}
    if curve.effective is not None:
        results["fisher"] = curve.effective / np.where(counts.values, 2 * counts.values, np.nan)
        slopes["fisher"] = curve.effective[counts.fitted].mean()
    return pd.DataFrame(results)[counts.asked], pd.DataFrame([slopes])


def compare_learners(
    run: Callable[[str, int, Progress], Curve],
    tasks: list[int],
    counts: Counts,
    a: int,
    b: int,
    progress: Progress | None,
) -> tuple[dict[str, pd.DataFrame], dict[tuple[str, int], Curve]]:
    """Theorem 6. Two of the learners treat each task alone, so one run serves them at every n."""
    jobs = [("known_prior", 1), ("independent", 1), *(("hierarchical", n) for n in tasks)]
    curves: dict[tuple[str, int], Curve] = {}

    def report(done: int, total: int) -> None:
        if progress:
            progress(100 * len(curves) + 100 * done // total, 100 * len(jobs))

    for job in jobs:
        curves[job] = run(*job, report)
    parts = [
        tabulate(curves[learner, own], counts, "m", predicted, learner=learner, n=n)
        for n in tasks
        for learner, own, predicted in (
            ("hierarchical", n, a + b / n),
            ("independent", 1, a + b),
            ("known_prior", 1, a),
        )
    ]
    results, slopes = (
        pd.concat(each).sort_values("learner", kind="stable", ignore_index=True)
        for each in zip(*parts, strict=True)
    )
    slopes["run_at_n"] = slopes["n"].where(slopes["learner"] == "hierarchical", 1)
    return {"results": results, "slopes": slopes}, curves
