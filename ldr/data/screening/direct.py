"""Which inputs the heads see, when there is no room for all."""

import numpy as np
from scipy import sparse

from ldr.data.screening.pilot import Array, Pilot, log_bayes_factor

_BLOCK = 256


def slope_evidence(pilot: Pilot) -> Array:
    """Each input's log Bayes factors for a slope that tasks share, plus one that differs by task."""
    rows, varying = np.arange(len(pilot.tasks) + 1), np.zeros(pilot.inputs.shape[1])
    for slope, curvature in zip(pilot.slope, pilot.curvature, strict=True):
        slopes, curvatures = (sparse.csc_array((x, pilot.tasks, rows)) for x in (slope, curvature))
        for start in range(0, len(varying), _BLOCK):
            inputs = pilot.inputs[:, start : start + _BLOCK].astype(float)
            by_task = slopes @ inputs, curvatures @ np.square(inputs)
            each = [log_bayes_factor(*by_task, x).sum(0) for x in pilot.variances[2:-1:2]]
            varying[start : start + _BLOCK] += np.max(each, axis=0)
    return np.logaddexp(0, pilot.linear_evidence) + np.logaddexp(0, varying)
