"""The search for columns whose effect differs between the levels of a further grouping."""

import math

from ldr.data.screening.columns import Column
from ldr.data.screening.pilot import Pilot
from ldr.data.screening.search import COLUMNS, RESOLUTIONS, least_gain
from ldr.nn.grids import Axis, Grids

_MOST = 3  # as each has cells for every level


def find_inner_grids(
    pilot: Pilot, columns: list[Column], room: list[int], most: int
) -> tuple[Grids, tuple[int, ...]]:
    """Grids of one axis, and the grouping of each. That has `room` for so many bins a level."""
    coarse = [x.coarse(bins) for x in columns[:COLUMNS] for bins in RESOLUTIONS] if room else []
    left = {
        (number, column.axis): column.bins
        for number, bins in enumerate(room)
        for column in coarse
        if column.axis.bins <= bins
    }
    found: list[tuple[int, Axis]] = []
    while left and len(found) < min(most, _MOST):
        best = max(left, key=lambda key: pilot.rough_gain(pilot.within(key[0], left[key])))
        cells = pilot.within(best[0], left.pop(best))
        if not pilot.gain(cells) - math.log(1 + len(left)) > least_gain(pilot):
            break
        found.append(best)
        pilot.add(cells)
    return Grids(tuple((axis,) for _, axis in found)), tuple(number for number, _ in found)
