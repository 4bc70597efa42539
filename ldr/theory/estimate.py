"""A Monte Carlo figure, with its standard error and the means to say that it has none."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ldr.errors import LDRError, check_at_least, check_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Estimate:
    """The mean of independent `samples`, which lie along the first axis.

    Where the Monte Carlo ran out of samples, `exhausted` is true and the figures are NaN.
    """

    samples: NDArray[np.float64]

    @classmethod
    def of(cls, samples: ArrayLike, exhausted: ArrayLike = False, what: str = "") -> "Estimate":
        """Blank where it is `exhausted`, with a warning that names `what` was estimated."""
        if np.any(exhausted):
            log.warning(
                f"{what} ran out of samples, and is left blank where it did. Raise `particles` or "
                "`samples`. A family of your own may need a log_prior, or more probe_inputs."
            )
        return cls(np.where(exhausted, np.nan, np.asarray(samples, np.float64)))

    @property
    def value(self) -> Any:
        """The samples' mean."""
        return self.samples.mean(0)

    @property
    def stderr(self) -> Any:
        """Zero for a figure that is exact, or infinite."""
        count = len(self.samples)
        finite = np.where(np.isinf(self.value), 0, self.samples)
        return finite.std(0) / math.sqrt(max(count - 1, 1))

    @property
    def exhausted(self) -> Any:
        """Where the Monte Carlo ran out of samples."""
        return np.isnan(self.value)

    def __repr__(self) -> str:
        return f"Estimate({np.round(self.value, 4)} +- {np.round(self.stderr, 4)})"


def grid(name: str, values: int | Sequence[int], fewest: int = 1, most: int = 10**9) -> list[int]:
    """Counts, checked."""
    counts = np.atleast_1d(np.asarray(values))
    whole = counts.ndim == 1 and counts.dtype.kind in "iu"
    if not whole or len(counts) < fewest or counts[0] < 1 or (np.diff(counts) <= 0).any():
        raise LDRError(
            f"{name} must be {'one' if fewest == 1 else fewest} or more increasing whole numbers "
            f"from 1 up, as in {name}=[10,100,1000]; got {values!r}."
        )
    if counts[-1] > most:
        raise LDRError(f"{name} can be at most {most:,}; got {counts[-1]:,}.")
    return counts.tolist()


def check_effort(repeats: int | None, seed: int, particles: int | None = None) -> None:
    """Refuse too few repeats or particles, and a bad seed."""
    check_at_least("repeats", repeats, 2)
    check_at_least("particles", particles, 2)
    check_seed(seed)
