"""Baxter's Theorem 8: the cumulative risk of the tanh network has the slope W_OUT + W_LDR / n.

Each repeat draws a teacher LDR and its tasks' heads from N(0, I), and a finite set of N(0, I)
inputs on which every task's examples are uniform. So risks are exact, and m can be large.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from ldr.errors import LDRError, check_at_least, check_choice
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.likelihoods.mixture import NormalMixture
from ldr.progress import Progress
from ldr.theory.estimate import Estimate, check_effort, grid
from ldr.theory.network_learner import Network, Sample, Search, predict
from ldr.theory.risks import EXAMPLES, MOST_TASKS, TASKS, Array, Counts, Curve, compare_learners

log = logging.getLogger(__name__)

_ROUNDING = 1e-15


class _Effort(NamedTuple):
    m: tuple[int, ...]
    inputs: int
    restarts: int
    steps: int
    parameters: int
    """Repeats times the parameters in one, which sets the noise."""


PRESETS = {
    "default": _Effort(EXAMPLES, 96, 6, 30, 800),
    "long": _Effort((*EXAMPLES, 3_162_278, 10**7, 31_622_777, 10**8), 192, 16, 100, 1600),
}


def ldr_network(
    n: Sequence[int] = TASKS,
    m: Sequence[int] | None = None,
    *,
    network: Sequence[int] = (4, 3, 2),
    preset: str = "default",
    risk: float = 1e-3,
    repeats: int | None = None,
    fit_from: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables `results` and `slopes`; `rows`, the m that reaches `risk`; `spectrum`; `ranks`.

    Args:
        network: The LDR's inputs, hidden units and features.
        preset: `long` goes on to larger m, with more restarts, steps and repeats.
    """
    check_effort(repeats, seed)
    check_choice("preset", preset, PRESETS)
    check_at_least("risk", risk, 1e-12)
    if len(network) != 3 or min(network) < 1:
        raise LDRError(f"network must be three sizes from 1 up, as in [4,3,2]; got {network!r}.")
    shape, effort, generator = Network(*network), PRESETS[preset], Generator().manual_seed(seed)
    effort = effort._replace(inputs=max(effort.inputs, 3 * (shape.a + shape.b)))
    tasks, counts = (
        grid("n", n, most=MOST_TASKS),
        Counts.checked("m", effort.m if m is None else m, fit_from),
    )
    spectra = {}

    def run(learner: str, n: int, report: Progress) -> Curve:
        known = learner == "known_prior"
        runs = repeats or max(
            math.ceil(effort.parameters / (n * shape.a + shape.b * (not known))), 6
        )
        teacher = Teacher.draw(shape, runs, n, effort.inputs, generator)
        spectra[learner, n] = values = teacher.spectrum(known)
        resolved = counts.values[:, None, None] * values
        effective = (resolved / (resolved + 1)).sum(-1).mean(-1) / n
        return Curve(_risks(teacher, counts, known, effort, generator, report), effective)

    tables, curves = compare_learners(run, tasks, counts, shape.a, shape.b, progress)
    rows = [
        {"n": n, "risk": risk, "predicted": (shape.a + shape.b / n) / (2 * risk)}
        | _rows_needed(curves["hierarchical", n].risks, counts, risk)
        for n in tasks
    ]
    if any(math.isnan(row["measured"]) for row in rows):
        log.warning(
            f"Some curves do not cross risk={risk:g} on this grid. Widen m, or change risk."
        )
    own = {n: spectra["hierarchical", n] for n in tasks}
    ranks = {n: (values > 2 * _ROUNDING * values[:, :1]).sum(1) for n, values in own.items()}
    return tables | {
        "rows": pd.DataFrame(rows),
        "spectrum": pd.concat([_summarised(own[n]).assign(n=n) for n in tasks], ignore_index=True),
        "ranks": pd.DataFrame(
            {"n": n, "predicted": n * shape.a + shape.b, "lowest": r.min(), "highest": r.max()}
            for n, r in ranks.items()
        ),
    }


