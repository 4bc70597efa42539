"""What `adapt` says of the rows that it was given: warnings at once, and a report on request."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.data.names import Names
from ldr.errors import listing
from ldr.fitted import outliers
from ldr.fitted.update import Update

log = logging.getLogger(__name__)

_REPEATED = "exactly these rows were submitted before"
_UNCHANGED = f"{_REPEATED}, so it is left unchanged; if they are new, use mode=append"
_GROWN = (
    "its rows begin with all that it had seen, so it was refitted to count those once, as by "
    "mode=replace; if they are all new, use mode=append"
)
_OVERLAPPING = (
    "it had seen some of these rows, which now count twice; to count each once, give it all its "
    "rows with mode=replace, or if they are all new, use mode=append"
)
_NO_ROWS = {"status": "no rows", "rows": 0, "evidence": 0.0, "surprise": np.nan, "warning": ""}

Warnings = NDArray[np.object_]
"""One for each task, or an empty string."""


@dataclass(frozen=True)
class Review:
    """Of an update."""

    update: Update
    named: list[str]
    """The tasks that the table mentions, with labelled training rows or without."""

    def warn(self) -> None:
        """Log what the report's `warning` would hold."""
        _warn(self.update.given.ids, self._repeats, "")
        _warn(self.update.given.ids, self._unusual, " does not look like the others")

    def report(self) -> pd.DataFrame:
        """By task, as `FittedModel.report` has it."""
        given, factors = self.update.given, self._factors
        repeats = np.where(given.repeated & given.having("replaced"), _REPEATED, self._repeats)
        warnings = zip(self._unusual, repeats, strict=True)
        columns = {
            "status": given.status,
            "rows": given.tasks.lengths,
            "evidence": self.update.evidence_alone.mean(1),
            "surprise": np.nan if factors is None else np.max([*factors.values()], axis=0),
            "warning": ["; ".join(filter(None, both)) for both in warnings],
        }
        report, reported = pd.DataFrame(columns, index=given.ids), Names.of(given.ids)
        if empty := [task for task in self.named if reported.place(task) < 0]:
            report = pd.concat([report, pd.DataFrame(_NO_ROWS, index=empty)])
        return report.rename_axis("task")

    @cached_property
    def _repeats(self) -> Warnings:
        given = self.update.given
        repeats = np.full(len(given.ids), "", object)
        repeats[given.having("unchanged")] = _UNCHANGED
        repeats[given.grown] = _GROWN
        repeats[given.overlapping] = _OVERLAPPING
        return repeats

    @cached_property
    def _unusual(self) -> Warnings:
        model, given = self.update.model, self.update.given
        factors = self._factors if outliers.may_alarm(model, self.update.solved.evidence) else None
        return np.where(given.repeated, "", outliers.warnings(model, given.tasks, factors))

    @cached_property
    def _factors(self) -> outliers.Factors | None:
        update = self.update
        if update.model.schema.layout.exclusive:  # whose share of positives is arbitrary
            return None
        factors: outliers.Factors = {}
        for chosen, earlier in ((~update.updated, None), (update.updated, update.earlier)):
            if chosen.any():
                rows = update.samples.only(chosen), update.solved.evidence, earlier
                for name, found in outliers.log_bayes_factors(update.model, *rows).items():
                    factors[name] = np.where(chosen, found, factors.get(name, 0))
        return factors


def _warn(tasks: list[str], warnings: Warnings, verdict: str) -> None:
    for warning in filter(None, dict.fromkeys(warnings)):
        ids = [task for task, own in zip(tasks, warnings, strict=True) if own == warning]
        which = f"Each of {len(ids):,} tasks ({listing(ids)})"
        which = which if len(ids) > 1 else f"Task {listing(ids)}"
        log.warning(f"{which}{verdict}: {warning}.")
