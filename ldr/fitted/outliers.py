"""Outlier checks: whether a task's new rows look like those of the other tasks.

Labels are judged by Bayes factors against alternative hypotheses. If the model is right, the chance
that an alternative beats it by a factor K is at most 1 / K, whatever the number of rows.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ldr.fitted.final_pass import EarlierHeads, solve
from ldr.fitted.state import ModelState
from ldr.ragged.tasks import Tasks

_ALARM = math.log(100)
_DRAWS = 3
_VAGUE = 3.0  # the s.d. of a logit
_NORM_MARGIN = 1.15

Factors = dict[str, NDArray[np.float64]]
"""By alternative, each task's log Bayes factor."""


def may_alarm(model: ModelState, evidence: NDArray[np.float64]) -> bool:
    """False only if no alternative could win, since none gives labels a probability above one."""
    surprise = -evidence[:, _draws(model)].mean(1)
    return not model.network.likelihood.discrete or bool((surprise > _ALARM).any())


def log_bayes_factors(
    model: ModelState,
    tasks: Tasks,
    evidence: NDArray[np.float64],
    earlier: EarlierHeads | None = None,
) -> Factors:
    """Against the model whose `evidence` is [tasks, draws]."""
    network, draws = model.predictor.network, _draws(model)
    weights = {name: weight[draws] for name, weight in model.predictor.weights.items()}
    mean, size, found = weights["head.mean"], network.head_size, {}

    def under_a_vague_prior(slopes: float, parameters: dict[str, float]) -> NDArray[np.float64]:
        scales = _VAGUE * mean.new_tensor([slopes * size**-0.5] * (size - 1) + [1.0])
        vague = {"head.mean": 0 * mean, "head.factor": scales.diag().expand(len(mean), -1, -1)}
        vague |= {name: mean.new_full((len(mean),), x) for name, x in parameters.items()}
        return solve(network, weights | vague, tasks).evidence

    if (labels := network.likelihood.flipped(tasks.labels)) is not None:
        heads = (lambda group: earlier(group).under(draws)) if earlier else None
        flipped = solve(network, weights, replace(tasks, labels=labels), heads)
        found["its labels look flipped"] = flipped.evidence
    unrelated = under_a_vague_prior(0.0, network.likelihood.without_signal)
    found["its labels look unrelated to its inputs"] = unrelated
    found["it follows a rule of its own"] = under_a_vague_prior(1.0, {})
    return {name: (e - evidence[:, draws]).mean(1) for name, e in found.items()}


def warnings(model: ModelState, tasks: Tasks, factors: Factors | None) -> NDArray[np.object_]:
    """For each task, why it does not look like the others; or an empty string."""
    found = np.full(len(tasks), "", object)
    if factors is not None:
        table = np.array([*factors.values()])
        found[:] = np.where(table.max(0) > _ALARM, np.array([*factors])[table.argmax(0)], "")
    far = tasks.input_norms() > _NORM_MARGIN * model.input_norm_quantile
    counts = np.bincount(tasks.owners, far[tasks.rows_of(tasks.order)], len(tasks))
    found[2 * counts > tasks.lengths] = "most of its inputs lie far from those of training"
    return found


def _draws(model: ModelState) -> slice:
    return slice(None, None, math.ceil(model.heads.draws / _DRAWS))
