"""Which whole tasks are kept out of training."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data import values
from ldr.data.examples import Examples, distinct
from ldr.data.names import Names
from ldr.errors import LDRError, listing

Holdout = float | str | Sequence[str] | None
"""A share of the tasks, a count, their ids, or `unseen` for those with no training rows."""


def held_out(
    examples: Examples, holdout: Holdout, seed: int, seen: Sequence[str]
) -> NDArray[np.bool_]:
    """Marks the examples of those tasks. None of them is one that an earlier run has `seen`."""
    if holdout is None:
        return np.zeros(len(examples), bool)
    trained = distinct(examples.tasks[examples.for_training])
    if isinstance(holdout, str) and holdout == "unseen":
        chosen = list(distinct(examples.tasks).difference(trained).difference(list(seen)))
        if not chosen:
            raise LDRError("data.holdout_tasks=unseen, but every task has training rows.")
    elif isinstance(holdout, str) or np.ndim(holdout) == 0:
        new = trained.difference(list(seen)).sort_values()
        order = np.random.default_rng([seed, 2]).permutation(len(new))
        count = _count(holdout, len(new))
        if len(seen) and count > len(new):
            raise LDRError(
                f"data.holdout_tasks needs tasks that init lacks, and there are {len(new)}."
            )
        chosen = list(new[order[:count]])
    else:
        named = pd.Index(map(values.spell, holdout))  # type: ignore[arg-type]
        chosen = list(Names.of(distinct(examples.tasks)).respelt(named))
        if unknown := sorted(set(chosen) - set(distinct(examples.tasks))):
            raise LDRError(f"data.holdout_tasks lists {listing(unknown)}, which are not tasks.")
        if known := sorted(set(chosen) & set(seen)):
            raise LDRError(f"data.holdout_tasks lists {listing(known)}, which init has seen.")
    if len(trained) and trained.isin(chosen).all():
        raise LDRError(f"data.holdout_tasks leaves none of the {len(trained):,} tasks to train on.")
    return np.asarray(examples.tasks.isin(chosen))


def _count(holdout: object, tasks: int) -> int:
    try:
        size = float(str(holdout))
    except ValueError:
        size = -1
    if 0 < size < 1:
        return max(1, round(size * tasks))
    if size >= 0 and size.is_integer():
        return int(size)
    raise LDRError(
        "data.holdout_tasks must be a share below one, a count, a list of ids, or unseen; "
        f"got {holdout!r}."
    )
