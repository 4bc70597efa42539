"""Everything that Opper and Haussler define, measured on one family."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ldr.errors import check_at_least
from ldr.progress import Progress
from ldr.theory.bounds import local_dimension, lower_bound, upper_bound
from ldr.theory.estimate import Estimate, check_effort, grid
from ldr.theory.family import Family
from ldr.theory.information import entropic_error, j_curve, mutual_information

_POWERS = (0.5, 0.7, 1.0, 1.4, 2.0)
_J_EXAMPLES, _SEQUENTIAL_EXAMPLES = 10, 100
_MOST_EXAMPLES = 100_000
# The usual shares of the time, in the order of the work.
_SHARES = np.cumsum([0, 45, 15, 15, 5, 10, 10])


def survey(
    family: Family,
    n: Sequence[int] = (10, 100, 1000),
    *,
    repeats: int | None = None,
    particles: int = 256,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables `results` (the bounds and the information), `j`, `entropic` and `dimension`."""
    counts = grid("n", n, most=_MOST_EXAMPLES)
    check_effort(repeats, seed)
    check_at_least("particles", particles, 4)
    repeats, fewer = repeats or family.repeats, particles // 2

    def part(number: int) -> Progress:
        low, high = _SHARES[number : number + 2].tolist()
        report = progress or (lambda *_: None)
        return lambda done, total: report(low + (high - low) * done // total, _SHARES[-1].item())

    end, short = max(counts[-1], 10), min(counts[-1], _SEQUENTIAL_EXAMPLES)
    start = end // 10
    points = sorted({*counts, start, end, short})
    information = mutual_information(family, points, repeats, particles, seed, part(0)).samples
    direct = {
        count: Estimate(samples) for count, samples in zip(points, information.T, strict=True)
    }
    lower = lower_bound(family, counts, repeats, fewer, seed, part(1))
    upper = upper_bound(family, counts, repeats, fewer, seed, part(2))
    results = {
        "n": counts,
        "lower": lower.value,
        "information": [direct[count].value for count in counts],
        "upper": upper.value,
        "stderr": [direct[count].stderr for count in counts],
        "lower_stderr": lower.stderr,
        "upper_stderr": upper.stderr,
    }

    rise = direct[end].samples - direct[start].samples
    slope = Estimate(rise / math.log(end / start))
    radius = 1 / max(counts[-1], 100)
    balls = local_dimension(family, radius, max(repeats // 2, 2), fewer, seed, part(3))
    dimension = {
        "method": ["slope", "ball volumes"],
        "predicted": family.dimension or math.nan,
        "measured": [slope.value, balls.value],
        "stderr": [slope.stderr, balls.stderr],
        "range": [f"n = {start} to {end}", f"radius near {radius:.2g} to {10 * radius:.2g}"],
    }

    # Other true rules than above, so that the two estimates of I_n are independent.
    errors = entropic_error(family, short, repeats, particles, seed ^ 1)
    total, t = Estimate(errors.samples.cumsum(1)), np.arange(1, short + 1)
    entropic = {
        "n": t,
        "error": errors.value,
        "stderr": errors.stderr,
        "predicted": (family.dimension or math.nan) / t,
        "summed": total.value,
        "summed_stderr": total.stderr,
        "direct": [direct[count].value if count in direct else math.nan for count in t.tolist()],
        "direct_stderr": [
            direct[count].stderr if count in direct else math.nan for count in t.tolist()
        ],
    }
    part(4)(1, 1)

    few = min(counts[0], _J_EXAMPLES)
    j = j_curve(family, few, _POWERS, 6 * repeats, particles, seed)
    below = Estimate(j.samples - j.samples[:, [_POWERS.index(1)]])
    curve = {"n": few, "lambda": _POWERS, "J": j.value, "stderr": j.stderr}
    part(5)(1, 1)
    tables = {
        "results": results,
        "j": curve | {"difference_stderr": below.stderr},
        "entropic": entropic,
        "dimension": dimension,
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}
