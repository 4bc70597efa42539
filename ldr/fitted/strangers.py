"""Whether a task's new rows look like those of the other tasks.

Labels are judged by Bayes factors against three other stories. If the model is right, the chance
that a story beats it by a factor K is at most 1 / K, whatever the number of rows.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ldr.data.tasks import Indices, Tasks
from ldr.fitted.contents import Contents
from ldr.fitted.final_pass import solve
from ldr.inference.heads import Heads

_ALARM = math.log(100)
_DRAWS = 3
_VAGUE = 3.0  # the s.d. of a logit, or of a standardised label
_REACH_MARGIN = 1.15


def label_surprise(
    model: Contents,
    tasks: Tasks,
    evidence: NDArray[np.float64],
    start: Callable[[Indices], Heads] | None,
) -> pd.DataFrame:
    """Each story's log Bayes factor against the model, whose `evidence` is [tasks, draws]."""
    draws = slice(None, None, math.ceil(model.heads.draws / _DRAWS))
    weights = {name: weight[draws] for name, weight in model.weights.items()}
    gaussian = model.schema.label.likelihood == "gaussian"
    flipped = replace(tasks, labels=-tasks.labels if gaussian else 1 - tasks.labels)
    earlier = start and (lambda group: Heads(*(part[draws] for part in start(group))))
    found = {"its labels look flipped": solve(model.inference, weights, flipped, earlier).evidence}

    mean = weights["head.mean"]
    size = mean.shape[-1]
    stories = {"its labels look unrelated to its inputs": 0.0, "it follows a rule of its own": 1.0}
    for story, slopes in stories.items():
        scales = _VAGUE * torch.tensor([slopes * size**-0.5] * (size - 1) + [1.0])
        vague = {"head.mean": 0 * mean, "head.factor": scales.diag().expand(len(mean), -1, -1)}
        if gaussian and not slopes:
            vague["noise"] = torch.ones(len(mean))
        found[story] = solve(model.inference, weights | vague, tasks).evidence
    return pd.DataFrame({story: (e - evidence[:, draws]).mean(1) for story, e in found.items()})


def doubts(model: Contents, tasks: Tasks, surprise: pd.DataFrame | None) -> NDArray[np.object_]:
    """For each task, why it does not look like the others; or an empty string."""
    found = np.full(len(tasks), "", object)
    if surprise is not None:
        found[:] = surprise.idxmax(axis=1).where(surprise.max(axis=1) > _ALARM, "")
    far = tasks.inputs.norm(dim=1).numpy() > _REACH_MARGIN * model.reach
    counts = np.bincount(tasks.owners, far[tasks.rows_of(tasks.order)], len(tasks))
    found[2 * counts > tasks.lengths] = "most of its inputs lie far from those of training"
    return found
