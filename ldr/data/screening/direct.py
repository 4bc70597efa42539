"""Which inputs the heads should see, when there is no room for all."""

import math

import numpy as np
from scipy import sparse

from ldr.data.screening.pilot import Array, Pilot, log_bayes_factor

_TELLING_ROWS, _CLEAR_EVIDENCE = 10_000, 3.0
_BLOCK = 256


def choose(pilot: Pilot, features: list[range], most: int) -> list[int]:
    """At most so many inputs, of whole features. First come those whose slope differs by task.

    The LDR can learn a slope that all tasks share, so that counts for less. Where there are rows
    enough to tell, such slopes get only a third of the room, since smaller heads do better there.
    """
    varying = _varying_evidence(pilot)
    worth = np.logaddexp(0, varying) + np.log1p(np.logaddexp(0, pilot.linear_evidence))
    for_shared = most if len(pilot.inputs) < _TELLING_ROWS else math.ceil(most / 3)
    chosen: list[int] = []
    for own in sorted(features, key=lambda own: -worth[own].mean()):
        room = most if varying[own].mean() > _CLEAR_EVIDENCE else for_shared
        chosen += own if len(chosen) + len(own) <= room else ()
    return chosen


def _varying_evidence(pilot: Pilot) -> Array:
    """Each input's log Bayes factor for a slope that differs by task, beside their intercepts."""
    rows, found = np.arange(len(pilot.tasks) + 1), np.zeros(pilot.inputs.shape[1])
    for slope, curvature in zip(pilot.slope, pilot.curvature, strict=True):
        slopes, curvatures = (sparse.csc_array((x, pilot.tasks, rows)) for x in (slope, curvature))
        for start in range(0, len(found), _BLOCK):
            inputs = pilot.inputs[:, start : start + _BLOCK].astype(float)
            inputs -= (curvatures @ inputs / curvatures.sum(1)[:, None])[pilot.tasks]
            by_task = slopes @ inputs, curvatures @ np.square(inputs)
            each = [log_bayes_factor(*by_task, x).sum(0) for x in pilot.variances[2:7]]
            found[start : start + _BLOCK] += np.max(each, axis=0)
    return found
