"""What a model has recorded of each task. Updating a few tasks does not touch the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ldr.data.names import Names
from ldr.patched import PatchedArray
from ldr.ragged.tasks import Indices

TOTALS = {"rows": np.int64, "evidence": np.float64, "digest": np.int64}
"""Each of these adds up over a task's deliveries of rows."""


@dataclass(frozen=True, eq=False, repr=False)
class Ledger:
    """A task's number is its place among the `ids`."""

    ids: Names
    totals: PatchedArray
    deliveries: PatchedArray
    """For a task that was updated, an array with the digest of each delivery and of all that came
    before each. For any other, `None`."""

    @classmethod
    def of(
        cls, ids: list[str], totals: Mapping[str, Any], submissions: Indices | None = None
    ) -> "Ledger":
        """From a column for each of the `TOTALS`, and the `submissions`."""
        deliveries = np.full(len(ids), None)
        if submissions is not None and len(submissions):
            numbers, digests = submissions[np.argsort(submissions[:, 0], kind="stable")].T
            updated, starts = np.unique(numbers, return_index=True)
            for number, own in zip(updated, np.split(digests, starts[1:]), strict=True):
                deliveries[number] = own
        return cls(Names.of(ids), PatchedArray(as_totals(totals)), PatchedArray(deliveries))

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The totals by task id."""
        return pd.DataFrame(self.totals.whole(), self.ids.index.rename("task"), copy=True)

    @property
    def submissions(self) -> Indices:
        """The `deliveries` as they are saved: pairs of a task's number and a digest."""
        tasks = enumerate(self.deliveries.whole())
        pairs = [(number, digest) for number, own in tasks if own is not None for digest in own]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def totals_of(self, numbers: Indices) -> np.ndarray:
        """A number past the last task's has zeros."""
        totals = self.totals.take(numbers)
        totals[numbers >= len(self.ids)] = 0
        return totals

    def was_delivered(self, numbers: Indices, digests: Indices) -> np.ndarray:
        """Marks the tasks that have been given exactly the rows with these digests."""
        pairs = zip(self.deliveries.take(numbers), digests, strict=True)
        found = np.array([own is not None and digest in own for own, digest in pairs], bool)
        return (numbers < len(self.ids)) & (found | (digests == self.totals_of(numbers)["digest"]))

    def recording(
        self, new: list[str], numbers: Indices, given: np.ndarray, continued: np.ndarray
    ) -> "Ledger":
        """After tasks were given rows with these totals. Those not `continued` begin afresh."""
        before, totals = self.totals_of(numbers), given.copy()
        for name in TOTALS:
            totals[name] += before[name] * continued
        deliveries = self.deliveries.take(numbers)
        deliveries[~continued] = None
        for place in np.flatnonzero(continued):
            latest = np.array([before["digest"][place], given["digest"][place]])
            earlier = deliveries[place]
            deliveries[place] = latest if earlier is None else np.concatenate([earlier, latest])
        return Ledger(
            self.ids.followed_by(new),
            self.totals.updated(numbers, totals),
            self.deliveries.updated(numbers, deliveries),
        )


def as_totals(columns: Mapping[str, Any]) -> np.ndarray:
    """An array of `TOTALS`, from a column for each."""
    totals = np.empty(np.shape(columns["rows"]), [*TOTALS.items()])
    for name in TOTALS:
        totals[name] = columns[name]
    return totals