class Teacher(NamedTuple):
    """The true inputs, LDR and heads of each repeat."""

    network: Network
    inputs: Tensor
    weights: Tensor
    heads: Tensor

    @classmethod
    def draw(
        cls, network: Network, repeats: int, tasks: int, inputs: int, generator: Generator
    ) -> "Teacher":
        """All from N(0, I)."""
        shapes = (inputs, network.inputs), (network.b,), (tasks, network.a)
        draws = (torch.randn(repeats, *s, generator=generator, dtype=torch.float64) for s in shapes)
        return cls(network, *draws)

    @property
    def logits(self) -> Tensor:
        return self.heads @ self.network.design(self.weights, self.inputs).mT

    def fisher(self) -> Tensor:
        """Of one example of each task, in the heads and then the weights (eq. 68)."""
        share = torch.full_like(self.logits, 1 / self.inputs.shape[1])
        blocks = self.network.curvature(self.weights, self.heads, Sample(self.inputs, share, share))
        heads = torch.stack([torch.block_diag(*each) for each in blocks.heads])
        cross = blocks.cross.flatten(1, 2)
        return torch.cat([torch.cat([heads, cross], 2), torch.cat([cross.mT, blocks.shared], 2)], 1)

    def spectrum(self, known: bool) -> Array:
        """Falling, and no lower than rounding error."""
        size = self.heads[0].numel() if known else None
        values = torch.linalg.eigvalsh(self.fisher()[:, :size, :size]).flip(-1)
        return values.maximum(_ROUNDING * values[:, :1]).numpy()


def _risks(
    teacher: Teacher,
    counts: Counts,
    known: bool,
    effort: _Effort,
    generator: Generator,
    report: Progress,
) -> Array:
    network, logits = teacher.network, teacher.logits
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    repeats, tasks, inputs = logits.shape
    search = Search(network, (repeats, effort.restarts, tasks), generator)
    sample, risks = Sample(teacher.inputs, torch.zeros_like(logits), torch.zeros_like(logits)), []
    for more in np.diff(counts.values, prepend=0):
        rows = rng.multinomial(more, np.full(inputs, 1 / inputs), (repeats, tasks))
        sample.rows.add_(torch.from_numpy(rows))
        sample.positives.add_(torch.from_numpy(rng.binomial(rows, logits.sigmoid().numpy())))
        weights = teacher.weights if known else search.best(sample, effort.steps)
        mean, variance = predict(network, weights, sample, known)
        mixture = NormalMixture(mean.view(1, -1), variance.view(1, -1))
        risk = torch.zeros_like(logits)
        for label in (0.0, 1.0):  # eq. 49
            true = logsigmoid((2 * label - 1) * logits)
            predicted = Bernoulli().log_density(mixture, {}, logits.new_tensor(label))
            risk += true.exp() * (true - predicted.view_as(true))
        risks.append(risk.mean((1, 2)))
        report(len(risks), len(counts.values))
    return torch.stack(risks, 1).numpy()


def _rows_needed(risks: Array, counts: Counts, target: float) -> dict[str, float]:
    """Where the mean curve first falls to the target, with the jackknife's standard error."""

    def crossing(curve: Array) -> float:
        falling = -np.log(np.minimum.accumulate(curve[1:]))
        logs = np.log(counts.values[1:])
        return math.exp(np.interp(-math.log(target), falling, logs, np.nan, np.nan))

    others = (risks.sum(0) - risks) / (len(risks) - 1)
    stderr = np.std([crossing(curve) for curve in others]) * math.sqrt(len(risks) - 1)
    return {"measured": crossing(risks.mean(0)), "stderr": float(stderr)}


def _summarised(spectra: Array) -> pd.DataFrame:
    """Geometric means over the teachers."""
    logs = Estimate(np.log10(spectra))
    index = np.arange(1, spectra.shape[1] + 1)
    return pd.DataFrame({"index": index, "eigenvalue": 10**logs.value, "log10_stderr": logs.stderr})
